"""Tiling, upscaling and refinement for small and thin objects."""
