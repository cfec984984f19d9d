"""Renders the output files: those of each result, and the tables, gallery and videos that cover many."""
