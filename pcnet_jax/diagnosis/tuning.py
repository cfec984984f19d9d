"""Tunes a fixed-support setup without training: the threshold, the image size, more support images and more negatives.

The queries are split in half. The tuning half proposes each candidate and the held-out half scores it, so a measured
gain is not biased by the selection. The command line and diagnosis.json call the candidates "cures".
"""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.loading import load_support_dataset
from pcnet_jax.diagnosis import support_directories
from pcnet_jax.evaluation import metrics
from pcnet_jax.evaluation.fixed_support import THRESHOLD_SWEEP, FixedSupportTask, count_task_pixels
from pcnet_jax.evaluation.metrics import ImageCounts
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.inference.support_set import MAX_NEGATIVES, MAX_SUPPORT_IMAGES, list_negatives

MIN_QUERY_COUNT = 8
_MAX_QUERY_COUNT = 80
_IMAGE_SIZE_FACTORS = (0.75, 1.25)
_MAX_ADDED_EXAMPLES = 3
_MAX_ADDED_NEGATIVES = 5

# Flags of `pcnet segment`, by name without the leading dashes. A switch has the value True.
type SegmentFlags = Mapping[str, object]


class TuningContext(NamedTuple):
    """The setup to tune.

    Attributes:
        segmenter: the model with its current settings.
        load_segmenter: loads the same model with another image size.
        task: the encoded support and the labelled queries.
        support_dataset: the support set that `task.support` encodes.
        negatives: the path of the negative images that `task.support` encodes.
        model_flags: the flags that reproduce `segmenter` and `negatives`.
        support_flags: the flags that load `support_dataset`.
    """

    segmenter: Segmenter
    load_segmenter: Callable[[int], Segmenter]
    task: FixedSupportTask
    support_dataset: Dataset
    negatives: Path | None
    model_flags: SegmentFlags
    support_flags: SegmentFlags

    @property
    def flags(self) -> dict[str, object]:
        return {**self.support_flags, **self.model_flags}


class CandidateScore(NamedTuple):
    """The effect of one change to the setup.

    Attributes:
        description: what was changed.
        gain: the change in mIoU on the held-out queries, in percentage points.
        gain_interval: the 95% confidence interval of `gain`, from a paired bootstrap.
        command: the `pcnet segment` command that applies the change.
    """

    description: str
    gain: float
    gain_interval: list[float]
    command: str

    @property
    def is_significant(self) -> bool:
        """Whether the whole confidence interval is above zero."""
        return self.gain_interval[0] > 0

    def to_json(self) -> dict[str, Any]:
        return {
            "cure": self.description,
            "gain": self.gain,
            "gain_interval": self.gain_interval,
            "helps": self.is_significant,
            "command": self.command,
        }


class TuningResult(NamedTuple):
    """The names of the held-out queries, their mIoU before tuning, and the candidates in descending order of gain."""

    held_out_names: list[str]
    baseline_miou: float
    candidates: list[CandidateScore]

    def to_json(self) -> dict[str, Any]:
        return {
            "photos": self.held_out_names,
            "miou": self.baseline_miou,
            "tried": [candidate.to_json() for candidate in self.candidates],
        }


class _TuningCandidate(NamedTuple):
    description: str
    flags: SegmentFlags
    held_out_counts: ImageCounts


def tune_fixed_support(context: TuningContext, output_directory: Path) -> TuningResult | None:
    """Scores each candidate change separately against the current setup.

    Args:
        context: the setup to tune.
        output_directory: where the extended support set and negatives are written.

    Returns:
        The scores, or None if there are fewer than `MIN_QUERY_COUNT` distinct queries.
    """
    distinct_queries = list({sample.content_hash: sample for sample in context.task.queries}.values())
    if len(distinct_queries) < MIN_QUERY_COUNT:
        return None
    order = np.random.default_rng(0).permutation(len(distinct_queries))
    queries = [distinct_queries[index] for index in order[:_MAX_QUERY_COUNT]]
    tuning_task = context.task._replace(queries=queries[0::2])
    held_out_task = context.task._replace(queries=queries[1::2])
    tuning_counts, *tuning_sweep = count_task_pixels(context.segmenter, tuning_task, THRESHOLD_SWEEP)
    baseline_counts, *held_out_sweep = count_task_pixels(context.segmenter, held_out_task, THRESHOLD_SWEEP)

    worst_positives, worst_negatives = _rank_queries_by_error(tuning_task.queries, tuning_counts)
    candidates = [
        *_try_image_sizes(context, held_out_task),
        *_try_more_examples(context, worst_positives, held_out_task, output_directory),
        *_try_more_negatives(context, worst_negatives, held_out_task, output_directory),
        *_try_best_threshold(context, tuning_counts, tuning_sweep, held_out_sweep),
    ]
    class_names = context.task.class_names
    scores = [_score_candidate(candidate, class_names, baseline_counts) for candidate in candidates]
    return TuningResult(
        held_out_names=[sample.name for sample in held_out_task.queries],
        baseline_miou=_compute_miou(class_names, baseline_counts),
        candidates=sorted(scores, key=lambda score: -score.gain),
    )


def _compute_miou(class_names: Sequence[str], counts: ImageCounts) -> float:
    return metrics.compute_image_iou_scores(class_names, counts).miou


def _score_candidate(
    candidate: _TuningCandidate, class_names: Sequence[str], baseline_counts: ImageCounts
) -> CandidateScore:
    replicates = metrics.bootstrap_image_miou(class_names, candidate.held_out_counts)
    baseline_replicates = metrics.bootstrap_image_miou(class_names, baseline_counts)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in candidate.flags.items()]
    return CandidateScore(
        description=candidate.description,
        gain=_compute_miou(class_names, candidate.held_out_counts) - _compute_miou(class_names, baseline_counts),
        gain_interval=metrics.compute_confidence_interval(replicates - baseline_replicates),
        command=shlex.join(["pcnet", "segment", *flags, "--out=RESULTS", "IMAGES"]),
    )


def _rank_queries_by_error(queries: Sequence[Sample], counts: ImageCounts) -> tuple[list[Sample], list[Sample]]:
    """Returns the queries with errors that contain a class, and those that contain none, each with the worst first."""
    true_positives, false_positives, false_negatives, _ = counts.sum(axis=1).T
    error_fractions = (false_positives + false_negatives) / np.maximum(counts.sum(axis=(1, 2)), 1)
    is_positive = true_positives + false_negatives > 0
    order = [index for index in np.argsort(-error_fractions, kind="stable") if error_fractions[index] > 0]
    positives = [queries[index] for index in order if is_positive[index]]
    negatives = [queries[index] for index in order if not is_positive[index]]
    return positives, negatives


def _count_with_new_support(
    segmenter: Segmenter, support_dataset: Dataset, negatives: Path | None, task: FixedSupportTask
) -> ImageCounts:
    support = segmenter.encode(support_dataset, negatives=negatives or ())
    (counts,) = count_task_pixels(segmenter, task._replace(support=support))
    return counts


def _try_best_threshold(
    context: TuningContext,
    tuning_counts: ImageCounts,
    tuning_sweep: Sequence[ImageCounts],
    held_out_sweep: Sequence[ImageCounts],
) -> Iterator[_TuningCandidate]:
    """Yields the best of `THRESHOLD_SWEEP` on the tuning queries, if it is better there than the current threshold."""
    sweep_mious = [_compute_miou(context.task.class_names, counts) for counts in tuning_sweep]
    best_index = int(np.argmax(sweep_mious))
    if sweep_mious[best_index] > _compute_miou(context.task.class_names, tuning_counts):
        threshold = THRESHOLD_SWEEP[best_index]
        flags = context.flags | {"threshold": threshold}
        yield _TuningCandidate(f"a threshold of {threshold}", flags, held_out_sweep[best_index])


def _try_image_sizes(context: TuningContext, held_out_task: FixedSupportTask) -> Iterator[_TuningCandidate]:
    for factor in _IMAGE_SIZE_FACTORS:
        segmenter = context.load_segmenter(round(factor * context.segmenter.image_size))
        counts = _count_with_new_support(segmenter, context.support_dataset, context.negatives, held_out_task)
        flags = context.flags | {"image_size": segmenter.image_size}
        yield _TuningCandidate(f"an image size of {segmenter.image_size}", flags, counts)


def _try_more_examples(
    context: TuningContext, worst_positives: Sequence[Sample], held_out_task: FixedSupportTask, output_directory: Path
) -> Iterator[_TuningCandidate]:
    """Yields the support set extended by the worst positive queries, unless there are none or it is full."""
    capacity = max(0, MAX_SUPPORT_IMAGES - len(context.support_dataset.samples))
    added_samples = worst_positives[: min(_MAX_ADDED_EXAMPLES, capacity)]
    if not added_samples:
        return
    classes = context.task.support.classes
    identity_mapping: Mapping[int, int] = {label: label for label in classes}
    examples = [(sample, identity_mapping) for sample in context.support_dataset.samples]
    examples += [(sample, context.task.label_mapping) for sample in added_samples]
    directory = support_directories.write_examples(output_directory, examples, classes)

    # The support set is read back from its files, so that the score is exactly that of the printed command.
    read_options = ReadOptions(mask_values="labels", bands=tuple(context.segmenter.bands))
    support_dataset = load_support_dataset(directory, read_options)
    counts = _count_with_new_support(context.segmenter, support_dataset, context.negatives, held_out_task)
    flags = {"support": directory, "mask_values": "labels", **context.model_flags}
    yield _TuningCandidate(f"the worst images as examples ({_join_names(added_samples)})", flags, counts)


def _try_more_negatives(
    context: TuningContext, worst_negatives: Sequence[Sample], held_out_task: FixedSupportTask, output_directory: Path
) -> Iterator[_TuningCandidate]:
    """Yields the negatives extended by the worst negative queries, unless there are none or the limit is reached."""
    existing_negatives = list_negatives(context.negatives or ())
    capacity = max(0, MAX_NEGATIVES - len(existing_negatives))
    added_samples = worst_negatives[: min(_MAX_ADDED_NEGATIVES, capacity)]
    if not added_samples:
        return
    sources = [*existing_negatives, *(sample.get_image_source() for sample in added_samples)]
    directory = support_directories.write_negatives(output_directory, sources)
    counts = _count_with_new_support(context.segmenter, context.support_dataset, directory, held_out_task)
    flags = context.flags | {"negatives": directory}
    yield _TuningCandidate(f"the worst images as negatives ({_join_names(added_samples)})", flags, counts)


def _join_names(samples: Sequence[Sample]) -> str:
    return ", ".join(sample.name for sample in samples)
