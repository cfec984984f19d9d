"""Merges the logits of tiles and refinement crops into one grid that spans the image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from pcnet_jax.config import TilingConfig
from pcnet_jax.inference.thresholding import Logits, resize_logits
from pcnet_jax.inference.tiling.planning import Shape
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box

_BACKGROUND_LOGIT = -20.0
_MAX_PROPOSALS = 2000


class TileMerger:
    """Accumulates the logits of tiles, ignoring their inner borders and taking the maximum where they overlap.

    Attributes:
        logits: float32, (classes, *grid_shape).
    """

    def __init__(self, class_count: int, image_shape: Shape, grid_shape: Shape, tiling: TilingConfig) -> None:
        self._image_shape = image_shape
        self._grid_shape = grid_shape
        self._tiling = tiling
        self.logits: Any = np.full((class_count, *grid_shape), _BACKGROUND_LOGIT, np.float32)

    def add_tile(self, logits: Float[np.ndarray, "classes h w"], box: Box, tile_count: int) -> None:
        """Merges the logits of the tile at `box`, in image pixels, which is one of a grid of `tile_count` tiles."""
        grid_box = _rescale_box(box, self._image_shape, self._grid_shape)
        is_interior = _compute_border_distance(grid_box, self._grid_shape) >= self._tiling.border_ratio
        for merged_logits, tile_logits in zip(self.logits, logits, strict=True):
            resized = resize_logits(apply_tile_penalty(tile_logits, tile_count, self._tiling), grid_box.shape)
            region = merged_logits[grid_box.slices]
            np.maximum(region, resized, out=region, where=is_interior)


def compute_merged_shape(image_shape: Shape, crop: Box, output_size: int) -> Shape:
    """Returns the shape of a grid over the image with `output_size` cells across `crop`, and at most one per pixel."""
    return tuple(
        round(image_length * min(1.0, output_size / crop_length))
        for image_length, crop_length in zip(image_shape, crop.shape, strict=True)
    )


def apply_tile_penalty(logits: Logits, tile_count: int, tiling: TilingConfig) -> Logits:
    """Lowers a tile's maximum logit in proportion to log(`tile_count`), because each tile may add a false positive.

    The logits are capped and not shifted, so the penalty acts alike at any threshold and does not change the boundary
    of a confident detection.
    """
    return np.minimum(logits, logits.max() - np.float32(tiling.tile_count_penalty * math.log(tile_count)))


def find_proposals(logits: Logits, image_shape: Shape, min_logit: float) -> list[Box]:
    """Returns the boxes, in image pixels, of the connected components above `min_logit`.

    They are in descending order of the maximum logit plus the logarithm of the area.
    """
    scored_boxes = []
    for component in components.find_components(logits > min_logit):
        max_logit = float(logits[component.bounds.slices][component.cropped_mask].max())
        scored_boxes.append((max_logit + math.log(component.area), component.bounds))
    scored_boxes.sort(reverse=True)
    return [_rescale_box(box, logits.shape, image_shape) for _, box in scored_boxes[:_MAX_PROPOSALS]]


def blend_logits(
    initial_logits: Logits, crops: Sequence[tuple[Box, Logits]], image_shape: Shape, weight: float, tiling: TilingConfig
) -> Float[np.ndarray, "h w"]:
    """Blends the logits of refinement crops into those of the initial pass.

    Args:
        initial_logits: a grid that spans the image.
        crops: each crop's box in image pixels, and its logits. The first crop is applied last.
        image_shape: (height, width).
        weight: the weight of a crop in its interior. It falls linearly to 0 over `tiling.border_ratio` of its side.
        tiling: the tiling config.

    Returns:
        A grid that spans the image, at the resolution of the smallest crop.
    """
    smallest_box, smallest_logits = min(crops, key=lambda crop: crop[0].height)
    grid_shape = compute_merged_shape(image_shape, smallest_box, len(smallest_logits))
    blended = np.array(resize_logits(initial_logits, grid_shape))
    for box, logits in reversed(crops):
        grid_box = _rescale_box(box, image_shape, grid_shape)
        ramp = np.minimum(_compute_border_distance(grid_box, grid_shape) / max(tiling.border_ratio, 1e-6), 1)
        blended[grid_box.slices] += weight * ramp * (resize_logits(logits, grid_box.shape) - blended[grid_box.slices])
    return blended


def _rescale_box(box: Box, source_shape: Shape, target_shape: Shape) -> Box:
    """Converts a box between two grids that span the same image. The result has at least one cell."""
    (top, bottom), (left, right) = (
        (round(span.start * target_length / source_length), round(span.stop * target_length / source_length))
        for span, source_length, target_length in zip(box.slices, source_shape, target_shape, strict=True)
    )
    return Box(top, left, max(1, bottom - top), max(1, right - left))


def _compute_border_distance(box: Box, grid_shape: Shape) -> Float[np.ndarray, "h w"]:
    """Returns each cell's distance to the nearest edge of `box`, as a fraction of its side.

    An edge that lies on the border of the grid truncates no object, so its distance is increased by 1.
    """
    distances = []
    for span, grid_length in zip(box.slices, grid_shape, strict=True):
        length = span.stop - span.start
        positions = (np.arange(length, dtype=np.float32) + 0.5) / length
        distances.append(np.minimum(positions + (span.start == 0), 1 - positions + (span.stop == grid_length)))
    return np.minimum.outer(*distances)
