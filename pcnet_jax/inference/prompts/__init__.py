"""Segmentation from point and box prompts with SAM 2.1."""
