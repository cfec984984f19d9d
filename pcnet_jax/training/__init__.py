"""Training: dataset splits, the input pipeline, tasks, the training step and loop, and work directories."""
