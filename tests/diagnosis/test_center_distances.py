import numpy as np
from scipy import ndimage

from pcnet_jax.diagnosis.center_distances import sum_center_distances
from tests.helpers.common import make_disc_mask

SHAPE = (120, 160)


def test_distances_are_measured_from_the_center_of_correct_cells():
    features = np.random.default_rng(0).random((*SHAPE, 5), np.float32)
    normalized_features = features / np.linalg.norm(features, axis=-1, keepdims=True)
    truth = make_disc_mask(SHAPE, (60, 40), 25)
    predicted = ndimage.binary_dilation(truth, np.ones((3, 3)), 2) & ~make_disc_mask(SHAPE, (60, 40), 5)
    is_correct = predicted == truth
    expected = np.zeros((2, 2))
    for region in (truth, ~truth):
        center = features[region & is_correct].mean(axis=0)
        for row, cells in zip(expected, (region & is_correct, region & ~is_correct), strict=True):
            row += np.sum(1 - normalized_features[cells] @ center / np.linalg.norm(center)), cells.sum()

    actual = sum_center_distances(features, np.float32(truth), np.float32(predicted), np.ones(SHAPE, np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
