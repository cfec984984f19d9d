"""Input discovery tells an image in a second format from a mask of the same stem."""

import numpy as np

from pcnet_jax.batch.inputs.discovery import find_input_files
from tests.helpers.annotation_files import SMOOTH_IMAGE
from tests.helpers.common import make_disc_mask, save_image

DISC_MASK = make_disc_mask(centre=(20, 18))
BINARY_MASK = np.where(DISC_MASK, 255, 0).astype(np.uint8)


def test_png_copy_of_a_jpeg_is_not_excluded_as_a_mask(tmp_path):
    flat_color_image = np.dstack([BINARY_MASK, BINARY_MASK // 2, BINARY_MASK])
    for name, array in {
        "a.jpg": SMOOTH_IMAGE,
        "a.png": SMOOTH_IMAGE,
        "b.jpg": flat_color_image,
        "b.png": flat_color_image,
        "c.jpg": SMOOTH_IMAGE,
        "c.png": BINARY_MASK,
    }.items():
        save_image(tmp_path / name, array)
    assert [path.name for path in find_input_files([tmp_path], ())] == ["a.jpg", "a.png", "b.jpg", "b.png", "c.jpg"]
