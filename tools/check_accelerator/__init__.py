"""Checks and benchmarks the package on an accelerator, with one command and without network access."""
