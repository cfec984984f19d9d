"""Postprocessing: converts each class's logits to a `Result` at the image's size."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt
from scipy import special

from pcnet_jax.inference.thresholding import Logits, assign_labels, resize_logits
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, assign_instance_ids


class ClassPrediction(NamedTuple):
    """The model's output for one class, on a grid that spans the image.

    Attributes:
        logits: the logits that are thresholded, which the model's presence logit caps.
        uncapped_logits: the logits before that cap, which locate the class on the assumption that it is present.
        read_deep_map: copies the model's "deep" feature map from the device; None for merged tiles.
    """

    logits: Logits
    uncapped_logits: Logits
    read_deep_map: Callable[[], Float[np.ndarray, "_h _w _c"]] | None


Predictions = Mapping[int, ClassPrediction]  # By label.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """The segmentation of one image.

    Attributes:
        mask: the label map at the image's size; 0 is background.
        classes: class names by label, in the order of the first axis of `probability`.
    """

    mask: UInt[np.ndarray, "h w"]
    classes: Mapping[int, str]
    _logits_by_label: Mapping[int, Logits] = dataclasses.field(repr=False)
    _min_object_areas: Mapping[int, float] = dataclasses.field(repr=False)

    @functools.cached_property
    def objects(self) -> list[Instance]:
        """The connected components of `mask` except tiny ones, by descending mean probability.

        Objects of one class that touch are one component.
        """

        def score_instance(instance: Instance) -> Instance:
            cropped_logits = resize_logits(self._logits_by_label[instance.label], self.mask.shape, instance.bounds)
            score = float(special.expit(cropped_logits[instance.cropped_mask]).mean())
            return dataclasses.replace(instance, score=score)

        instances = map(score_instance, components.find_instances(self.mask, self.classes, self._min_object_areas))
        return assign_instance_ids(sorted(instances, key=lambda instance: -instance.score))

    @functools.cached_property
    def probability(self) -> Float[np.ndarray, "classes h w"]:
        """Each class's one-versus-rest probability at the image's size. The classes need not sum to 1."""
        probability = np.empty((len(self.classes), *self.mask.shape), np.float32)
        for class_probability, logits in zip(probability, self._logits_by_label.values(), strict=True):
            special.expit(resize_logits(logits, self.mask.shape), out=class_probability)
        return probability

    @property
    def peak_probability(self) -> dict[int, float]:
        """The maximum probability on the model's output grid, by label."""
        return {label: float(special.expit(logits.max())) for label, logits in self._logits_by_label.items()}


def postprocess(
    predictions: Predictions,
    classes: Mapping[int, str],
    shape: tuple[int, ...],
    threshold: float,
    min_area: int,
    min_object_areas: Mapping[int, float],
) -> Result:
    """Resizes and thresholds the logits of `classes`.

    Args:
        predictions: the model's output by label.
        classes: class names by label.
        shape: the image's (height, width).
        threshold: the probability above which a pixel is foreground.
        min_area: connected components with fewer pixels are removed from the mask.
        min_object_areas: by label; smaller components stay in the mask, but are not listed in `Result.objects`.
    """
    logits_by_label = {label: predictions[label].logits for label in classes}
    return Result(
        mask=build_label_map(list(logits_by_label.values()), list(classes), shape, threshold, min_area),
        classes=dict(classes),
        _logits_by_label=logits_by_label,
        _min_object_areas=min_object_areas,
    )


def get_mask_dtype(labels: Iterable[int]) -> np.dtype:
    """Returns uint8 if all labels are below 255, the ignore index of 8-bit masks, and otherwise uint16."""
    return np.dtype(np.uint8 if max(labels) < 255 else np.uint16)


def build_label_map(
    logits: Sequence[Logits], labels: Sequence[int], shape: tuple[int, ...], threshold: float, min_area: int
) -> UInt[np.ndarray, "h w"]:
    """Returns a label map of `shape` in which each pixel has the most probable label above `threshold`, or 0.

    Connected components with fewer than `min_area` pixels are then removed.
    """
    label_map = np.zeros(shape, get_mask_dtype(labels))
    cropped = assign_labels(logits, np.array(labels, label_map.dtype), shape, np.float32(special.logit(threshold)))
    if cropped is None:
        return label_map
    if min_area > 1:
        for label in labels:
            _remove_small_components(cropped.label_map, label, min_area)
    label_map[cropped.box.slices] = cropped.label_map
    return label_map


def _remove_small_components(label_map: UInt[np.ndarray, "h w"], label: int, min_area: int) -> None:
    """Sets the components of `label` with fewer than `min_area` pixels to 0, modifying `label_map`."""
    mask = label_map == label
    if mask.any():
        region = Box.from_mask(mask).slices
        component_ids, _ = components.label_components(mask[region])
        is_small = np.bincount(component_ids.ravel()) < min_area
        label_map[region][(component_ids > 0) & is_small[component_ids]] = 0
