"""Compiled feature extraction with a frozen backbone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.models.backbones.base import Architecture, Backbone
from pcnet_jax.models.ops.resampling import get_canvas_size, resize_padded_image
from pcnet_jax.runtime import batching, devices

FeatureMaps = Sequence[Any]  # NumPy or JAX arrays, each (h, w, c).

# From a factor of 6 on, `resize_image` first averages blocks of pixels, which the device's resize does not reproduce.
_MAX_DEVICE_DOWNSCALE_FACTOR = 5


@functools.partial(jax.jit, static_argnums=0)
def extract_features(architecture: Architecture, params: Any, pixels: UInt8[Array, "h w 3"]) -> list[Array]:
    """Returns the feature maps of one RGB image, each (h, w, c)."""
    feature_maps: Any = architecture.apply({"params": params}, pixels[None])
    return [feature_map[0] for feature_map in feature_maps]


def build_extractor(backbone: Backbone) -> Callable[[RgbImage], FeatureMaps]:
    """Returns `extract_features`, bound to `backbone`."""
    return functools.partial(extract_features, backbone.architecture, jax.device_put(backbone.params))


def pad_to_canvas(pixels: RgbImage, size: int) -> tuple[RgbImage, Int[np.ndarray, " 2"]]:
    """Pads an image to the fixed shape from which the device resizes it to `size` × `size`.

    An image that is too large for the device's resize is resized here first.

    Returns:
        The padded image, and the height and width without the padding.
    """
    canvas_size = get_canvas_size(size)
    if max(pixels.shape) > min(canvas_size, _MAX_DEVICE_DOWNSCALE_FACTOR * size):
        pixels = resize_image(pixels, size)
    canvas = np.zeros((canvas_size, canvas_size, 3), np.uint8)
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    return canvas, np.array(pixels.shape[:2], np.int32)


@functools.partial(jax.jit, static_argnums=0)
def resize_and_extract(
    static_args: tuple[Architecture, int], params: Any, canvas: UInt8[Array, "h w 3"], size_hw: Int[Array, " 2"]
) -> list[Array]:
    """Resizes the result of `pad_to_canvas` to a square, and returns that image followed by its feature maps.

    `static_args` is the architecture and the square's size, because `map_batched` passes one static argument.
    """
    architecture, size = static_args
    pixels = resize_padded_image(canvas, size_hw, size)
    return [pixels, *extract_features(architecture, params, pixels)]


class CropExtractor:
    """Resizes crops to squares and runs a backbone on them. An accelerator does both steps; a CPU uses Pillow."""

    def __init__(self, backbone: Backbone) -> None:
        self._architecture = backbone.architecture
        self._get_params = devices.replicate_lazily(backbone.params)

    def __call__(self, crops: Sequence[RgbImage], size: int, batch_size: int) -> list[FeatureMaps]:
        """Returns, for each crop, its `size` × `size` image followed by its feature maps.

        `batch_size` applies only on an accelerator.
        """
        if devices.is_accelerator():
            padded_crops = devices.map_on_host(functools.partial(pad_to_canvas, size=size), crops)
            static_args = self._architecture, size
            return batching.map_batched(resize_and_extract, static_args, self._get_params(), padded_crops, batch_size)
        images = [resize_image(crop, size) for crop in crops]
        return [[image, *extract_features(self._architecture, self._get_params(), image)] for image in images]
