"""The device's image resize, compared with Pillow's."""

import jax
import numpy as np
import pytest

from pcnet_jax.data.transforms import resize_image
from pcnet_jax.models.backbones.features import pad_to_canvas
from pcnet_jax.models.ops.resampling import resize_padded_image
from tests.helpers.common import make_noise_image

resize_on_device = jax.jit(resize_padded_image, static_argnums=2)


@pytest.mark.parametrize("size", [64, 400])
@pytest.mark.parametrize("shape", [(1, 1), (97, 33), (375, 500), (640, 640), (700, 300)])
def test_device_resize_matches_pillow(shape, size):
    image = make_noise_image(0, shape)
    difference = np.int32(resize_on_device(*pad_to_canvas(image, size), size)) - resize_image(image, size)
    assert np.abs(difference).max() <= 2  # Each axis is rounded, and Pillow may resize them in the other order.
    assert np.abs(difference).mean() < 0.3
