"""Decoders for image, TIFF, video and mask files."""
