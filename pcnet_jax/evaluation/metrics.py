"""Segmentation metrics from pixel counts: mIoU and FB-IoU (Eq. 11 and 12), detection errors, and bootstrap intervals.

In every `counts` array, the last axis holds the four fields of `PixelCounts`, in their order.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

# With fewer degrees of freedom (distinct query images minus classes), no confidence interval is reported.
MIN_DEGREES_OF_FREEDOM = 10

ImageCounts = Int[np.ndarray, "images classes 4"]


class PixelCounts(NamedTuple):
    """The confusion matrix of one binary mask, in pixels."""

    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int

    @property
    def foreground_union(self) -> int:
        return self.true_positives + self.false_positives + self.false_negatives

    @property
    def background_union(self) -> int:
        return self.true_negatives + self.false_positives + self.false_negatives


class IouScores(NamedTuple):
    """IoU scores in percent.

    Attributes:
        miou: the mean of `class_iou`.
        fb_iou: the mean of the foreground IoU and the background IoU, each pooled over all classes.
        class_iou: each class's summed intersection over its summed union, by class name.
    """

    miou: float
    fb_iou: float
    class_iou: dict[str, float]


class DetectionErrors(NamedTuple):
    """Image-level errors. Work directories store these values in field order.

    Attributes:
        misses: positive images in which no pixel of the class is predicted correctly.
        positives: images that contain the class.
        false_alarms: negative images in which any pixel is predicted as the class.
        negatives: images that do not contain the class.
    """

    misses: int
    positives: int
    false_alarms: int
    negatives: int

    @property
    def miss_rate(self) -> float | None:
        """The percentage of positives that are missed, or None without positives."""
        return 100 * self.misses / self.positives if self.positives else None

    @property
    def false_alarm_rate(self) -> float | None:
        """The percentage of negatives that have a false alarm, or None without negatives."""
        return 100 * self.false_alarms / self.negatives if self.negatives else None

    def to_json(self) -> dict[str, int]:
        """Returns the values under the keys that scores.json uses."""
        return {
            "misses": self.misses,
            "shown": self.positives,
            "false_alarms": self.false_alarms,
            "absent": self.negatives,
        }

    def __str__(self) -> str:
        return f"missed {self.misses} of {self.positives}, false alarms on {self.false_alarms} of {self.negatives}"


def count_pixels(predicted: Bool[np.ndarray, "h w"], labels: LabelMap, label: int) -> PixelCounts:
    """Counts the pixels of a predicted mask against class `label` of the ground truth, excluding ignored pixels."""
    is_valid = labels != IGNORE_INDEX
    is_foreground = labels == label
    true_positives = int(np.count_nonzero(predicted & is_foreground))
    false_positives = int(np.count_nonzero(predicted & is_valid)) - true_positives
    false_negatives = int(np.count_nonzero(is_foreground)) - true_positives
    true_negatives = int(np.count_nonzero(is_valid)) - true_positives - false_positives - false_negatives
    return PixelCounts(true_positives, false_positives, false_negatives, true_negatives)


def _count_detection_errors(
    is_positive: Bool[np.ndarray, " images"], is_detected: Bool[np.ndarray, " images"]
) -> DetectionErrors:
    return DetectionErrors(
        misses=int(np.sum(is_positive & ~is_detected)),
        positives=int(np.sum(is_positive)),
        false_alarms=int(np.sum(~is_positive & is_detected)),
        negatives=int(np.sum(~is_positive)),
    )


def count_detection_errors(counts: Int[np.ndarray, "images 4"]) -> DetectionErrors:
    """Counts misses and false alarms, given one row of pixel counts for each pair of an image and a class."""
    true_positives, false_positives, false_negatives, _ = counts.T
    is_positive = true_positives + false_negatives > 0
    is_detected = np.where(is_positive, true_positives > 0, false_positives > 0)
    return _count_detection_errors(is_positive, is_detected)


def count_class_agnostic_errors(counts: ImageCounts) -> DetectionErrors:
    """Counts misses and false alarms for whole images, regardless of class and position.

    An image is positive if it contains any class, and detected if any pixel is predicted as any class.
    """
    true_positives, false_positives, false_negatives, _ = counts.sum(axis=1).T
    return _count_detection_errors(
        is_positive=true_positives + false_negatives > 0, is_detected=true_positives + false_positives > 0
    )


def compute_iou_percent(intersection: int, union: int) -> float:
    """Returns the IoU in percent, which is 100 for an empty union."""
    return float(100 * intersection / union) if union else 100.0


def compute_iou_scores(class_names: Sequence[str], counts: Int[np.ndarray, "episodes 4"]) -> IouScores:
    """Computes mIoU, FB-IoU and each class's IoU.

    Args:
        class_names: the class of each episode.
        counts: the pixel counts of each episode.

    Returns:
        The scores. A class that is in neither the ground truth nor the predictions is omitted.
    """
    episode_classes = np.array(class_names, object)
    class_iou = {}
    for name in sorted(set(class_names)):
        total = PixelCounts(*counts[episode_classes == name].sum(axis=0))
        if total.foreground_union:
            class_iou[name] = compute_iou_percent(total.true_positives, total.foreground_union)
    pooled = PixelCounts(*counts.sum(axis=0))
    foreground_iou = compute_iou_percent(pooled.true_positives, pooled.foreground_union)
    background_iou = compute_iou_percent(pooled.true_negatives, pooled.background_union)
    miou = float(np.mean(list(class_iou.values()))) if class_iou else 100.0
    return IouScores(miou, (foreground_iou + background_iou) / 2, class_iou)


def compute_image_iou_scores(class_names: Sequence[str], counts: ImageCounts) -> IouScores:
    """Computes the scores when each of `class_names` is evaluated on every image."""
    return compute_iou_scores(list(class_names) * len(counts), counts.reshape(-1, 4))


def can_estimate_interval(class_names: Sequence[str], query_indices: Sequence[int]) -> bool:
    """Returns whether the episodes have enough distinct query images for `bootstrap_miou` to estimate the variance."""
    distinct_pairs = set(zip(class_names, query_indices, strict=True))
    image_counts = collections.Counter(name for name, _ in distinct_pairs).values()
    return min(image_counts) > 1 and sum(image_counts) - len(image_counts) >= MIN_DEGREES_OF_FREEDOM


def bootstrap_miou(
    class_names: Sequence[str],
    query_indices: Sequence[int],
    counts: Int[np.ndarray, "episodes 4"],
    replicate_count: int = 1000,
) -> Float[np.ndarray, " replicates"]:
    """Computes bootstrap replicates of the mIoU by resampling each class's query images.

    Episodes that share a query image are not independent, so they are resampled together.

    Args:
        class_names: the class of each episode.
        query_indices: the query image of each episode.
        counts: the pixel counts of each episode.
        replicate_count: the number of resamples.

    Returns:
        The mIoU of each resample, in percent. The seed is fixed.
    """
    rng = np.random.default_rng(0)
    episode_classes = np.array(class_names, object)
    class_ious = []
    for name in sorted(set(class_names)):
        is_selected = episode_classes == name
        _, image_indices = np.unique(np.asarray(query_indices)[is_selected], return_inverse=True)
        true_positives, false_positives, false_negatives, _ = counts[is_selected].T
        image_intersections = np.bincount(image_indices, true_positives)
        image_unions = np.bincount(image_indices, true_positives + false_positives + false_negatives)

        image_count = len(image_unions)
        sample_size = max(1, image_count - 1)  # Drawing all n images would scale the variance by (n - 1) / n.
        weights = rng.multinomial(sample_size, np.full(image_count, 1 / image_count), replicate_count)
        intersections, unions = weights @ image_intersections, weights @ image_unions
        class_ious.append(np.ma.masked_where(unions == 0, 100 * intersections / np.maximum(unions, 1)))
    return np.ma.mean(np.ma.stack(class_ious), axis=0).filled(100)


def bootstrap_image_miou(class_names: Sequence[str], counts: ImageCounts) -> Float[np.ndarray, " replicates"]:
    """Computes bootstrap replicates of the mIoU of `compute_image_iou_scores`.

    Counts of the same shape get the same resamples, so the difference of two results is a paired bootstrap.
    """
    query_indices = np.repeat(range(len(counts)), len(class_names)).tolist()
    return bootstrap_miou(list(class_names) * len(counts), query_indices, counts.reshape(-1, 4))


def compute_confidence_interval(replicates: Float[np.ndarray, " replicates"]) -> list[float]:
    """Returns the 95% percentile interval of bootstrap replicates, as `[low, high]`."""
    return np.percentile(replicates, (2.5, 97.5)).tolist()
