"""Validates the points, labels and boxes of `PromptSegmenter.segment`."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.prompts.outline import MAX_POINTS
from pcnet_jax.models.sam.prompt_encoder import PointType


class PromptPoints(NamedTuple):
    """A validated prompt, in which a box is represented by two corner points.

    Attributes:
        xy: coordinates in image pixels. A clicked point is at the center of its pixel.
        types: the `PointType` value of each point.
    """

    xy: Float[np.ndarray, "n 2"]
    types: Float[np.ndarray, " n"]

    @property
    def foreground_xy(self) -> Float[np.ndarray, "_n 2"]:
        return self.xy[self.types == PointType.FOREGROUND]


def parse_prompt(points: Any, labels: Any, box: Any, image_shape: tuple[int, int]) -> PromptPoints:
    """Validates and combines the arguments of `PromptSegmenter.segment`, each of which may be None."""
    count = 0 if points is None else len(points)
    if count > MAX_POINTS:
        raise PcnetError(
            f"points must have at most {MAX_POINTS} items, got {count}; pass `logits` to keep the previous points."
        )
    xy = _parse_array(points, "points", "a list of (x, y)", (count, 2)) if count else np.zeros((0, 2))
    types = np.ones(count) if labels is None else _parse_array(labels, "labels", "a 1 or 0 for each point", (count,))
    if not np.isin(types, (0, 1)).all():
        raise PcnetError(f"labels must be 1 for foreground or 0 for background, got {_format_numbers(types)}.")
    height, width = image_shape
    for point in xy:
        if not ((point >= 0) & (point < (width, height))).all():
            raise PcnetError(f"The point {_format_numbers(point)} is outside the image, which is {width} × {height}.")
    pixel_centers = np.floor(xy) + 0.5
    if box is None:
        return PromptPoints(pixel_centers, types)
    return PromptPoints(
        np.vstack([pixel_centers, parse_box(box, "box", image_shape)]),
        np.append(types, (PointType.TOP_LEFT, PointType.BOTTOM_RIGHT)),
    )


def parse_box(box: Any, argument_name: str, image_shape: tuple[int, int]) -> Float[np.ndarray, "2 2"]:
    """Returns the top-left and bottom-right (x, y) of an (x0, y0, x1, y1) argument, clipped to the image."""
    corners = _parse_array(box, argument_name, "(x0, y0, x1, y1)", (4,)).reshape(2, 2)
    description = f"{argument_name}={_format_numbers(corners)}"
    if (corners[1] <= corners[0]).any():
        raise PcnetError(f"{description} is empty; pass (x0, y0, x1, y1), with x0 < x1 and y0 < y1.")
    height, width = image_shape
    clipped = corners.clip(0, (width, height))
    if (clipped[1] <= clipped[0]).any():
        raise PcnetError(f"{description} is outside the image, which is {width} × {height}.")
    return clipped


def _parse_array(value: Any, argument_name: str, expected_form: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `value` as a finite float64 array of `shape`, or raises `PcnetError`."""
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        array = None
    if array is None or array.shape != shape or not np.isfinite(array).all():
        raise PcnetError(f"{argument_name} must be {expected_form}, got {value!r:.60}.")
    return array


def _format_numbers(numbers: np.ndarray) -> str:
    return f"({', '.join(f'{number:g}' for number in numbers.flat)})"
