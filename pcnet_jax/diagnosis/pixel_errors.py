"""Classifies wrong pixels as boundary errors or category errors, and accumulates their counts over images."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import ndimage

from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap
from pcnet_jax.visualization.drawing import find_boundaries

BinaryMask = Bool[np.ndarray, "h w"]
ErrorKind = Literal["boundary", "category"]

ERROR_KINDS: tuple[ErrorKind, ...] = ("boundary", "category")
OBJECT_SIZES = ("small", "medium", "large")
# The minimum areas of medium and large objects, as fractions of the image's area.
_MIN_AREA_FRACTIONS = (0.01, 0.1)
# The maximum distance from a boundary error to an edge, and the band width of the boundary IoU, as a fraction of the
# image's diagonal.
_BOUNDARY_WIDTH_FRACTION = 0.02


class ErrorMasks(NamedTuple):
    """The wrong pixels of one image.

    Attributes:
        boundary: wrong pixels that are near both a true and a predicted edge of their class.
        category: all other wrong pixels.
        labels: the class of each wrong pixel: its true label or, on the background, its predicted label.
    """

    boundary: BinaryMask
    category: BinaryMask
    labels: LabelMap

    @property
    def by_kind(self) -> dict[ErrorKind, BinaryMask]:
        return {"boundary": self.boundary, "category": self.category}

    def count_pixels(self) -> dict[ErrorKind, int]:
        return {kind: int(mask.sum()) for kind, mask in self.by_kind.items()}


def _compute_boundary_width(image_shape: tuple[int, ...]) -> float:
    return _BOUNDARY_WIDTH_FRACTION * math.hypot(*image_shape)


def _find_pixels_near_edge(mask: BinaryMask, max_distance: float) -> BinaryMask:
    edges = find_boundaries(mask)
    return ndimage.distance_transform_edt(~edges) <= max_distance if edges.any() else edges


def classify_errors(truth: LabelMap, predicted: LabelMap, evaluated_labels: Sequence[int]) -> ErrorMasks:
    """Splits the wrong pixels of one image into boundary errors and category errors.

    Ground-truth classes outside `evaluated_labels` count as background, and ignored pixels are never wrong.
    """
    max_distance = _compute_boundary_width(truth.shape)
    evaluated_truth = np.where(np.isin(truth, evaluated_labels), truth, 0)
    is_wrong = (truth != IGNORE_INDEX) & (evaluated_truth != predicted)
    error_labels = np.where(evaluated_truth > 0, evaluated_truth, predicted) * is_wrong
    is_boundary_error = np.zeros(truth.shape, bool)
    for label in np.unique(error_labels[is_wrong]):
        crop = Box.from_mask(error_labels == label, math.ceil(max_distance) + 1).slices
        is_near_true_edge = _find_pixels_near_edge(truth[crop] == label, max_distance)
        is_near_predicted_edge = _find_pixels_near_edge(predicted[crop] == label, max_distance)
        is_boundary_error[crop] |= (error_labels[crop] == label) & is_near_true_edge & is_near_predicted_edge
    return ErrorMasks(boundary=is_boundary_error, category=is_wrong & ~is_boundary_error, labels=error_labels)


@dataclasses.dataclass
class ClassErrorCounts:
    """The pixel counts of one class. A pixel that is confused between two classes counts for both.

    Attributes:
        true_positives: pixels of the class that are predicted correctly.
        false_negatives: pixels of the class that are predicted as another label, by kind of error.
        false_positives: pixels of other labels that are predicted as the class, by kind of error.
        missed_as: the false negatives that are category errors, by predicted label.
        marked_on: the false positives that are category errors, by true label.
        band_intersection: the intersection of the true and predicted masks' inner boundary bands.
        band_union: the union of those bands.
    """

    true_positives: int = 0
    false_negatives: Counter[ErrorKind] = dataclasses.field(default_factory=Counter)
    false_positives: Counter[ErrorKind] = dataclasses.field(default_factory=Counter)
    missed_as: Counter[int] = dataclasses.field(default_factory=Counter)
    marked_on: Counter[int] = dataclasses.field(default_factory=Counter)
    band_intersection: int = 0
    band_union: int = 0

    @property
    def union(self) -> int:
        return self.true_positives + self.false_negatives.total() + self.false_positives.total()


@dataclasses.dataclass
class SizeErrorCounts:
    """The counts for the objects of one size.

    An object is a connected component of a class's true or predicted pixels. Its size is determined by its true area,
    or by its predicted area if it has no true pixels.

    Attributes:
        object_count: the objects that have true pixels.
        true_pixels: the true area of those objects.
        error_pixels: the wrong pixels of all objects, by kind of error.
    """

    object_count: int = 0
    true_pixels: int = 0
    error_pixels: Counter[ErrorKind] = dataclasses.field(default_factory=Counter)


def _extract_inner_band(mask: BinaryMask, width: int) -> BinaryMask:
    return mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="constant")


def _add_label_counts(counter: Counter[int], labels: np.ndarray, weight: int) -> None:
    distinct_labels, counts = np.unique(labels, return_counts=True)
    counter.update(dict(zip(distinct_labels.tolist(), (weight * counts).tolist(), strict=True)))


class ErrorAccumulator:
    """Sums pixel counts over images: in total, by class label and by object size."""

    def __init__(self) -> None:
        self.valid_pixels = 0
        self.error_pixels: Counter[ErrorKind] = Counter()
        self.by_label: dict[int, ClassErrorCounts] = defaultdict(ClassErrorCounts)
        self.by_size = {size: SizeErrorCounts() for size in OBJECT_SIZES}

    def add_image(
        self, truth: LabelMap, predicted: LabelMap, evaluated_labels: Sequence[int], errors: ErrorMasks, weight: int
    ) -> None:
        """Adds the counts of one image, multiplied by `weight`. `errors` is the result of `classify_errors`."""
        self.valid_pixels += weight * int(np.sum(truth != IGNORE_INDEX))
        for kind, pixel_count in errors.count_pixels().items():
            self.error_pixels[kind] += weight * pixel_count

        band_width = max(1, round(_compute_boundary_width(truth.shape)))
        present_labels = np.union1d(np.unique(truth), np.unique(predicted))
        for label in np.intersect1d(evaluated_labels, present_labels).tolist():
            crop = Box.from_mask((truth == label) | (predicted == label)).slices
            cropped_errors = ErrorMasks(errors.boundary[crop], errors.category[crop], errors.labels[crop])
            self._add_class_counts(label, truth[crop], predicted[crop], cropped_errors, band_width, weight)
            self._add_size_counts(label, truth[crop], predicted[crop], cropped_errors, truth.size, weight)

    def _add_class_counts(
        self, label: int, truth: LabelMap, predicted: LabelMap, errors: ErrorMasks, band_width: int, weight: int
    ) -> None:
        counts = self.by_label[label]
        is_true, is_predicted = truth == label, predicted == label
        is_false_negative, is_false_positive = is_true & ~is_predicted, is_predicted & ~is_true
        counts.true_positives += weight * int(np.sum(is_true & is_predicted))
        for kind, is_error in errors.by_kind.items():
            counts.false_negatives[kind] += weight * int(np.sum(is_false_negative & is_error))
            counts.false_positives[kind] += weight * int(np.sum(is_false_positive & is_error))
        _add_label_counts(counts.missed_as, predicted[is_false_negative & errors.category], weight)
        _add_label_counts(counts.marked_on, truth[is_false_positive & errors.category], weight)

        true_band = _extract_inner_band(is_true, band_width)
        predicted_band = _extract_inner_band(is_predicted, band_width) & (truth != IGNORE_INDEX)
        counts.band_intersection += weight * int(np.sum(true_band & predicted_band))
        counts.band_union += weight * int(np.sum(true_band | predicted_band))

    def _add_size_counts(
        self, label: int, truth: LabelMap, predicted: LabelMap, errors: ErrorMasks, image_area: int, weight: int
    ) -> None:
        is_true = truth == label
        is_predicted = (predicted == label) & (truth != IGNORE_INDEX)
        object_ids, object_count = components.label_components(is_true | is_predicted)
        true_areas = np.bincount(object_ids[is_true], minlength=object_count + 1)
        areas = np.where(true_areas > 0, true_areas, np.bincount(object_ids.ravel()))
        size_indices = np.digitize(areas / image_area, _MIN_AREA_FRACTIONS)
        for size_index, counts in enumerate(self.by_size.values()):
            has_size = size_indices == size_index
            counts.object_count += weight * int(np.sum(has_size & (true_areas > 0)))
            counts.true_pixels += weight * int(true_areas[has_size].sum())
            for kind, is_error in errors.by_kind.items():
                error_object_ids = object_ids[is_error & (errors.labels == label)]
                counts.error_pixels[kind] += weight * int(np.sum(has_size[error_object_ids]))
