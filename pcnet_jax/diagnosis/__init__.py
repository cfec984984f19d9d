"""Error analysis of predicted masks, inference-time tuning, and the diagnosis report."""
