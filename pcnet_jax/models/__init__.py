"""Segmentation models, their backbones and their losses. Only `backbones.loading` downloads or writes files."""
