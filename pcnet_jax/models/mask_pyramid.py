"""Transfer of masks to the device as uint8 at one fixed shape, and their resizing there to the grids of a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from pcnet_jax.models.ops.resampling import get_canvas_size, resize_window
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

FULL_COVERAGE, IGNORED = 254, 255


class PackedMask(NamedTuple):
    """One image's masks, in the top-left corner of a square canvas.

    Attributes:
        coverage: uint8, (classes, canvas, canvas): each class's fraction of a pixel × `FULL_COVERAGE`, or `IGNORED`.
        size_hw: int32, (2,): the height and width without the padding.
    """

    coverage: Any
    size_hw: Any


class MaskPyramid(NamedTuple):
    """One image's masks on several square grids.

    Attributes:
        masks: for each grid, the fraction of each cell that each class covers.
        valid: for each grid, the fraction of each cell that is not ignored.
    """

    masks: list[Float[Array, "_g _g classes"]]
    valid: list[Float[Array, "_g _g"]]


def _downsample(selected: np.ndarray, size: int) -> np.ndarray:
    """Resizes the boolean mask `selected` to `size` × `size`, as uint8 fractions from 0 to `FULL_COVERAGE`."""
    if not selected.any():
        return np.zeros((size, size), np.uint8)
    image = Image.fromarray(selected.view(np.uint8) * np.uint8(FULL_COVERAGE))
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def pack_mask(labels: LabelMap, classes: Sequence[int], image_size: int) -> PackedMask:
    """Packs one plane for each label value in `classes`.

    The packing is lossless if `labels` fits the canvas. A larger label map is resized to `image_size`, antialiased.
    """
    canvas_size = get_canvas_size(image_size)
    fits_canvas = max(labels.shape) <= canvas_size
    height, width = labels.shape if fits_canvas else (image_size, image_size)
    coverage = np.zeros((len(classes), canvas_size, canvas_size), np.uint8)
    planes, is_ignored = coverage[:, :height, :width], labels == IGNORE_INDEX
    for plane, label in zip(planes, classes, strict=True):
        if fits_canvas:
            np.multiply((labels == label).view(np.uint8), np.uint8(FULL_COVERAGE), out=plane)
        else:
            plane[...] = _downsample(labels == label, image_size)
    if not fits_canvas:
        # A pixel that a class partly covers stays valid, so that a thin object in an ignored region is not lost.
        is_ignored = (_downsample(is_ignored, image_size) > FULL_COVERAGE // 2) & ~planes.any(axis=0)
    if is_ignored.any():
        np.copyto(planes, IGNORED, where=is_ignored)
    return PackedMask(coverage, np.array([height, width], np.int32))


def build_mask_pyramid(mask: PackedMask, grids: Sequence[int]) -> MaskPyramid:
    """Resizes `mask` to each of the square sizes in `grids`, antialiased, so that a tiny object keeps its weight."""
    is_valid = mask.coverage != IGNORED
    fractions = jnp.where(is_valid, mask.coverage / FULL_COVERAGE, 0)
    planes = jnp.concatenate([fractions, is_valid[:1].astype(fractions.dtype)])
    levels = [resize_window(planes, mask.size_hw, jnp.array([size, size]), size) for size in grids]
    masks = [jnp.moveaxis(level[:-1], 0, -1) for level in levels]
    return MaskPyramid(masks=masks, valid=[level[-1] for level in levels])
