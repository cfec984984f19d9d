"""`Outline`, the result of a prompt: one object's logits on a crop of the image, and its mask."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from pcnet_jax.inference.thresholding import assign_labels
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance

MAX_POINTS = 20  # The limit for one prompt.
_BACKGROUND_LOGIT = -16.0
_MIN_COMPONENT_RATIO = 0.02  # Relative to the area of the largest component.


def select_crop_around(box: Box, image_shape: tuple[int, int], min_size: float) -> Box:
    """Returns the whole image, or a square crop around `box` of at least `min_size` pixels and twice its longer side.

    The crop's side is the image's longer side divided by a power of 2, and its position is a multiple of a quarter of
    that side. Nearby prompts therefore get the same crop, and share its cached features.
    """
    halving_count = math.floor(math.log2(max(image_shape) / max(min_size, 2 * max(box.shape))))
    size = math.ceil(max(image_shape) / 2 ** max(0, halving_count))
    crop_shape, stride = np.minimum(size, image_shape), size / 4
    center_yx = np.array([box.top + box.height / 2, box.left + box.width / 2])
    corner_yx = np.round((center_yx - crop_shape / 2) / stride) * stride
    return Box(*map(int, np.clip(corner_yx, 0, image_shape - crop_shape)), *map(int, crop_shape))


class CropLogits(NamedTuple):
    """A square `grid` of logits that spans `crop`, a box in image pixels."""

    crop: Box
    grid: Float[np.ndarray, "g g"]

    def resample_to(self, crop: Box) -> Float[np.ndarray, "g g"]:
        """Returns a grid of the same size that spans `crop`, with background logits outside `self.crop`."""
        if crop == self.crop:
            return self.grid
        source_xyxy = np.multiply(crop.relative_to(self.crop).xyxy, len(self.grid)) / np.tile(self.crop.size_wh, 2)
        resampled = Image.fromarray(self.grid).transform(
            self.grid.shape[::-1],
            Image.Transform.EXTENT,
            source_xyxy.tolist(),
            Image.Resampling.BILINEAR,
            fillcolor=_BACKGROUND_LOGIT,
        )
        return np.asarray(resampled)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Outline:
    """The segmentation of one object.

    Attributes:
        score: the model's estimate of the mask's IoU.
        logits: can be passed with the next prompt for the same object.
        alternatives: other interpretations of the prompt, such as a part or the whole, by descending score.
        shape: the image's (height, width).
        foreground_points: the prompt's points on the object, as (x, y) in image pixels.
    """

    score: float
    logits: CropLogits = dataclasses.field(repr=False)
    alternatives: Sequence["Outline"] = dataclasses.field(default=(), repr=False)
    shape: tuple[int, int] = dataclasses.field(repr=False)
    foreground_points: Float[np.ndarray, "n 2"] = dataclasses.field(repr=False)

    @functools.cached_property
    def mask(self) -> Bool[np.ndarray, "h w"]:
        """The mask at the image's size."""
        return self.instance.mask if self.instance else np.zeros(self.shape, bool)

    @functools.cached_property
    def instance(self) -> Instance | None:
        """The mask within its bounding box, whose cost does not depend on the image's size; None if it is empty."""
        crop, grid = self.logits
        filtered_logits = np.where(self._foreground_cells, grid, -np.abs(grid))
        cropped = assign_labels([filtered_logits], np.ones(1, np.uint8), crop.shape, 0.0)
        if cropped is None:
            return None
        untrimmed = Instance(cropped.box.offset_by(crop), cropped.label_map.view(bool), self.shape)
        return untrimmed.replace_mask(untrimmed.cropped_mask)

    @property
    def approximate_bounds(self) -> Box | None:
        """The bounding box in image pixels, at the resolution of the logit grid; None if the mask is empty."""
        if not self._foreground_cells.any():
            return None
        crop, grid = self.logits
        corners_xy = np.reshape(Box.from_mask(self._foreground_cells).xyxy, (2, 2)) * crop.size_wh / len(grid)
        return Box.from_points(corners_xy + crop.origin_xy, self.shape)

    @property
    def is_truncated(self) -> bool:
        """Whether the mask touches an edge of its crop that is not an edge of the image."""
        cells = self._foreground_cells
        edges = cells[:, 0], cells[0], cells[:, -1], cells[-1]  # Left, top, right and bottom, as in `xyxy`.
        is_inner_edge = np.not_equal(self.logits.crop.xyxy, Box(0, 0, *self.shape).xyxy)
        return any(edge.any() for edge, is_inner in zip(edges, is_inner_edge, strict=True) if is_inner)

    @functools.cached_property
    def _foreground_cells(self) -> Bool[np.ndarray, "g g"]:
        """The positive cells, without the small spurious components that SAM predicts, unless they contain a point."""
        crop, grid = self.logits
        component_ids, component_count = components.label_components(grid > 0)
        if component_count < 2:
            return grid > 0
        areas = np.bincount(component_ids.ravel())
        is_retained = areas >= _MIN_COMPONENT_RATIO * areas[1:].max()
        cells_xy = ((self.foreground_points - crop.origin_xy) * len(grid) / crop.size_wh).astype(int)
        columns, rows = cells_xy.clip(0, len(grid) - 1).T
        is_retained[component_ids[rows, columns]] = True
        return is_retained[component_ids] & (grid > 0)
