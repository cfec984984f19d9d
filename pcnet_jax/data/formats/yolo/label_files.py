"""Reads and writes YOLO's text files. Each line has a class index, and then a box or a polygon scaled to [0, 1]."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from pcnet_jax.data.formats import coco_geometry, shapes
from pcnet_jax.data.formats.coco_geometry import RasterizedAnnotation
from pcnet_jax.data.formats.shapes import ImageShape, Shape
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance
from pcnet_jax.structures.label_maps import IGNORE_INDEX

# Written polygons pass through an instance's outermost pixels, at this sub-pixel offset. Ultralytics rounds a vertex
# down and supervision rounds it to the nearest integer, so both recover the pixel.
_VERTEX_OFFSET = 0.45
# The offset of the extra vertices that join an instance's components, by which the reader separates them again.
_JOINT_OFFSET = 0.35
_OFFSET_TOLERANCE = 0.01
_MAX_NORMALIZED_COORDINATE = 1.5
_BOX_FIELD_COUNT = 5


def encode_labels(instances: Iterable[Instance], classes: Mapping[int, str]) -> bytes:
    """Returns a label file with one polygon for each instance.

    An instance's connected components are joined through the first vertex of the first component. Its class index is
    the rank of its label in `classes`.
    """
    sorted_labels = sorted(classes)
    lines = []
    for instance in instances:
        first_polygon, *other_polygons = instance.polygons
        parts = [first_polygon + _VERTEX_OFFSET]
        for polygon in other_polygons:
            parts += [first_polygon[:1] + _JOINT_OFFSET, polygon + _VERTEX_OFFSET, polygon[:1] + _JOINT_OFFSET]
        height, width = instance.image_shape
        normalized_points = np.vstack(parts) / (width, height)
        coordinates = " ".join(f"{value:.7f}" for value in normalized_points.flat)
        lines.append(f"{sorted_labels.index(instance.label)} {coordinates}\n")
    return "".join(lines).encode()


def _has_offset(points: Float[np.ndarray, "n 2"], offset: float) -> Bool[np.ndarray, "n"]:
    return np.abs(points % 1 - offset).max(axis=1) < _OFFSET_TOLERANCE


def _parse_polygon(
    label: int, points: Float[np.ndarray, "n 2"], image_shape: ImageShape
) -> RasterizedAnnotation | None:
    """Rasterizes a polygon from `encode_labels` including its boundary pixels, and any other as pycocotools does."""
    is_vertex, is_joint = _has_offset(points, _VERTEX_OFFSET), _has_offset(points, _JOINT_OFFSET)
    if not (is_vertex | is_joint).all():
        return coco_geometry.parse_segmentation(label, [points], image_shape)
    components = []
    for indices in np.split(np.arange(len(points)), np.flatnonzero(is_joint)):
        vertices = points[indices[is_vertex[indices]]]
        if len(vertices):
            components.append(Shape(label, "polygon", np.floor(vertices), group=1))
    instances = shapes.build_instances(components, image_shape)
    if not instances:
        return None
    return RasterizedAnnotation(dataclasses.replace(instances[0], pixels=instances[0].rle))


def _parse_line(fields: Sequence[str], image_shape: ImageShape) -> RasterizedAnnotation | None:
    """Parses the fields of one line. Raises ValueError if they are malformed."""
    class_index, *coordinates = map(float, fields)
    if len(coordinates) % 2:
        coordinates.pop()  # A saved prediction ends with its confidence.
    normalized_points = shapes.parse_coordinates(coordinates, "x y").reshape(-1, 2)
    is_valid_class = class_index.is_integer() and 0 <= class_index < IGNORE_INDEX - 1
    if not is_valid_class or len(normalized_points) < 2 or abs(normalized_points).max() > _MAX_NORMALIZED_COORDINATE:
        raise ValueError("expected a class index, then a box or three or more x y pairs, from 0 to 1")
    label = int(class_index) + 1
    height, width = image_shape
    points = normalized_points * (width, height)
    if len(points) > 2:
        return _parse_polygon(label, points, image_shape)
    centre, size_wh = points
    box = Box.from_points([centre - size_wh / 2, centre + size_wh / 2], image_shape)
    return coco_geometry.parse_prompt(label, box, image_shape)


def read_annotations(file: Path, image_shape: ImageShape, is_pose: bool) -> list[RasterizedAnnotation]:
    """Returns the annotations of a label file that cover a pixel.

    Args:
        file: the text file.
        image_shape: the (height, width) of the upright image.
        is_pose: whether each line has a box and then keypoints, which are ignored.
    """
    annotations = []
    for line_number, line in enumerate(files.read_text(file).splitlines(), start=1):
        fields = line.split()
        if not fields:
            continue
        try:
            annotation = _parse_line(fields[:_BOX_FIELD_COUNT] if is_pose else fields, image_shape)
        except ValueError as error:
            raise PcnetError(
                f"{file}, line {line_number}: {error}; export the dataset as YOLO polygons or boxes."
            ) from error
        if annotation:
            annotations.append(annotation)
    return annotations
