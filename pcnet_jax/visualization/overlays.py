"""Draws a result's overlay: the tinted image with each instance's outline and id, and a legend."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance
from pcnet_jax.visualization import drawing, fonts
from pcnet_jax.visualization.drawing import Mask

_PointXY = tuple[float, float]

_MAX_CAPTION_COUNT = 1000
_MAX_LEGEND_ROWS = 20
_MAX_CLASS_NAME_LENGTH = 30
# A caption is drawn beside its instance, if there is room, unless the instance has this many times its area.
_MIN_INSTANCE_TO_CAPTION_AREA_RATIO = 4
# An instance is subsampled to about this many pixels per side for its distance transform.
_DISTANCE_GRID_SIZE = 24


class _LegendRow(NamedTuple):
    text: str
    font: fonts.Font
    colour: str


class _OverlayCanvas:
    """An overlay that tracks which pixels contain text.

    Coordinates are in the overlay's pixels, which are `scale` times those of `label_map`.
    """

    def __init__(self, image: Image.Image, label_map: Mask) -> None:
        self.image, self.label_map, self.draw = image, label_map, ImageDraw.Draw(image)
        self.scale = image.width / label_map.shape[1]
        self.font = fonts.load_default_font(max(10, max(image.size) // 70))
        self.line_height = 1.3 * self.font.size
        self._has_text = np.zeros((image.height, image.width), bool)

    def reserve_box(
        self, size_wh: tuple[float, float], corners: Sequence[_PointXY], may_cover_instances: bool = False
    ) -> _PointXY | None:
        """Draws a black text box at the first free position among the top-left `corners`, and returns that corner.

        Each corner is first clamped so that the box is inside the image. Returns None if no position is free.
        """
        width, height = size_wh
        max_corner = np.maximum(0, np.subtract(self.image.size, size_wh))
        for x, y in np.clip(corners, 0, max_corner).tolist():
            xyxy = np.array([x, y, x + width, y + height])
            has_text = self._has_text[Box.from_points(xyxy, self._has_text.shape).slices]
            labels = self.label_map[Box.from_points(xyxy / self.scale, self.label_map.shape).slices]
            if not has_text.any() and (may_cover_instances or not labels.any()):
                has_text[:] = True
                self.draw.rectangle(xyxy.tolist(), "black")
                return x, y
        return None


def _draw_inner_outline(canvas: _OverlayCanvas, instance: Instance, colour: str) -> None:
    """Draws the part of an instance's boundary that touches or crosses another instance."""
    thickness = max(1, max(instance.image_shape) // 700)
    box = Box.from_points(np.add(instance.box, thickness * np.array([-1, -1, 1, 1])), instance.image_shape)
    mask = instance.crop_mask(box)
    neighbors = (canvas.label_map[box.slices] > 0) & ~mask
    if neighbors.any():
        rows, columns = np.nonzero(mask & ndimage.maximum_filter(neighbors, 2 * thickness + 1))
        points = np.column_stack([columns + box.left, rows + box.top]) * canvas.scale
        canvas.draw.point(points.ravel().tolist(), colour)


def _draw_legend(canvas: _OverlayCanvas, instances: Sequence[Instance], colours: Mapping[int, str]) -> None:
    """Draws each class's color, name and instance count in a corner of the image, if one is free."""
    instance_counts = collections.Counter((instance.label, instance.name) for instance in instances)
    rows = []
    for (label, name), count in instance_counts.most_common(_MAX_LEGEND_ROWS):
        title = " ".join(name.split())[:_MAX_CLASS_NAME_LENGTH]
        font = fonts.find_font(title, canvas.font.size)
        if not font:
            title, font = f"class {label}", canvas.font
        rows.append(_LegendRow(f" {title}: {count} ", font, drawing.get_color(label, colours)))

    line_height = canvas.line_height
    size_wh = line_height + max(row.font.getlength(row.text) for row in rows), line_height * len(rows)
    image_corners = list(itertools.product((0, canvas.image.width), (0, canvas.image.height)))
    corner = canvas.reserve_box(size_wh, image_corners)
    if not corner:
        return
    left, top = corner
    for index, row in enumerate(rows):
        row_top = top + index * line_height
        swatch = np.array([left, row_top, left, row_top]) + line_height * np.array([0.2, 0.2, 0.8, 0.8])
        canvas.draw.rectangle(swatch.tolist(), row.colour)
        text_origin = left + 0.8 * line_height, row_top + line_height / 2
        canvas.draw.text(text_origin, row.text, "white", row.font, anchor="lm")


def _find_innermost_point(instance: Instance, label_map: Mask) -> _PointXY:
    """Returns the point farthest from the boundary of the instance's visible part, or of all of it if it is hidden."""
    bounds = instance.bounds
    stride = max(1, max(bounds.shape) // _DISTANCE_GRID_SIZE)
    mask = instance.cropped_mask[::stride, ::stride]
    visible_mask = mask & (label_map[bounds.slices][::stride, ::stride] == instance.label)
    distances = ndimage.distance_transform_edt(np.pad(visible_mask if visible_mask.any() else mask, 1))[1:-1, 1:-1]
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    return bounds.left + stride * int(column), bounds.top + stride * int(row)


def _reserve_caption_box(canvas: _OverlayCanvas, instance: Instance, size_wh: tuple[float, float]) -> _PointXY | None:
    """Reserves a box inside a large instance or beside a small one, and returns its top-left corner or None."""
    width, height = size_wh
    x, y = np.multiply(_find_innermost_point(instance, canvas.label_map), canvas.scale) - np.divide(size_wh, 2)
    inner_corners = [(x, y), (x, y + 1.2 * height), (x, y - 1.2 * height)]
    left, top, right, bottom = np.multiply(instance.box, canvas.scale)
    gap = canvas.font.size / 2
    outer_corners = [(left, top - gap - height), (left, bottom + gap), (right + gap, top), (left - gap - width, top)]
    area_ratio = instance.area * canvas.scale**2 / (width * height)

    corner = None
    if area_ratio > _MIN_INSTANCE_TO_CAPTION_AREA_RATIO:
        corner = canvas.reserve_box(size_wh, inner_corners, may_cover_instances=True)
    if not corner:
        corner = canvas.reserve_box(size_wh, outer_corners)
    if not corner and area_ratio > 1:
        corner = canvas.reserve_box(size_wh, inner_corners, may_cover_instances=True)
    return corner


def _draw_caption(canvas: _OverlayCanvas, instance: Instance, text: str, colour: str) -> None:
    width, height = canvas.font.getlength(text), canvas.line_height
    if corner := _reserve_caption_box(canvas, instance, (width, height)):
        left, top = corner
        canvas.draw.rectangle([left, top, left + width, top + height], outline=colour)
        canvas.draw.text((left, top + height / 2), text, "white", canvas.font, anchor="lm")


def draw_instances(
    pixels: RgbImage, label_map: Mask, instances: Sequence[Instance], colours: Mapping[int, str], is_reviewed: bool
) -> Image.Image:
    """Returns the overlay of one result.

    Args:
        pixels: the upright image, (h, w, 3).
        label_map: its labels, (h, w), including regions that are too small to be instances.
        instances: the instances to outline and caption with their id and score.
        colors: #rrggbb by label, for the classes that do not have their default color.
        is_reviewed: whether a user drew or confirmed the instances. Their captions then have no score.
    """
    canvas = _OverlayCanvas(drawing.draw_overlay(pixels, label_map, colours), label_map)
    for instance in instances:
        _draw_inner_outline(canvas, instance, drawing.get_color(instance.label, colours))
    if instances:
        _draw_legend(canvas, instances, colours)
    for instance in instances[:_MAX_CAPTION_COUNT]:
        text = f" {instance.id} " if is_reviewed else f" {instance.id}: {instance.score:.2f} "
        _draw_caption(canvas, instance, text, drawing.get_color(instance.label, colours))
    return canvas.image
