"""Measures an instance's length and width.

A compact shape is measured by its narrowest enclosing rectangle, and a thin, curved one along its skeleton.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage, sparse, spatial
from skimage import measure, morphology

from pcnet_jax.structures import components

_Mask = Bool[np.ndarray, "h w"]

_TARGET_THICKNESS = 32  # in pixels; a thicker shape is downsampled towards it
_MIN_SMOOTHED_THICKNESS = 3.5  # in pixels; smoothing would erase a thinner shape
_MIN_COMPACT_FILL, _MIN_RECTANGULAR_FILL = 0.7, 0.93  # fractions of the enclosing rectangle
_MIN_THIN_ASPECT_RATIO = 4  # length over width
_CHORD_LENGTH = 5  # in pixels; chords of this length smooth out the staircase of the pixel grid
_MIN_PATH_FRACTION = 0.7  # of the skeleton, above which a shape counts as unbranched
_MAX_WIDTH_RATIO = 1.7  # of the greatest to the mean width, up to which a shape counts as a band
_MAX_LINE_FILL, _MAX_NETWORK_FILL = 0.3, 0.15  # of the convex hull, for an unbranched and a branched line of any width
_MAX_COMPONENT_COUNT = 64  # that are measured along their skeletons


class _Dimensions(NamedTuple):
    """Sizes in pixels. If `is_thin`, `width` is the mean width of a line, and not a rectangle's side."""

    length: float
    width: float
    is_thin: bool


def measure_length_and_width(mask: _Mask) -> tuple[float, float]:
    """Returns the length and the width of a non-empty mask, in pixels.

    A mask with several components has their total length and mean width if lines make up most of it, as in a broken
    crack, and otherwise the sides of the narrowest rectangle around all components.
    """
    _, component_count = components.label_components(mask)
    if component_count == 1:
        size = _measure_component(mask)
        return size.length, size.width
    parts = sorted(components.find_components(mask), key=lambda part: -part.area)[:_MAX_COMPONENT_COUNT]
    sizes = [_measure_component(part.cropped_mask) for part in parts]
    thin_area = sum(part.area for part, size in zip(parts, sizes, strict=True) if size.is_thin)
    if 2 * thin_area > np.count_nonzero(mask):
        widths, lengths = [size.width for size in sizes], [size.length for size in sizes]
        return sum(lengths), float(np.average(widths, weights=lengths))
    length, width = _measure_narrowest_rectangle(np.pad(mask, 1).astype(np.float32))
    return float(length), float(width)


def _measure_component(mask: _Mask) -> _Dimensions:
    area = int(np.count_nonzero(mask))
    padded = np.pad(mask, 1)
    perimeter = np.count_nonzero(np.diff(padded, axis=0)) + np.count_nonzero(np.diff(padded, axis=1))
    thickness = 2 * area / perimeter
    factor = max(1, int(thickness // _TARGET_THICKNESS))
    coverage = np.pad(measure.block_reduce(mask, factor, np.mean) if factor > 1 else mask, 3).astype(np.float32)
    smoothed = ndimage.gaussian_filter(coverage, 0.8) if thickness > _MIN_SMOOTHED_THICKNESS else coverage
    length, width = (factor * _measure_narrowest_rectangle(smoothed)).tolist()
    rectangle = _Dimensions(length, width, is_thin=False)
    if length < _MIN_THIN_ASPECT_RATIO * area / length and area > 0.3 * length * width:
        return rectangle
    if area >= _MIN_COMPACT_FILL * length * width:
        is_bar = thickness < 2 * _MIN_SMOOTHED_THICKNESS or area > _MIN_RECTANGULAR_FILL * length * width
        mean_width = area / length if is_bar else width
        return _Dimensions(length, mean_width, is_thin=length >= _MIN_THIN_ASPECT_RATIO * mean_width)

    downsampled = coverage > 0.5
    path_length, skeleton_length = (factor * _measure_skeleton(downsampled)).tolist()
    mean_width = area / max(skeleton_length, length)
    if path_length < _MIN_THIN_ASPECT_RATIO * mean_width:
        return rectangle
    is_elongated = length >= _MIN_THIN_ASPECT_RATIO * width
    if not is_elongated and not _is_line(downsampled, path_length / skeleton_length, mean_width / factor):
        return rectangle
    return _Dimensions(max(path_length, length), mean_width, is_thin=True)


def _is_line(mask: _Mask, path_fraction: float, mean_width: float) -> bool:
    """Returns False for a ragged blob, whose skeleton is long too, but branches or varies in width."""
    hull_fill = int(np.count_nonzero(mask)) / _compute_hull_area(mask)
    if path_fraction < _MIN_PATH_FRACTION:
        return hull_fill < _MAX_NETWORK_FILL
    if hull_fill < _MAX_LINE_FILL:
        return True
    max_width = 2 * ndimage.distance_transform_edt(mask).max() - 1
    return max_width <= _MAX_WIDTH_RATIO * mean_width


def _compute_hull_area(mask: _Mask) -> float:
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))  # the ends of each row's runs
    corners = np.column_stack([np.concatenate([rows, rows + 1]), np.tile(columns, 2)])
    return float(spatial.ConvexHull(corners).volume)


def _measure_narrowest_rectangle(coverage: Float[np.ndarray, "h w"]) -> Float[np.ndarray, " 2"]:
    """Returns the sides, longer first, of the narrowest rotated rectangle around `coverage > 0.5`."""
    points = np.concatenate(measure.find_contours(coverage, 0.5))
    hull = points[spatial.ConvexHull(points).vertices]
    directions = np.roll(hull, 1, axis=0) - hull
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    normals = directions[:, ::-1] * (1, -1)
    widths, lengths = np.ptp(hull @ normals.T, axis=0), np.ptp(hull @ directions.T, axis=0)
    # The contour cuts a small square's corners, which makes it narrowest diagonally, so area breaks near-ties.
    best = np.argmin(np.where(widths <= widths.min() + 1, widths * lengths, np.inf))
    return np.sort([widths[best], lengths[best]])[::-1]


def _find_longest_path(points: np.ndarray) -> list[int]:
    """Returns the indices of the (N, 2) skeleton `points` along the longest path in their largest component."""
    tree = spatial.KDTree(points)
    graph = sparse.csgraph.minimum_spanning_tree(tree.sparse_distance_matrix(tree, 1.5))  # this cuts a ring open
    _, component_ids = sparse.csgraph.connected_components(graph, directed=False)
    end = int(np.argmax(component_ids == np.bincount(component_ids).argmax()))
    for _ in range(2):  # in a tree, the farthest node from any node is an end of the longest path
        distances, predecessors = sparse.csgraph.dijkstra(graph, directed=False, indices=end, return_predecessors=True)
        end = int(np.argmax(np.where(np.isfinite(distances), distances, -1)))
    indices = [end]
    while predecessors[indices[-1]] >= 0:
        indices.append(predecessors[indices[-1]])
    return indices


def _measure_skeleton(mask: _Mask) -> Float[np.ndarray, " 2"]:
    """Returns the length of the skeleton's longest path, and the total length of all its branches."""
    points = np.argwhere(morphology.skeletonize(mask))
    if len(points) < 2:
        return np.ones(2)
    indices = _find_longest_path(points)
    is_ring = len(indices) > 4 * _CHORD_LENGTH and np.abs(points[indices[0]] - points[indices[-1]]).max() <= 1
    if is_ring:
        indices.append(indices[0])
    # A skeleton stops short of the ends and may bend into their corners, so its ends are trimmed and extrapolated.
    trim_count = 0 if is_ring else min(round(mask.sum() / len(points) / 2), (len(indices) - 2) // 4)
    path = points[indices[trim_count : len(indices) - trim_count]].astype(float)
    vertex_count = max(2, len(path) // _CHORD_LENGTH + 1)
    path = path[np.linspace(0, len(path) - 1, vertex_count).round().astype(int)]
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    if not is_ring:
        length += _measure_end_extension(mask, path) + _measure_end_extension(mask, path[::-1])
    return np.array([length, length * max(1.0, len(points) / len(indices))])


def _measure_end_extension(mask: _Mask, path: Float[np.ndarray, "n 2"]) -> float:
    """Returns the distance from the start of `path`, continuing its direction, to the boundary of `mask`."""
    direction = path[0] - path[min(2, len(path) - 1)]
    distances = np.arange(0, max(mask.shape) + 1, 0.25)
    coordinates = path[0][:, None] + direction[:, None] / max(np.linalg.norm(direction), 1e-9) * distances
    return float(distances[np.argmin(ndimage.map_coordinates(mask, coordinates, order=0))])
