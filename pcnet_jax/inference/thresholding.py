"""Resizes logits from a model's grid to the image's size and thresholds them, on the host or on an accelerator."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt
from PIL import Image

from pcnet_jax.models.ops.resampling import resize_window
from pcnet_jax.runtime import devices
from pcnet_jax.structures.boxes import Box

Logits = Float[np.ndarray, "_h _w"]

# On a device, grids are padded and the output is computed in windows, so each class count compiles only once. The
# larger grids of merged tiles are processed on the host.
_MAX_GRID_SIZE, _WINDOW_SIZE = 512, 1024
_MAX_DEVICE_CLASSES = 64  # Each class needs 4 MB for a window.


class CroppedLabelMap(NamedTuple):
    """The labels within `box`. All pixels outside it are background."""

    label_map: UInt[np.ndarray, "_h _w"]
    box: Box


def resize_logits(logits: Logits, shape: tuple[int, ...], region: Box | None = None) -> Logits:
    """Resizes `logits` bilinearly to `shape`, and returns the whole result or only its `region`."""
    region = region or Box(0, 0, *shape)
    row_count, column_count = logits.shape
    left, top, right, bottom = region.xyxy
    source_xyxy = (
        left * column_count / shape[1],
        top * row_count / shape[0],
        right * column_count / shape[1],
        bottom * row_count / shape[0],
    )
    return np.asarray(Image.fromarray(logits).resize(region.size_wh, Image.Resampling.BILINEAR, source_xyxy))


def assign_labels(
    logits: Sequence[Logits], labels: UInt[np.ndarray, " classes"], shape: tuple[int, ...], min_logit: float
) -> CroppedLabelMap | None:
    """Assigns each pixel the label whose resized logit is highest and above `min_logit`, or 0.

    Args:
        logits: for each class, a grid that spans the image. The grids may differ in size.
        labels: the label of each class.
        shape: the image's (height, width).
        min_logit: the threshold, as a logit.

    Returns:
        The part of the label map that may contain foreground, or None if no logit is above `min_logit`.
    """
    boxes = {}
    for index, grid in enumerate(logits):
        foreground_cells = grid > min_logit
        if foreground_cells.any():
            boxes[index] = _get_affected_box(foreground_cells, shape)
    if not boxes:
        return None
    union = Box.from_points(np.array([box.xyxy for box in boxes.values()]), shape)
    fits_device = len(logits) <= _MAX_DEVICE_CLASSES and all(max(grid.shape) <= _MAX_GRID_SIZE for grid in logits)
    if fits_device and devices.is_accelerator():
        return CroppedLabelMap(_assign_on_device(logits, labels, shape, min_logit, union), union)

    label_map = np.zeros(union.shape, labels.dtype)
    best_margin = np.zeros(union.shape, np.float32)  # Memory pages that no class reaches are never allocated.
    for index, box in boxes.items():
        margin, region = resize_logits(logits[index], shape, box) - min_logit, box.relative_to(union).slices
        np.copyto(label_map[region], labels[index], where=margin > best_margin[region])
        np.maximum(best_margin[region], margin, out=best_margin[region])
    return CroppedLabelMap(label_map, union)


def _get_affected_box(cells: Bool[np.ndarray, "_h _w"], shape: tuple[int, ...]) -> Box:
    """Returns the part of an image of `shape` that the selected `cells` of a grid can affect through interpolation."""
    scale_xy = np.divide(shape, cells.shape)[::-1]
    corners_xy = np.reshape(Box.from_mask(cells).xyxy, (2, 2))
    cell_padding, pixel_padding = np.array([[-1], [1]]), np.array([[-1], [2]])
    return Box.from_points((corners_xy + cell_padding) * scale_xy + pixel_padding, shape)


def _assign_on_device(
    logits: Sequence[Logits], labels: np.ndarray, shape: tuple[int, ...], min_logit: float, box: Box
) -> UInt[np.ndarray, "h w"]:
    """Returns the label map within `box`, computed on the device one window at a time."""
    margins = np.zeros((len(logits), _MAX_GRID_SIZE, _MAX_GRID_SIZE), np.float32)
    for padded_grid, grid in zip(margins, logits, strict=True):
        np.subtract(grid, min_logit, out=padded_grid[: grid.shape[0], : grid.shape[1]])
    grid_hw, image_hw = np.array([grid.shape for grid in logits], np.int32), np.array(shape, np.int32)
    offsets_yx = list(itertools.product(range(0, box.height, _WINDOW_SIZE), range(0, box.width, _WINDOW_SIZE)))
    shared_margins = jax.device_put(margins) if len(offsets_yx) > 1 else margins
    windows = [
        _assign_window(shared_margins, grid_hw, labels, image_hw, np.array([box.top + y, box.left + x], np.int32))
        for y, x in offsets_yx
    ]
    label_map = np.empty(box.shape, labels.dtype)
    for (y, x), window in zip(offsets_yx, jax.device_get(windows), strict=True):
        region = label_map[y : y + _WINDOW_SIZE, x : x + _WINDOW_SIZE]
        region[...] = window[: region.shape[0], : region.shape[1]]
    return label_map


@jax.jit
def _assign_window(
    margins: Float[Array, "classes g g"],
    grid_hw: Int[Array, "classes 2"],
    labels: UInt[Array, " classes"],
    image_hw: Int[Array, " 2"],
    window_yx: Int[Array, " 2"],
) -> UInt[Array, "window window"]:
    """Returns the labels of the window at `window_yx`. `margins` are padded logits minus the threshold."""
    resize = functools.partial(resize_window, target_hw=image_hw, window_size=_WINDOW_SIZE, window_yx=window_yx)
    resized = jax.vmap(resize)(margins, grid_hw)
    return jnp.where(resized.max(axis=0) > 0, labels[resized.argmax(axis=0)], 0)
