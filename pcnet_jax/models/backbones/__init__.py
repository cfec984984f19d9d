"""Frozen pretrained networks that compute feature maps from images."""
