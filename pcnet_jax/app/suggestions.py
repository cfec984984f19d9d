"""One image's predicted logits, compressed so that 10,000 fit in memory and a new threshold needs no inference."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.inference import result
from pcnet_jax.inference.result import ClassPrediction, Result
from pcnet_jax.inference.thresholding import resize_logits
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box

THRESHOLD_PERCENTS = tuple(range(5, 100, 5))
DEFAULT_THRESHOLD_PERCENT = 50
_QUANTIZATION_SCALE = 20  # int8 steps per unit of logit
_CONFIDENCE_MARGIN = 1.5  # a logit between -1.5 and 1.5 is uncertain


class CompressedLogits(NamedTuple):
    """A logit map, quantized to int8 and compressed with zlib."""

    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def from_logits(cls, logits: Float[np.ndarray, "h w"]) -> "CompressedLogits":
        quantized = (logits * _QUANTIZATION_SCALE).round().clip(-127, 127).astype(np.int8)
        return cls(quantized.shape, zlib.compress(quantized.tobytes(), level=1))

    def decompress(self) -> Float[np.ndarray, "h w"]:
        quantized = np.frombuffer(zlib.decompress(self.data), np.int8).reshape(self.shape)
        return quantized / np.float32(_QUANTIZATION_SCALE)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Suggestion:
    """The model's prediction for one image, before thresholding.

    Attributes:
        generation: the scheduler's generation of the support set that was used.
        file_version: `ModelService.get_file_version` of the image at that time.
        classes: the class names by label.
        min_areas: by label, the area in pixels below which a component is not an instance.
        logits: by label.
        counts: for each of `THRESHOLD_PERCENTS`, the instance count by class name.
        uncertainty: see `estimate_uncertainty`.
    """

    generation: int
    file_version: str
    image_shape: tuple[int, int]
    classes: Mapping[int, str]
    min_areas: Mapping[int, float]
    logits: Mapping[int, CompressedLogits]
    counts: Mapping[int, Mapping[str, int]]
    uncertainty: float

    def to_result(self, threshold_percent: int, shape: tuple[int, ...] | None = None) -> Result:
        """Thresholds the logits at the resolution `shape`, which defaults to the image's."""
        predictions = {}
        for label, compressed in self.logits.items():
            logits = compressed.decompress()
            predictions[label] = ClassPrediction(logits, logits, None)
        threshold = threshold_percent / 100
        return result.postprocess(predictions, self.classes, shape or self.image_shape, threshold, 0, self.min_areas)

    def to_annotations(self, threshold_percent: int) -> ImageAnnotations:
        """Returns the suggested instances, with the largest at the back."""
        instances = sorted(self.to_result(threshold_percent).objects, key=lambda instance: -instance.area)
        suggested_ids = frozenset(instance.id for instance in instances)
        return ImageAnnotations(self.image_shape, "suggested", instances, suggested_ids)


def estimate_uncertainty(logits: Float[np.ndarray, "h w"], has_instances: bool) -> float:
    """Returns a number from 0 to 1 by which suggestions are ordered for review.

    With instances, it is the fraction of the possible foreground pixels that are not confidently foreground. That is
    always 1 for an empty suggestion, which gets the highest probability of any pixel instead, at most 0.5.
    """
    if not has_instances:
        return min(0.5, float(special.expit(logits.max())))
    return 1 - np.count_nonzero(logits > _CONFIDENCE_MARGIN) / np.count_nonzero(logits > -_CONFIDENCE_MARGIN)


def _count_instances(mask: Bool[np.ndarray, "h w"], image_shape: tuple[int, int], min_area: float) -> int:
    """Counts the components of a low-resolution mask that cover at least `min_area` pixels of the image."""
    if not mask.any():
        return 0
    component_map, _ = components.label_components(mask[Box.from_mask(mask).slices])
    areas = np.bincount(component_map.ravel())[1:] * np.prod(image_shape) / mask.size
    return int(np.sum(areas >= min_area))


def build_suggestion(
    logits: Mapping[int, np.ndarray],
    classes: Mapping[int, str],
    image_shape: tuple[int, int],
    min_areas: Mapping[int, float],
    generation: int,
    file_version: str,
) -> Suggestion:
    """Compresses each label's (h, w) logits, and counts the instances at every threshold. See `Suggestion`."""
    largest_shape = max((class_logits.shape for class_logits in logits.values()), key=np.prod)
    stacked_logits = np.stack([resize_logits(class_logits, largest_shape) for class_logits in logits.values()])
    max_logits, class_indices = stacked_logits.max(axis=0), stacked_logits.argmax(axis=0)
    counts: dict[int, dict[str, int]] = {percent: {} for percent in THRESHOLD_PERCENTS}
    for class_index, label in enumerate(logits):
        masked_logits = np.where(class_indices == class_index, max_logits, -np.inf)
        for percent in THRESHOLD_PERCENTS:
            mask = masked_logits > special.logit(percent / 100)
            if count := _count_instances(mask, image_shape, min_areas.get(label, 0)):
                counts[percent][classes[label]] = count
    return Suggestion(
        generation=generation,
        file_version=file_version,
        image_shape=image_shape,
        classes=classes,
        min_areas=min_areas,
        logits={label: CompressedLogits.from_logits(class_logits) for label, class_logits in logits.items()},
        counts=counts,
        uncertainty=estimate_uncertainty(max_logits, has_instances=bool(counts[DEFAULT_THRESHOLD_PERCENT])),
    )
