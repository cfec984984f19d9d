"""Calibrates a class's presence threshold on held-out examples. An image's score is its maximum logit."""

from collections.abc import Sequence

import numpy as np

from pcnet_jax.inference.support import ThresholdCalibration
from pcnet_jax.inference.thresholding import Logits

# A prior on the scores' standard deviation, and its weight as a number of images. A few scores may agree by chance.
_PRIOR_STD, _PRIOR_COUNT = 1.0, 2
_NEGATIVE_MARGIN_STDS = 2.0
_CONFIDENT_LOGIT = 2.0  # A detection with this maximum logit has a complete mask at a threshold of 0.


def calibrate_threshold(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> ThresholdCalibration:
    """Chooses the logit that separates the scores of images with a class from those of images without it.

    The threshold is an equal number of standard deviations from both means. Without positive scores, it is two
    standard deviations above the negatives' mean, and at least 0. Without negative scores, it is 0.
    """
    offset = 0.0
    if negative_scores:
        negative_mean, negative_std = _fit_normal(negative_scores)
        offset = max(0.0, negative_mean + _NEGATIVE_MARGIN_STDS * negative_std)
        if positive_scores:
            positive_mean, positive_std = _fit_normal(positive_scores)
            offset = (positive_mean * negative_std + negative_mean * positive_std) / (negative_std + positive_std)
    return ThresholdCalibration(
        offset=offset,
        missed=sum(score <= offset for score in positive_scores),
        examples=len(positive_scores),
        flagged=sum(score > offset for score in negative_scores),
        negatives=len(negative_scores),
    )


def apply_threshold_offset(logits: Logits, offset: float) -> Logits:
    """Returns logits whose maximum is positive only if the original maximum exceeds `offset`.

    The offset decides whether a class is detected, not where: logits are capped and not lowered, so a detection keeps
    its boundary. A weak detection that a negative offset admits is raised, up to `_CONFIDENT_LOGIT`.
    """
    max_logit = float(logits.max())
    calibrated_max = max_logit - offset
    shift = max(0, min(calibrated_max, _CONFIDENT_LOGIT) - max_logit)
    return np.minimum(logits + np.float32(shift), np.float32(calibrated_max))


def describe_calibration(calibration: ThresholdCalibration) -> str:
    """Returns a sentence with a class's cross-validation errors, for the log."""
    false_positives = f"false positives on {calibration.flagged} of {calibration.negatives} images without it"
    if not calibration.examples:
        return f"expect {false_positives}. False negatives cannot be estimated from one example."
    false_negatives = f"false negatives on {calibration.missed} of {calibration.examples} images with it"
    return f"expect {false_negatives}, and {false_positives} (cross-validated)."


def _fit_normal(scores: Sequence[float]) -> tuple[float, float]:
    """Returns the mean of `scores`, and their standard deviation shrunk towards the prior."""
    squared_error = np.var(scores) * len(scores) + _PRIOR_COUNT * _PRIOR_STD**2
    return float(np.mean(scores)), float(np.sqrt(squared_error / (len(scores) - 1 + _PRIOR_COUNT)))
