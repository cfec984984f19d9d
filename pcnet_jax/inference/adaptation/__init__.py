"""Fine-tuning of the head on a support set, and calibration of its thresholds."""
