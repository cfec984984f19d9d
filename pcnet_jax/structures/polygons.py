"""Traces each connected component as one polygon that rasterizes to exactly its pixels, holes and thin parts included.

The vertices are the component's outermost pixels, as in OpenCV's contours, since LabelMe, OpenCV and Ultralytics fill
a polygon together with its outline. Each hole is joined to the outer contour by a seam of zero width.
"""

import numpy as np
from jaxtyping import Bool, Int
from skimage import measure

from pcnet_jax.structures import components


def trace_polygons(mask: Bool[np.ndarray, "h w"]) -> list[Int[np.ndarray, "_n 2"]]:
    """Returns three or more (x, y) vertices for each connected component of `mask`."""
    return [
        _trace_component(component.cropped_mask) + component.bounds.origin_xy
        for component in components.find_components(mask)
    ]


def _trace_component(mask: np.ndarray) -> Int[np.ndarray, "n 2"]:
    padded = np.pad(mask, 1)
    # A contour point lies halfway between a foreground and a background pixel, so its double is their sum.
    contours = [(2 * contour[:-1]).round().astype(int) for contour in measure.find_contours(padded, 0.5, "high")]
    contours.sort(key=lambda contour: contour[:, 1].min())
    doubled_points = _join_contours(contours, padded) if len(contours) > 1 else contours[0]
    low, high = doubled_points // 2, (doubled_points + 1) // 2
    is_low_foreground = padded[tuple(low.T)]
    boundary_xy = np.where(is_low_foreground[:, None], low, high)[:, ::-1] - 1
    vertices = _simplify_boundary(boundary_xy)
    return np.pad(vertices, ((0, max(0, 3 - len(vertices))), (0, 0)), "edge")


def _simplify_boundary(points: Int[np.ndarray, "n 2"]) -> Int[np.ndarray, "_m 2"]:
    """Removes repeated and collinear points from a closed chain of adjacent pixels."""
    differs_from_next = np.append((points[:-1] != points[1:]).any(axis=1), True)
    points = points[differs_from_next]
    if len(points) > 1 and (points[0] == points[-1]).all():
        points = points[:-1]
    if len(points) <= 2:
        return points
    directions = np.sign(np.roll(points, -1, axis=0) - points)
    return points[(directions != np.roll(directions, 1, axis=0)).any(axis=1)]


def _join_contours(contours: list[np.ndarray], padded: np.ndarray) -> np.ndarray:
    """Splices the holes into `contours[0]`, the outer one. A seam runs left from each hole to the next contour."""
    hole_by_seam_end: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for contour in contours[1:]:
        leftmost_index = int(contour[:, 1].argmin())
        row, column = contour[leftmost_index] // 2
        background_column = int(np.flatnonzero(~padded[row, :column])[-1])
        points = [tuple(point) for point in np.roll(contour, -leftmost_index, axis=0).tolist()]
        hole_by_seam_end[2 * int(row), 2 * background_column + 1] = [*points, points[0]]
    path, stack = [], [tuple(point) for point in contours[0].tolist()]
    while stack:
        point = stack.pop()
        path.append(point)
        if point in hole_by_seam_end:
            stack += [point, *hole_by_seam_end.pop(point)]
    return np.array(path)
