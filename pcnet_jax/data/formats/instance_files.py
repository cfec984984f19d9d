"""Stores one result's instances as JSON, from which a rerun writes the tables, the gallery and the COCO file."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, InstanceGeometry

# Increment this when the measurement of lengths or widths changes. Files with another version are measured again.
_MEASUREMENT_VERSION = 2


class ImageInstances(NamedTuple):
    """One image's instances in the order of their ids, its (height, width), and whether a user reviewed them."""

    instances: Sequence[Instance]
    image_shape: tuple[int, int]
    is_reviewed: bool


def to_document(image: ImageInstances) -> dict[str, Any]:
    """Returns the JSON document, with each instance's run-length mask and its measurements in pixels."""
    objects = [
        {
            "label": instance.label,
            "score": round(instance.score, 4),
            "box": instance.box,
            "centre": [round(value, 2) for value in instance.centre],
            "area": instance.area,
            "length": round(instance.length, 2),
            "width": round(instance.width, 2),
            "runs": instance.rle,
        }
        for instance in image.instances
    ]
    return {
        "shape": image.image_shape,
        "reviewed": image.is_reviewed,
        "measurement_version": _MEASUREMENT_VERSION,
        "objects": objects,
    }


def has_current_measurements(document: Mapping[str, Any]) -> bool:
    return document.get("measurement_version") == _MEASUREMENT_VERSION


def from_document(document: Mapping[str, Any], classes: Mapping[int, str]) -> ImageInstances:
    """Returns the stored instances, named after `classes`. Their masks are decoded on first use."""
    image_shape, instances = tuple(document["shape"]), []
    for instance_id, entry in enumerate(document["objects"], start=1):
        (x0, y0, x1, y1), label = entry["box"], entry["label"]
        bounds = Box(y0, x0, y1 - y0, x1 - x0)
        instance = Instance(bounds, entry["runs"], image_shape, label, classes[label], entry["score"], instance_id)
        if has_current_measurements(document):  # presets the cached properties, to avoid decoding the mask
            geometry = InstanceGeometry(tuple(entry["centre"]), entry["length"], entry["width"])
            vars(instance).update(area=entry["area"], geometry=geometry)
        instances.append(instance)
    return ImageInstances(instances, image_shape, document["reviewed"])
