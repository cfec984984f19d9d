"""`Instance`: the mask, class and score of one object. The dataset readers, the app and the writers all use it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int
from pycocotools import mask as coco_mask

from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap
from pcnet_jax.structures.rle import decode_rle, encode_rle


class InstanceGeometry(NamedTuple):
    """An instance's measurements in pixels. `centre` is the centroid (x, y); the first pixel spans 0 to 1."""

    centre: tuple[float, float]
    length: float
    width: float


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """One object. The instances of an image may overlap; in a list, later ones are in front.

    Attributes:
        bounds: the part of the image that contains the object.
        pixels: the mask within `bounds`, or its COCO run-length string, which keeps a large dataset small in memory.
        image_shape: the height and width of the image.
        label: the class's value in label maps.
        name: the class's name.
        score: the mean probability of its pixels; 1 if a person drew it.
        id: unique within the image and counted from 1, or 0 if none is assigned.
    """

    bounds: Box
    pixels: Bool[np.ndarray, "h w"] | str = dataclasses.field(repr=False)
    image_shape: tuple[int, int] = dataclasses.field(repr=False)
    label: int = 1
    name: str = ""
    score: float = 1.0
    id: int = 0

    @classmethod
    def from_rle(cls, rle: str, image_shape: tuple[int, int], label: int) -> Self:
        """Creates an instance from a compressed COCO `counts` string, without decoding its mask."""
        encoded = {"size": list(image_shape), "counts": rle}
        left, top, width, height = map(int, coco_mask.toBbox(encoded))
        return cls(Box(top, left, height, width), rle, image_shape, label)

    @property
    def cropped_mask(self) -> Bool[np.ndarray, "h w"]:
        """The mask within `bounds`."""
        if isinstance(self.pixels, str):
            return decode_rle(self.pixels, self.bounds, self.image_shape)
        return self.pixels

    @property
    def mask(self) -> Bool[np.ndarray, "_h _w"]:
        """The mask at the image's size. It is allocated on each access, so that many instances use little memory."""
        return self.crop_mask(Box(0, 0, *self.image_shape))

    @property
    def rle(self) -> str:
        """COCO's compressed `counts`."""
        if isinstance(self.pixels, str):
            return self.pixels
        return encode_rle(self.pixels, self.bounds, self.image_shape)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """(x0, y0, x1, y1), where x1 and y1 are exclusive."""
        return self.bounds.xyxy

    @functools.cached_property
    def area(self) -> int:
        """The number of pixels."""
        if isinstance(self.pixels, str):
            return int(coco_mask.area({"size": list(self.image_shape), "counts": self.pixels}))
        return int(np.count_nonzero(self.pixels))

    @functools.cached_property
    def geometry(self) -> InstanceGeometry:
        from pcnet_jax.structures import measurements  # noqa: PLC0415 - slow to import

        mask = self.cropped_mask
        x = float(np.average(np.arange(mask.shape[1]), weights=mask.sum(axis=0))) + 0.5
        y = float(np.average(np.arange(mask.shape[0]), weights=mask.sum(axis=1))) + 0.5
        length, width = measurements.measure_length_and_width(mask)
        return InstanceGeometry((self.bounds.left + x, self.bounds.top + y), length, width)

    @property
    def centre(self) -> tuple[float, float]:
        return self.geometry.centre

    @property
    def length(self) -> float:
        return self.geometry.length

    @property
    def width(self) -> float:
        return self.geometry.width

    @functools.cached_property
    def polygons(self) -> list[Int[np.ndarray, "_n 2"]]:
        """For each connected component, three or more (x, y) vertices that rasterize to exactly its pixels."""
        from pcnet_jax.structures import polygons  # noqa: PLC0415 - slow to import

        return [vertices + self.bounds.origin_xy for vertices in polygons.trace_polygons(self.cropped_mask)]

    def crop_mask(self, box: Box) -> Bool[np.ndarray, "_h _w"]:
        """Returns the mask within `box`, which may be any box of the image."""
        mask = np.zeros((box.height, box.width), bool)
        if overlap := box.intersect(self.bounds):
            mask[overlap.relative_to(box).slices] = self.cropped_mask[overlap.relative_to(self.bounds).slices]
        return mask

    def replace_mask(self, cropped_mask: Bool[np.ndarray, "_h _w"], bounds: Box | None = None) -> Self | None:
        """Returns this object with another mask, in tight bounds, or None if that mask is empty.

        Args:
            cropped_mask: the mask within `bounds`.
            bounds: by default, those of this instance.
        """
        if not cropped_mask.any():
            return None
        tight_bounds = Box.from_mask(cropped_mask)
        pixels = cropped_mask[tight_bounds.slices]
        return dataclasses.replace(self, bounds=tight_bounds.offset_by(bounds or self.bounds), pixels=pixels)

    def subtract(self, other: "Instance") -> Self | None:
        """Returns this object without the pixels of `other`, or None if none remain."""
        return self.replace_mask(self.cropped_mask & ~other.crop_mask(self.bounds))

    def count_shared_pixels(self, other: "Instance") -> int:
        """Returns the area of the intersection of both masks."""
        overlap = self.bounds.intersect(other.bounds)
        return int(np.count_nonzero(self.crop_mask(overlap) & other.crop_mask(overlap))) if overlap else 0

    def compute_iou(self, other: "Instance") -> float:
        """Returns the intersection over union of both masks, from 0 to 1."""
        intersection_area = self.count_shared_pixels(other)
        return intersection_area / (self.area + other.area - intersection_area)


def merge_instances(instances: Sequence[Instance]) -> Instance:
    """Returns the first instance with the union of all their masks."""
    first = instances[0]
    if len(instances) == 1:
        return first
    bounds = Box.from_points(np.array([instance.box for instance in instances]), first.image_shape)
    union = np.zeros((bounds.height, bounds.width), bool)
    for instance in instances:
        union[instance.bounds.relative_to(bounds).slices] |= instance.cropped_mask
    return dataclasses.replace(first, bounds=bounds, pixels=union)


def apply_erasers(instances: Sequence[Instance]) -> list[Instance]:
    """Subtracts each instance with label 0 from all those before it, and drops it."""
    if all(instance.label for instance in instances):
        return list(instances)
    erased, remaining = np.zeros(instances[0].image_shape, bool), []
    for instance in reversed(instances):
        if instance.label == 0:
            erased[instance.bounds.slices] |= instance.cropped_mask
        elif remainder := instance.replace_mask(instance.cropped_mask & ~erased[instance.bounds.slices]):
            remaining.append(remainder)
    return remaining[::-1]


def assign_instance_ids(instances: Iterable[Instance]) -> list[Instance]:
    """Assigns ids from 1, in order."""
    return [dataclasses.replace(instance, id=number) for number, instance in enumerate(instances, start=1)]


def to_label_map(instances: Iterable[Instance], image_shape: tuple[int, int]) -> LabelMap:
    """Returns each pixel's front-most label. This loses overlaps, so it is never read back as instances."""
    labels = np.zeros(image_shape, np.uint16)
    for instance in instances:
        np.copyto(labels[instance.bounds.slices], instance.label, where=instance.cropped_mask, casting="unsafe")
    return labels
