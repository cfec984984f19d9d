"""Parses the `<annotation>` element of PASCAL VOC's XML format, which LabelImg and Roboflow also write."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from pcnet_jax.data import class_names
from pcnet_jax.data.formats import class_labels
from pcnet_jax.data.formats.shapes import Shape


def _parse_class_name(element: Element) -> str:
    return class_names.parse_name(element.findtext("name"))


def _parse_object(element: Element, label: int) -> Shape:
    """Returns the object's polygon, if it has one with three or more vertices, or else its box."""
    coordinate_elements = element.findall("polygon/*")
    if len(coordinate_elements) >= 6:
        coordinates = [float(coordinate.text or "") for coordinate in coordinate_elements]
        return Shape(label, "polygon", np.reshape(coordinates, (-1, 2)))
    xyxy = [float(element.findtext(f"bndbox/{name}") or "") for name in ("xmin", "ymin", "xmax", "ymax")]
    return Shape(label, "rectangle", np.reshape(xyxy, (2, 2)) - 1)  # VOC's box coordinates count from 1.


def parse_class_names(annotation: Element) -> list[str]:
    """Returns the class name of each object."""
    return [_parse_class_name(element) for element in annotation.findall("object")]


def parse_shapes(annotation: Element, label_by_name: Mapping[str, int]) -> list[Shape]:
    """Returns the shapes in back-to-front order. The format has no z-order, so smaller boxes are in front."""
    shapes = [
        _parse_object(element, class_labels.get_label(_parse_class_name(element), label_by_name))
        for element in annotation.findall("object")
    ]
    return sorted(shapes, key=lambda shape: -np.ptp(shape.points, axis=0).prod())
