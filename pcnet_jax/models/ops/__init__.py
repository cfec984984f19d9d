"""Numerical operations and layers, written for each platform's fastest kernels and shared by backbones and models."""
