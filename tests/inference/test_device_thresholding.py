"""The accelerator's resizing and thresholding of logits, compared with Pillow's."""

import numpy as np
import pytest

from pcnet_jax.inference import thresholding
from pcnet_jax.inference.result import build_label_map
from pcnet_jax.runtime import devices


@pytest.mark.parametrize("shape", [(1, 1), (37, 90), (375, 500), (1500, 2100)])
def test_device_thresholding_matches_pillow_resize_per_class(monkeypatch, shape):
    rng = np.random.default_rng(shape)
    logits = [rng.standard_normal((size, size), np.float32) for size in (24, 40, 24)]
    logits[0][:8], logits[1][:14], logits[2][:] = -5, -5, -5  # The foreground's bounding box starts inside the image.
    background_logits = np.full(shape, np.log(0.3 / 0.7))
    resized = np.stack([background_logits, *(thresholding.resize_logits(plane, shape) for plane in logits)])
    expected = np.array([0, 7, 300, 2])[resized.argmax(axis=0)]
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    monkeypatch.setattr(thresholding, "resize_logits", None)
    assert np.mean(build_label_map(logits, [7, 300, 2], shape, 0.3, 0) != expected) < 1e-4
