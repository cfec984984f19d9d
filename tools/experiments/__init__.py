"""Resumable reproductions of the experiments in the PCNet and Model Doctor papers."""
