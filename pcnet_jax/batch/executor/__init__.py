"""Runs a planned batch job on one or several hosts."""
