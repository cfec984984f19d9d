import numpy as np
import pytest

from pcnet_jax.evaluation import metrics


def test_bootstrap_interval_matches_binomial_width_despite_repeated_queries():
    is_correct = np.arange(400) % 4 == 0
    counts = np.stack([is_correct, ~is_correct, 0 * is_correct, 0 * is_correct], axis=1)
    replicates = metrics.bootstrap_miou(["a"] * 1200, [*range(400)] * 3, np.tile(counts, (3, 1)))
    low, high = metrics.compute_confidence_interval(replicates)
    assert (high - low) / 2 == pytest.approx(196 * (0.25 * 0.75 / 400) ** 0.5, rel=0.12)


def test_class_with_empty_union_is_excluded_from_miou():
    class_names, counts = ["bolt", "rail"], np.array([[1, 1, 2, 6], [0, 0, 0, 10]])
    assert metrics.compute_iou_scores(class_names, counts).class_iou == {"bolt": 25}
    assert metrics.compute_confidence_interval(metrics.bootstrap_miou(class_names, [0, 0], counts)) == [25, 25]
