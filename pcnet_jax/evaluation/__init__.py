"""Segmentation metrics, episodic and fixed-support evaluation, and the evaluation report."""
