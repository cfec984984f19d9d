"""Resizing as two matrix products. The bilinear resizes take sizes as arrays, so that a new size never recompiles."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

_MIN_CANVAS_SIZE = 640  # This fits any VOC or COCO image at its original size.


def get_canvas_size(image_size: int) -> int:
    """Returns the height and width to which images and masks are padded for transfer to the device."""
    return max(_MIN_CANVAS_SIZE, image_size)


def _build_bilinear_weights(
    source_size: Int[Array, ""], target_size: Int[Array, ""], target_indices: Int[Array, " rows"], capacity: int
) -> Float[Array, "rows capacity"]:
    """Returns Pillow's antialiased bilinear weights along one axis. Columns from `source_size` on are 0."""
    scale = source_size / target_size
    source_indices = jnp.arange(capacity)
    distances = source_indices + 0.5 - (target_indices[:, None] + 0.5) * scale
    weights = jnp.maximum(1 - jnp.abs(distances) / jnp.maximum(scale, 1), 0) * (source_indices < source_size)
    return weights / jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-12)


def resize_window(
    planes: Float[Array, "*n h w"],
    source_hw: Int[Array, " 2"],
    target_hw: Int[Array, " 2"],
    window_size: int,
    window_yx: Int[Array, " 2"] | tuple[int, int] = (0, 0),
) -> Float[Array, "*n window window"]:
    """Resizes the top-left `source_hw` pixels of `planes` to `target_hw`, and returns a square window of the result.

    Args:
        planes: padded at the bottom and right with any finite values.
        source_hw: the height and width without the padding.
        target_hw: the height and width of the whole result. Pixels of the window beyond it are undefined.
        window_size: the window's height and width in pixels.
        window_yx: the window's top-left corner in the result.
    """
    row_weights, column_weights = (
        _build_bilinear_weights(source_hw[axis], target_hw[axis], window_yx[axis] + jnp.arange(window_size), capacity)
        for axis, capacity in enumerate(planes.shape[-2:])
    )
    return jnp.einsum("yh,...hw,xw->...yx", row_weights, planes, column_weights, precision="highest")


def resize_padded_image(
    canvas: UInt8[Array, "h w 3"], source_hw: Int[Array, " 2"], size: int
) -> UInt8[Array, "size size 3"]:
    """Resizes the top-left `source_hw` pixels to a square. Like Pillow, it rounds after each axis."""
    planes = jnp.moveaxis(canvas, -1, 0).astype(jnp.float32)
    for axis, subscripts in ((1, "chw,xw->chx"), (0, "chx,yh->cyx")):
        weights = _build_bilinear_weights(source_hw[axis], jnp.array(size), jnp.arange(size), canvas.shape[axis])
        planes = jnp.floor(jnp.einsum(subscripts, planes, weights, precision="highest") + 0.5)
    return jnp.moveaxis(planes, 0, -1).astype(jnp.uint8)


def build_bicubic_weights(source_size: int, target_size: int, antialias: bool) -> Float[np.ndarray, "target source"]:
    """Returns the matrix of PyTorch's bicubic resize along one axis.

    With `antialias`, PyTorch widens the kernel when downscaling, uses another kernel parameter, and renormalizes the
    weights at the border instead of replicating the border pixel.
    """
    scale = source_size / target_size
    if antialias:
        kernel_scale, a, source_indices = max(scale, 1.0), -0.5, np.arange(source_size)
    else:
        kernel_scale, a, source_indices = 1.0, -0.75, np.arange(-2, source_size + 2)
    x = np.abs(source_indices + 0.5 - (np.arange(target_size)[:, None] + 0.5) * scale) / kernel_scale
    # This is Keys' cubic convolution kernel, with the parameter a, at the distance x.
    inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    weights = np.where(x < 1, inner, np.where(x < 2, outer, 0))
    weights = weights @ np.eye(source_size)[source_indices.clip(0, source_size - 1)]
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
