"""Axis-aligned boxes on an image's pixel grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

_ROUNDING_TOLERANCE = 1e-3  # in pixels, so that a floating-point error adds no row or column


class Box(NamedTuple):
    """A rectangle of whole pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices, such that `image[box.slices]` is the crop."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width)."""
        return self.height, self.width

    @property
    def size_wh(self) -> tuple[int, int]:
        """(width, height)."""
        return self.width, self.height

    @property
    def origin_xy(self) -> tuple[int, int]:
        """The top-left corner, (x, y)."""
        return self.left, self.top

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """(x0, y0, x1, y1), where x1 and y1 are exclusive, as in the public API."""
        return self.left, self.top, self.left + self.width, self.top + self.height

    @classmethod
    def from_points(cls, points: Sequence[float] | np.ndarray, image_shape: tuple[int, ...]) -> "Box":
        """Returns the bounding box of `points`, clipped to the image and at least one pixel in size.

        Args:
            points: (x, y) pairs in pixels, in any shape that flattens to x0, y0, x1, y1, ...
            image_shape: starts with the height and width.
        """
        points_yx, image_size_yx = np.reshape(points, (-1, 2))[:, ::-1], np.array(image_shape[:2])
        start = np.clip(np.floor(points_yx.min(axis=0) + _ROUNDING_TOLERANCE), 0, image_size_yx - 1)
        end = np.clip(np.ceil(points_yx.max(axis=0) - _ROUNDING_TOLERANCE), start + 1, image_size_yx)
        return cls(*map(int, start), *map(int, end - start))

    @classmethod
    def from_mask(cls, mask: Bool[np.ndarray, "h w"], margin: int = 0) -> "Box":
        """Returns the bounding box of a non-empty mask, widened by `margin` pixels within the mask's shape."""
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        height, width = mask.shape
        top, bottom = max(0, int(rows[0]) - margin), min(height, int(rows[-1]) + 1 + margin)
        left, right = max(0, int(columns[0]) - margin), min(width, int(columns[-1]) + 1 + margin)
        return cls(top, left, bottom - top, right - left)

    def intersect(self, other: "Box") -> "Box | None":
        """Returns the intersection, or None if it is empty."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        height = min(self.top + self.height, other.top + other.height) - top
        width = min(self.left + self.width, other.left + other.width) - left
        return Box(top, left, height, width) if height > 0 and width > 0 else None

    def contains(self, point_xy: Sequence[float]) -> bool:
        """Returns whether the point is inside. The right and bottom edges are exclusive."""
        return 0 <= point_xy[0] - self.left < self.width and 0 <= point_xy[1] - self.top < self.height

    def relative_to(self, outer: "Box") -> "Box":
        """Converts from image coordinates to coordinates whose origin is `outer`'s top-left corner."""
        return self._replace(top=self.top - outer.top, left=self.left - outer.left)

    def offset_by(self, outer: "Box") -> "Box":
        """Converts from coordinates relative to `outer` to image coordinates; the inverse of `relative_to`."""
        return self._replace(top=self.top + outer.top, left=self.left + outer.left)
