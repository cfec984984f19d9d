import numpy as np
import pytest
from scipy import ndimage, spatial

from pcnet_jax.diagnosis.pixel_errors import classify_errors
from pcnet_jax.structures.label_maps import IGNORE_INDEX


def compute_edge_distances(points, mask):
    """Returns the distance from each (y, x) point to the nearest edge pixel of `mask`, by brute force."""
    edges = ndimage.morphological_gradient(np.uint8(mask), footprint=ndimage.generate_binary_structure(2, 1))
    return spatial.distance.cdist(points, np.argwhere(edges)).min(axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_error_classification_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    logits, noise = ndimage.gaussian_filter(rng.standard_normal((2, 4, 90, 130)), (0, 0, 7, 7))
    truth, predicted = np.uint16(logits.argmax(axis=0)), np.uint16((logits + noise / 2)[:3].argmax(axis=0))
    truth[:5] = IGNORE_INDEX
    evaluated_truth = np.where(truth < 3, truth, 0)
    is_wrong = (truth != IGNORE_INDEX) & (evaluated_truth != predicted)
    expected_boundary = np.zeros(truth.shape, bool)
    for label in (1, 2):
        is_class_error = is_wrong & (np.where(evaluated_truth, evaluated_truth, predicted) == label)
        distances = [compute_edge_distances(np.argwhere(is_class_error), x == label) for x in (truth, predicted)]
        expected_boundary[is_class_error] = np.maximum(*distances) <= 0.02 * np.hypot(90, 130)

    errors = classify_errors(truth, predicted, [1, 2])
    np.testing.assert_array_equal(errors.boundary, expected_boundary)
    np.testing.assert_array_equal(errors.category, is_wrong & ~expected_boundary)
    assert errors.boundary.any() and errors.category.any()
