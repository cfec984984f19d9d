"""Resumable segmentation of many images and videos into a results directory. `executor.batch_job` runs it."""
