"""Encodes images and label maps as the bytes of image files."""

import io
from typing import Any

import numpy as np
from jaxtyping import UInt
from PIL import Image

from pcnet_jax.data.class_names import build_palette


def encode_image(image: Image.Image, file_format: str, **options: Any) -> bytes:
    """Returns `image` as a file of Pillow's `file_format`, such as "JPEG". `options` go to `Image.save`."""
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_mask_png(mask: UInt[np.ndarray, "h w"]) -> bytes:
    """Returns a PNG whose values are the labels: a palette image for uint8, and 16-bit grayscale for uint16."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(build_palette().tobytes())
    return encode_image(image, "PNG", compress_level=1)
