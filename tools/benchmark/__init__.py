"""Benchmarks of speed and peak memory against PyTorch, through the public interfaces."""
