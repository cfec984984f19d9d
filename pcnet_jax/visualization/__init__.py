"""Draws overlays, thumbnails and contact sheets."""
