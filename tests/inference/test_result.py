"""The conversion of logits to a label map."""

import numpy as np
import pytest
from PIL import Image

from pcnet_jax.inference.result import build_label_map
from tests.helpers.common import make_disc_mask


@pytest.mark.parametrize("seed", range(10))
def test_label_map_matches_the_argmax_of_fully_resized_logits(seed):
    rng = np.random.default_rng(seed)
    logits = list(rng.normal(-4, 2.5, (3, 9, 9)).astype(np.float32))
    shape = tuple(rng.integers(5, 200, 2).tolist())
    resized = [np.asarray(Image.fromarray(grid).resize(shape[::-1], Image.Resampling.BILINEAR)) for grid in logits]
    threshold_logits = np.full(shape, np.log(0.3 / 0.7))
    expected = np.array([0, 7, 300, 2])[np.argmax([threshold_logits, *resized], axis=0)]
    assert np.mean(build_label_map(logits, [7, 300, 2], shape, threshold=0.3, min_area=0) != expected) < 2e-4


def test_min_area_removes_only_smaller_components():
    large, small = make_disc_mask(radius=9), make_disc_mask(centre=(5, 5), radius=2)
    logits = [np.where(large | small, 5, -5).astype(np.float32)]
    np.testing.assert_array_equal(build_label_map(logits, [1], (48, 64), 0.5, min_area=small.sum()), large | small)
    np.testing.assert_array_equal(build_label_map(logits, [1], (48, 64), 0.5, min_area=small.sum() + 1), large)
