"""The purity metric of tools/draw_superpixels.py."""

import numpy as np

from tools.draw_superpixels import count_impure_pixels


def test_impure_pixels_are_those_outside_majority_class_of_their_superpixel():
    superpixels, labels = np.array([0, 0, 0, 1, 1, 1, 1, 2]), np.array([1, 1, 0, 0, 2, 2, 3, 65535])
    assert count_impure_pixels(superpixels, labels) == 3
