"""The connected components of a mask, with 8-connectivity."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Bool, Int, UInt
from scipy import ndimage

from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance


def label_components(mask: Bool[np.ndarray, "h w"]) -> tuple[Int[np.ndarray, "h w"], int]:
    """Returns each pixel's component number, from 1, with 0 for the background; and the component count."""
    return ndimage.label(mask, np.ones((3, 3)))


def _extract_component(
    numbers: Int[np.ndarray, "h w"], number: int, slices: tuple[slice, slice], origin: Box, image_shape: tuple[int, ...]
) -> Instance:
    """Returns component `number` as an instance. `numbers` covers the box `origin` of the image."""
    mask = numbers[slices] == number
    bounds = Box(slices[0].start, slices[1].start, *mask.shape).offset_by(origin)
    return Instance(bounds, mask, (image_shape[0], image_shape[1]))


def find_components(mask: Bool[np.ndarray, "h w"]) -> Iterator[Instance]:
    """Yields each connected component of `mask`, in the raster order of their first pixels."""
    if mask.any():
        origin = Box.from_mask(mask)
        numbers, _ = label_components(mask[origin.slices])
        for number, slices in enumerate(ndimage.find_objects(numbers), start=1):
            yield _extract_component(numbers, number, slices, origin, mask.shape)


def find_largest_component(mask: Bool[np.ndarray, "h w"]) -> Instance:
    """Returns the connected component with the largest area. `mask` must not be empty."""
    origin = Box.from_mask(mask)
    numbers, _ = label_components(mask[origin.slices])
    number = int(np.bincount(numbers[numbers > 0]).argmax())
    return _extract_component(numbers, number, ndimage.find_objects(numbers, number)[-1], origin, mask.shape)


def find_instances(
    label_map: UInt[np.ndarray, "h w"], classes: Mapping[int, str], min_areas: Mapping[int, float] | None = None
) -> list[Instance]:
    """Returns each class's connected components, for predictions and mask files, which have no instances.

    Args:
        label_map: each pixel's label.
        classes: the name of each label to look for.
        min_areas: by label, the area in pixels below which a component is dropped.
    """
    min_areas = min_areas or {}
    return [
        dataclasses.replace(component, label=label, name=name)
        for label, name in classes.items()
        for component in find_components(label_map == label)
        if component.area >= min_areas.get(label, 0)
    ]
