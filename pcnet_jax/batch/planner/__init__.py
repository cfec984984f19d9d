"""Compares the inputs with the previous results and plans a run, without changing any file."""
