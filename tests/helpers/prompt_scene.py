"""An image of a red and a blue disc on a gray background, for the tests that run SAM."""

import numpy as np

from tests.helpers.common import make_disc_mask, make_noise_image

SHAPE = (120, 160)
RED_MASK = make_disc_mask(SHAPE, (40, 50), 25)
BLUE_MASK = make_disc_mask(SHAPE, (80, 120), 20)
IMAGE = np.select(
    [RED_MASK[..., None], BLUE_MASK[..., None]], [(220, 30, 30), (30, 30, 220)], 120 + make_noise_image(0, SHAPE) // 16
).astype(np.uint8)
