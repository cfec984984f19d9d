"""Datasets: image and mask I/O, annotation formats, splits and episodes."""
