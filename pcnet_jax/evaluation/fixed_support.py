"""Fixed-support evaluation: one support set, or a supervised model, is scored on every image for all its classes."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcnet_jax.data import duplicates, folds
from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.evaluation import metrics
from pcnet_jax.evaluation.episode_plan import EvaluationSelection
from pcnet_jax.evaluation.metrics import DetectionErrors, ImageCounts, PixelCounts
from pcnet_jax.evaluation.runner import QueryResult, map_with_progress, run_queries
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.inference.support import Support
from pcnet_jax.inference.support_set import list_negatives
from pcnet_jax.storage import fingerprints

_log = logging.getLogger(__name__)

THRESHOLD_SWEEP = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


class FixedSupportTask(NamedTuple):
    """An encoded support and the images to score it on.

    Attributes:
        support: the encoded support set, or a supervised model's classes.
        label_mapping: maps each of the support's labels to the same class's label in `queries`.
        queries: the labelled images to segment.
    """

    support: Support
    label_mapping: Mapping[int, int]
    queries: Sequence[Sample]

    @property
    def class_names(self) -> list[str]:
        """The names along the class axis of the task's pixel counts."""
        return list(self.support.classes.values())


class FixedSupportScores(NamedTuple):
    """The scores at one threshold.

    Attributes:
        miou: the mean of `class_iou`, in percent.
        fb_iou: the mean of the pooled foreground IoU and background IoU, in percent.
        class_iou: the IoU of each class, in percent.
        errors: the sum of `class_errors`.
        class_errors: the misses and false alarms of each class.
        class_agnostic_errors: the misses and false alarms of whole images, regardless of class.
    """

    miou: float
    fb_iou: float
    class_iou: dict[str, float]
    errors: DetectionErrors
    class_errors: dict[str, DetectionErrors]
    class_agnostic_errors: DetectionErrors

    def to_json(self) -> dict[str, Any]:
        return {
            "miou": self.miou,
            "fb_iou": self.fb_iou,
            "class_iou": self.class_iou,
            "false_alarm_rate": self.errors.false_alarm_rate,
            "miss_rate": self.errors.miss_rate,
            "errors": self.errors.to_json(),
            "class_errors": {name: errors.to_json() for name, errors in self.class_errors.items()},
            "photo_errors": self.class_agnostic_errors.to_json(),
        }


class QueryErrors(NamedTuple):
    """The names of the classes with a false alarm or a miss in one image. The fields are keys in scores.json."""

    image: str
    false_alarms: list[str]
    misses: list[str]


class FixedSupportResult(NamedTuple):
    """The result of a fixed-support evaluation.

    Attributes:
        scores: the scores at the segmenter's threshold.
        miou_interval: the 95% confidence interval of `scores.miou`, or None with too few images.
        sweep: the scores at each additional threshold.
        query_errors: the errors in each image, at the segmenter's threshold.
    """

    scores: FixedSupportScores
    miou_interval: list[float] | None
    sweep: dict[float, FixedSupportScores]
    query_errors: list[QueryErrors]

    def to_json(self) -> dict[str, Any]:
        return {
            **self.scores.to_json(),
            "miou_interval": self.miou_interval,
            "sweep": [{"threshold": threshold, **scores.to_json()} for threshold, scores in self.sweep.items()],
            "images": [errors._asdict() for errors in self.query_errors],
        }


def build_few_shot_task(
    segmenter: Segmenter, dataset: Dataset, support_dataset: Dataset, negatives: Path | None = None
) -> FixedSupportTask:
    """Encodes a support set, and selects every image of `dataset` that is not a copy of a support image or negative.

    Classes are matched between `support_dataset` and `dataset` by name.
    """
    negative_paths = list_negatives(negatives or ())
    support = segmenter.encode(support_dataset, negatives=negative_paths)
    label_mapping = dataset.match_classes(support.classes, "The support")
    support_hashes = {sample.content_hash for sample in support_dataset.samples}
    support_hashes.update(map(fingerprints.hash_file, negative_paths))
    queries = [sample for sample in dataset.samples if sample.content_hash not in support_hashes]
    if not queries:
        raise PcnetError(f"Every image of {dataset.name} is in the support set; pass other images as --data.")
    return FixedSupportTask(support, label_mapping, queries)


def build_supervised_task(
    segmenter: Segmenter, dataset: Dataset, selection: EvaluationSelection, exclude_training_images: bool
) -> FixedSupportTask:
    """Returns the task of a supervised model, for those of its classes that are in both `dataset` and `selection`."""
    selected_labels = set(dataset.classes)
    if selection.classes:
        selected_labels = set(folds.resolve_class_names(dataset, list(selection.classes), "--classes"))
    if selection.folds:
        fold_labels = (folds.get_fold_labels(dataset, selection.fold_scheme, fold) for fold in selection.folds)
        selected_labels &= set(itertools.chain.from_iterable(fold_labels))

    model_classes = segmenter.recall().classes
    label_mapping = {
        model_label: dataset_label
        for model_label, name in model_classes.items()
        for dataset_label in dataset.find_labels(name) & selected_labels
    }
    if not label_mapping:
        raise PcnetError(
            f"None of the model's classes ({format_truncated_list(model_classes.values())}) is among the selected "
            f"classes of {dataset.name}."
        )
    queries = _select_unseen_samples(segmenter, dataset) if exclude_training_images else list(dataset.samples)
    if not queries:
        raise PcnetError(
            f"The model was trained on every image of {dataset.name}; pass other images as --data, or pass "
            "--images=all to score the training images."
        )
    return FixedSupportTask(segmenter.recall(label_mapping), label_mapping, queries)


def _select_unseen_samples(segmenter: Segmenter, dataset: Dataset) -> list[Sample]:
    """Returns the samples that are neither a training image of the model nor a duplicate or augmented copy of one."""
    training_hashes = set(segmenter.trained_images)
    if not training_hashes:
        _log.warning("This export does not list its training images; if --data contains them, pass --images=test.")
    grouped_samples = list(zip(duplicates.group_duplicates(dataset.samples), dataset.samples, strict=True))
    training_groups = {group for group, sample in grouped_samples if sample.content_hash in training_hashes}
    return [sample for group, sample in grouped_samples if group not in training_groups]


def count_task_pixels(
    segmenter: Segmenter, task: FixedSupportTask, thresholds: Sequence[float] = ()
) -> Int[np.ndarray, "1+thresholds images classes 4"]:
    """Segments the task's queries, distributed over all hosts, and returns their pixel counts.

    Along the first axis, the counts at the segmenter's threshold are followed by those at each of `thresholds`.
    """
    support = task.support

    def count_query_pixels(_: Sample, result: QueryResult) -> list[list[PixelCounts]]:
        truth = result.query.labels
        swept_masks = (
            segmenter.postprocess(result.predictions, support, truth.shape, threshold).mask for threshold in thresholds
        )
        return [
            [metrics.count_pixels(mask == label, truth, task.label_mapping[label]) for label in support.classes]
            for mask in itertools.chain([result.mask], swept_masks)
        ]

    def run_shard(shard: Sequence[Sample]) -> Iterator[list[list[PixelCounts]]]:
        return run_queries(segmenter, support, shard, count_query_pixels)

    return np.array(map_with_progress(run_shard, task.queries, "image")).swapaxes(0, 1)


def evaluate_fixed_support(
    segmenter: Segmenter, task: FixedSupportTask, thresholds: Sequence[float] = ()
) -> FixedSupportResult:
    """Scores the task at the segmenter's threshold, and again at each of `thresholds`."""
    class_names = task.class_names
    counts, *sweep_counts = count_task_pixels(segmenter, task, thresholds)
    interval = None
    if len(counts) > metrics.MIN_DEGREES_OF_FREEDOM:
        interval = metrics.compute_confidence_interval(metrics.bootstrap_image_miou(class_names, counts))
    sweep = {
        threshold: _compute_scores(class_names, threshold_counts)
        for threshold, threshold_counts in zip(thresholds, sweep_counts, strict=True)
    }
    query_errors = [
        _list_query_errors(sample.name, class_names, image_counts)
        for sample, image_counts in zip(task.queries, counts, strict=True)
    ]
    return FixedSupportResult(_compute_scores(class_names, counts), interval, sweep, query_errors)


def _count_class_errors(class_names: Sequence[str], counts: ImageCounts) -> dict[str, DetectionErrors]:
    return {name: metrics.count_detection_errors(counts[:, index]) for index, name in enumerate(class_names)}


def _compute_scores(class_names: Sequence[str], counts: ImageCounts) -> FixedSupportScores:
    return FixedSupportScores(
        **metrics.compute_image_iou_scores(class_names, counts)._asdict(),
        errors=metrics.count_detection_errors(counts.reshape(-1, 4)),
        class_errors=_count_class_errors(class_names, counts),
        class_agnostic_errors=metrics.count_class_agnostic_errors(counts),
    )


def _list_query_errors(
    image_name: str, class_names: Sequence[str], counts: Int[np.ndarray, "classes 4"]
) -> QueryErrors:
    class_errors = _count_class_errors(class_names, counts[None])
    return QueryErrors(
        image=image_name,
        false_alarms=[name for name in class_names if class_errors[name].false_alarms],
        misses=[name for name in class_names if class_errors[name].misses],
    )
