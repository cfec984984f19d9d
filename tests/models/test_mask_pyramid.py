"""The device's mask pyramid, compared with the one that Pillow builds on the host."""

import jax
import numpy as np
import pytest

from pcnet_jax.data import transforms
from pcnet_jax.models.mask_pyramid import build_mask_pyramid, pack_mask
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.common import make_disc_mask

GRID_SIZES = (13, 50, 400)
build_pyramid_on_device = jax.jit(build_mask_pyramid, static_argnums=1)


def compute_device_and_host_levels(labels, classes):
    """Returns two lists, each with the masks on every grid followed by the valid fractions on every grid."""
    device_pyramid = build_pyramid_on_device(pack_mask(labels, classes, 400), GRID_SIZES)
    host_pyramid = transforms.build_host_mask_pyramid([labels], classes, GRID_SIZES)
    return jax.tree.leaves(device_pyramid), [level[0] for level in jax.tree.leaves(host_pyramid)]


@pytest.mark.parametrize("shape", [(1, 1), (7, 640), (375, 500), (640, 427), (640, 640)])
def test_mask_within_canvas_matches_pillow(shape):
    labels = np.random.default_rng(shape).choice(np.uint16([0, 3, 300, IGNORE_INDEX]), shape)
    for actual, expected in zip(*compute_device_and_host_levels(labels, [3, 300]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(641, 300), (3000, 4000)])
def test_mask_larger_than_canvas_is_within_two_percent_of_pillow(shape):
    labels = make_disc_mask(shape, (shape[0] // 3, shape[1] // 2), shape[1] // 5).astype(np.uint16)
    labels[-shape[0] // 4 :] = IGNORE_INDEX
    actual, expected = compute_device_and_host_levels(labels, [1])
    for level in (0, 1, 2, 3):
        np.testing.assert_allclose(actual[level], expected[level], atol=0.02)
    assert np.abs(actual[-1] - expected[-1]).mean() < 0.002  # The ignored region's border is rounded to a pixel.


def test_tiny_object_in_large_ignored_region_keeps_its_area():
    labels = np.full((3000, 4000), IGNORE_INDEX, np.uint16)
    labels[1000:1004, 2000:2004] = 1
    actual, _ = compute_device_and_host_levels(labels, [1])
    assert actual[1].mean() == pytest.approx(16 / labels.size, rel=0.1)
