"""Cross-validation folds and threshold calibration, without a model."""

import numpy as np
import pytest

from pcnet_jax.inference.adaptation.calibration import apply_threshold_offset, calibrate_threshold
from pcnet_jax.inference.adaptation.cross_validation import ExampleSummary, assign_folds


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_and_group_duplicate_images(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation([0] * 10 + [1] * 5 + [2] * 2)  # 0 is a negative.
    summaries = [ExampleSummary(f"{rng.integers(1e9):x}", "", frozenset({label} - {0})) for label in labels.tolist()]
    duplicate = summaries[3]._replace(label_map_hash="other")
    *folds, duplicate_fold = assign_folds([*summaries, duplicate])
    assert duplicate_fold == folds[3]
    folds_by_label = {label: sorted(np.compress(labels == label, folds)) for label in (1, 2, 0)}
    assert folds_by_label == {1: [0, 1, 2, 3, 4], 2: [0, 1], 0: [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]}


@pytest.mark.parametrize("midpoint", [-4, 0, 5])
def test_calibrated_threshold_separates_positive_and_negative_scores(midpoint):
    calibration = calibrate_threshold(
        positive_scores=[midpoint + 1, midpoint + 2, midpoint + 3],
        negative_scores=[midpoint - 1, midpoint - 2, midpoint - 3],
    )
    assert calibration._asdict() == pytest.approx(
        {"offset": midpoint, "missed": 0, "examples": 3, "flagged": 0, "negatives": 3}
    )


@pytest.mark.parametrize("offset", [-3.0, -0.5, 1.0, 3.5])
def test_threshold_offset_changes_detection_but_not_the_boundary(offset):
    logits = np.minimum(8 - np.abs(np.arange(-20, 21, dtype=np.float32)), 3)[None]
    calibrated = apply_threshold_offset(logits, offset)
    assert calibrated.max() == 3 - offset or offset < 0 < calibrated.max()
    assert (calibrated > 0).sum() == (15 if offset < 3 else 0)
