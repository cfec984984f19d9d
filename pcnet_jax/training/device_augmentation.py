"""Applies an `Augmentation` inside the training step."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt, UInt8

from pcnet_jax.training.augmentation import Augmentation

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _compute_source_coordinates(
    augmentation: Augmentation, size_hw: Any, canvas_size: int
) -> tuple[Float[Array, "canvas canvas"], Float[Array, "canvas canvas"], Array]:
    """Returns the source y and x of each pixel's center, and whether they lie within `size_hw`."""
    centres = jnp.arange(canvas_size) + 0.5
    # In units of the original height, from the image's center.
    y = centres[:, None] / size_hw[0] - 0.5
    x = (centres[None, :] / size_hw[1] - 0.5) * augmentation.aspect_ratio
    cosine, sine = jnp.cos(jnp.radians(augmentation.angle)), jnp.sin(jnp.radians(augmentation.angle))
    source_y = sine * x + cosine * y
    source_x = augmentation.flip_sign * (cosine * x - sine * y) / augmentation.aspect_ratio
    is_inside = (jnp.abs(source_y) < 0.5) & (jnp.abs(source_x) < 0.5)
    return (source_y + 0.5) * size_hw[0], (source_x + 0.5) * size_hw[1], is_inside


def _compute_luma(image: Float[Array, "s s 3"]) -> Float[Array, "s s 1"]:
    return jnp.sum(image * jnp.array(_LUMA_WEIGHTS), axis=-1, keepdims=True)


def _augment_image(image: UInt8[Array, "s s 3"], augmentation: Augmentation) -> UInt8[Array, "s s 3"]:
    """Warps the image bilinearly, with black corners, and then jitters its colors."""
    y, x, is_inside = _compute_source_coordinates(augmentation, image.shape[:2], len(image))

    def warp_channel(channel: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(channel / 255, [y - 0.5, x - 0.5], order=1, mode="nearest")

    pixels = jax.vmap(warp_channel, -1, -1)(image) * is_inside[..., None]
    luma = _compute_luma(pixels)
    pixels = jnp.clip(luma + augmentation.saturation * (pixels - luma), 0, 1)
    pixels = jnp.clip(pixels**augmentation.gamma * augmentation.brightness, 0, 1)
    mean_luma = _compute_luma(pixels).mean()
    pixels = jnp.clip(mean_luma + augmentation.contrast * (pixels - mean_luma), 0, 1)
    return jnp.round(255 * pixels).astype(jnp.uint8)


def _augment_labels(
    labels: UInt[Array, "*n canvas canvas"], size_hw: Int[Array, " 2"], augmentation: Augmentation
) -> UInt[Array, "*n canvas canvas"]:
    """Warps the top-left `size_hw` pixels by nearest neighbor. The new corners are ignored (the dtype's maximum)."""
    y, x, is_inside = _compute_source_coordinates(augmentation, size_hw, labels.shape[-1])
    rows = jnp.clip(y.astype(int), 0, size_hw[0] - 1)
    columns = jnp.clip(x.astype(int), 0, size_hw[1] - 1)
    warped_labels = jnp.asarray(labels)[..., rows, columns]
    ignore_index = jnp.array(jnp.iinfo(labels.dtype).max, labels.dtype)
    return jnp.where(is_inside, warped_labels, ignore_index)


def augment_view(
    image: UInt8[Array, "s s 3"],
    labels: UInt[Array, "*n canvas canvas"],
    label_size_hw: Int[Array, " 2"],
    parameters: Float[Array, " fields"],
) -> tuple[UInt8[Array, "s s 3"], UInt[Array, "*n canvas canvas"]]:
    """Applies one transform to an image and its labels.

    Args:
        image: an RGB image at the network's input size.
        labels: label planes, each in the top-left corner of a square canvas.
        label_size_hw: the labels' height and width without the canvas's padding.
        parameters: the fields of an `Augmentation`.

    Returns:
        The augmented image and labels, in the shapes and dtypes of the inputs.
    """
    augmentation = Augmentation(*parameters)
    return _augment_image(image, augmentation), _augment_labels(labels, label_size_hw, augmentation)
