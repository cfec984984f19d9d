"""Drawing label maps over images."""

import numpy as np
import pytest

from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.visualization import drawing


def test_overlay_tints_and_outlines_classes_in_their_colors():
    pixels, label_map = np.full((20, 30, 3), 100, np.uint8), np.zeros((20, 30), np.uint16)
    label_map[2:8, 3:9], label_map[10:16, 3:9], label_map[10:16, 20:26] = 1, 300, IGNORE_INDEX
    overlay = np.asarray(drawing.draw_overlay(pixels, label_map), float)
    assert (overlay[:, 11:18] == 100).all()
    color_by_corner = {(2, 3): (255, 48, 48), (10, 3): (41, 121, 255), (10, 20): (128, 128, 128)}
    for (top, left), colour in color_by_corner.items():
        assert overlay[top - 1, left - 1] == pytest.approx(colour)
        assert overlay[top + 2, left + 2] == pytest.approx(0.22 * np.array(colour) + 78, abs=1)
