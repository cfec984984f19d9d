"""Parses an `<image>` element of CVAT's XML format, "CVAT for images"."""

import functools
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from jaxtyping import Bool, Float

from pcnet_jax.data import class_names
from pcnet_jax.data.formats import class_labels, shapes
from pcnet_jax.data.formats.shapes import ImageShape, Shape
from pcnet_jax.errors import PcnetError


def _list_objects(image: Element) -> list[Element]:
    """Returns the children with a geometry, which are all except image-level tags."""
    return [element for element in image if element.tag != "tag"]


def _parse_class_name(element: Element) -> str:
    return class_names.parse_name(element.get("label"))


def _parse_attributes(element: Element, *names: str) -> Float[np.ndarray, "n"]:
    return np.array([shapes.parse_coordinates(element.attrib[name], name) for name in names])


def _decode_bitmap(element: Element, image_shape: ImageShape) -> Bool[np.ndarray, "h w"]:
    """Decodes a mask's RLE, which runs along the rows of its box and starts with background."""
    run_lengths = np.array(element.attrib["rle"].split(","), int)
    box_shape = _parse_attributes(element, "height", "width").astype(int)
    if run_lengths.min() < 0 or run_lengths.sum() != box_shape.prod() or (box_shape > np.add(image_shape, 1)).any():
        height, width = box_shape
        raise ValueError(f"a mask's `rle` must exactly fill its {width} × {height} box, which must fit the image")
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(box_shape)


def _parse_object(element: Element, label: int, image_shape: ImageShape) -> list[Shape]:
    """Returns an object's shape, or one for each of its points."""
    kind = element.tag
    degrees = float(element.get("rotation", 0))
    build_shape = functools.partial(Shape, label, group=element.get("group_id"))
    if kind == "box":
        corners = _parse_attributes(element, "xtl", "ytl", "xbr", "ybr").reshape(2, 2)
        return [build_shape("rotation", shapes.rotate_box(corners, degrees))]
    if kind == "ellipse":
        semi_axes = np.diag(_parse_attributes(element, "rx", "ry")) @ shapes.build_rotation_matrix(degrees)
        return [build_shape("polygon", shapes.build_ellipse(_parse_attributes(element, "cx", "cy"), semi_axes))]
    if kind == "mask":
        bitmap = _decode_bitmap(element, image_shape)
        return [build_shape("mask", _parse_attributes(element, "left", "top")[None], bitmap)]
    if kind not in ("polygon", "polyline", "points"):
        raise PcnetError(
            f"the shape type {kind!r} is not supported; export only boxes, ellipses, polygons, lines, points and masks."
        )
    points = np.array([pair.split(",") for pair in element.attrib["points"].split(";")], float).reshape(-1, 2)
    if kind == "points":
        return [build_shape("point", point[None]) for point in points]
    return [build_shape("linestrip" if kind == "polyline" else kind, points)]


def _compute_box_area(object_shapes: Sequence[Shape]) -> float:
    """Returns the area of the bounding box of one object's shapes."""
    if object_shapes[0].bitmap is not None:
        return object_shapes[0].bitmap.size
    return float(np.ptp(np.concatenate([shape.points for shape in object_shapes]), axis=0).prod())


def parse_class_names(image: Element) -> list[str]:
    """Returns the class name of each object."""
    return [_parse_class_name(element) for element in _list_objects(image)]


def parse_shapes(image: Element, image_shape: ImageShape, label_by_name: Mapping[str, int]) -> list[Shape]:
    """Returns the shapes in back-to-front order. At equal `z_order`, the object with the smaller box is in front."""
    keyed_objects = []
    for element in _list_objects(image):
        label = class_labels.get_label(_parse_class_name(element), label_by_name)
        object_shapes = _parse_object(element, label, image_shape)
        sort_key = int(element.get("z_order", 0)), -_compute_box_area(object_shapes)
        keyed_objects.append((sort_key, object_shapes))
    keyed_objects.sort(key=lambda keyed_object: keyed_object[0])
    return [shape for _, object_shapes in keyed_objects for shape in object_shapes]
