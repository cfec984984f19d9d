"""Resizes images and label maps to a model's square input and to its feature grids."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap


class LabeledView(NamedTuple):
    """A crop of an image. `pixels` have the model's input size, and `labels` keep the image's resolution."""

    pixels: RgbImage
    labels: LabelMap


class HostMaskPyramid(NamedTuple):
    """The support masks of K shots, with one array for each feature grid of G × G cells.

    Attributes:
        masks: (K, G, G, classes), the fraction of each cell that each class covers.
        valid: (K, G, G), the fraction of each cell that is not `IGNORE_INDEX`.
    """

    masks: list[Float[np.ndarray, "k _h _w classes"]]
    valid: list[Float[np.ndarray, "k _h _w"]]


def resize_image(pixels: RgbImage, size: int) -> RgbImage:
    """Resizes to `size` × `size` with antialiased bilinear interpolation, ignoring the aspect ratio."""
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3))


def resize_label_map(labels: LabelMap, size: int) -> LabelMap:
    """Resizes to `size` × `size` with nearest-neighbor interpolation, ignoring the aspect ratio."""
    return np.asarray(Image.fromarray(labels).resize((size, size), Image.Resampling.NEAREST))


def downsample_mask(mask: np.ndarray, grid_sizes: Sequence[int]) -> list[Float[np.ndarray, "_h _w"]]:
    """Returns a (G, G) array for each G in `grid_sizes`, with the fraction of each cell that the (H, W) `mask` covers.

    The resize is antialiased, so an object smaller than a cell keeps its weight.
    """
    if mask.all() or not mask.any():
        return [np.full((size, size), mask.flat[0], np.float32) for size in grid_sizes]
    image = Image.fromarray(mask.astype(np.float32))
    return [np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)) for size in grid_sizes]


def build_host_mask_pyramid(
    label_maps: Sequence[LabelMap], classes: Sequence[int], grid_sizes: Sequence[int]
) -> HostMaskPyramid:
    """Downsamples the label maps of K shots to each feature grid.

    Args:
        label_maps: one (H, W) array for each shot. Their shapes may differ.
        classes: the labels, in the order of the masks' last axis.
        grid_sizes: the side of each feature grid, in cells.
    """
    masks_by_shot, valid_by_shot = [], []
    for labels in label_maps:
        masks_by_class = [downsample_mask(labels == label, grid_sizes) for label in classes]
        masks_by_shot.append([np.stack(level, axis=-1) for level in zip(*masks_by_class, strict=True)])
        valid_by_shot.append(downsample_mask(labels != IGNORE_INDEX, grid_sizes))
    return HostMaskPyramid(
        masks=[np.stack(level) for level in zip(*masks_by_shot, strict=True)],
        valid=[np.stack(level) for level in zip(*valid_by_shot, strict=True)],
    )
