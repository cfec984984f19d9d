"""Finds the input files of a batch job, and expands videos into frames."""
