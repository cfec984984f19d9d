"""Produces the cases to diagnose: from a model's episodes, from a fixed support, or from existing mask files."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.data.episodes import Episode
from pcnet_jax.diagnosis.center_distances import DistanceSums, sum_query_distances
from pcnet_jax.diagnosis.predictions import open_predictions
from pcnet_jax.evaluation.fixed_support import FixedSupportTask
from pcnet_jax.evaluation.report import ReportHeader, build_header
from pcnet_jax.evaluation.runner import QueryResult, run_episodes, run_queries
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.structures.label_maps import LabelMap


class SupportPreview(NamedTuple):
    """A support image to display beside a query. `labels` uses the query dataset's labels."""

    image: np.ndarray
    labels: LabelMap


class DiagnosisCase(NamedTuple):
    """One image with its ground truth and its prediction.

    Attributes:
        name: the image's name, followed by the class for an episode.
        image: the decoded image.
        truth: the ground-truth label map.
        predicted: the predicted label map, with the same labels as `truth`.
        evaluated_labels: the classes that the model was asked to segment.
        support_preview: one support image, if there is a support set.
        distance_sums: the features' distances to their class centers, if the model's features are available.
        weight: the number of times that the episode was sampled.
    """

    name: str
    image: np.ndarray
    truth: LabelMap
    predicted: LabelMap
    evaluated_labels: Sequence[int]
    support_preview: SupportPreview | None = None
    distance_sums: DistanceSums | None = None
    weight: int = 1


class CaseSource(NamedTuple):
    """A lazy sequence of cases. `subject` is a phrase for the report that says where the predictions come from."""

    header: ReportHeader
    subject: str
    cases: Iterator[DiagnosisCase]


def _build_case(
    name: str,
    result: QueryResult,
    label_mapping: Mapping[int, int],
    support_preview: SupportPreview | None,
    weight: int = 1,
) -> DiagnosisCase:
    lookup_table = np.zeros(max(label_mapping) + 1, np.uint16)
    lookup_table[list(label_mapping)] = list(label_mapping.values())
    truth, predicted = result.query.labels, lookup_table[result.mask]
    return DiagnosisCase(
        name=name,
        image=result.query.image.read_image(),
        truth=truth,
        predicted=predicted,
        evaluated_labels=list(label_mapping.values()),
        support_preview=support_preview,
        distance_sums=sum_query_distances(result.predictions, truth, predicted, label_mapping),
        weight=weight,
    )


def build_episode_cases(
    segmenter: Segmenter, model_name: str, dataset: Dataset, episodes: Sequence[Episode]
) -> CaseSource:
    """Returns one case for each distinct episode, weighted by its number of occurrences in `episodes`."""
    occurrence_counts = collections.Counter(episodes)

    def build_case(episode: Episode, result: QueryResult) -> DiagnosisCase:
        name = f"{dataset.samples[episode.query].name}: {dataset.classes[episode.label]}"
        example = result.support_examples[0]
        preview = SupportPreview(example.image.read_image(), example.labels)
        return _build_case(name, result, {episode.label: episode.label}, preview, occurrence_counts[episode])

    return CaseSource(
        header=build_header(segmenter, dataset, (episode.label for episode in episodes)),
        subject=f"{model_name}, {len(episodes[0].supports)}-shot",
        cases=run_episodes(segmenter, dataset, occurrence_counts, build_case),
    )


def build_fixed_support_cases(
    segmenter: Segmenter, model_name: str, dataset: Dataset, task: FixedSupportTask, support_dataset: Dataset | None
) -> CaseSource:
    """Returns one case for each query of `task`. A supervised model has no `support_dataset`."""
    preview, subject = None, f"{model_name}, supervised"
    if support_dataset:
        preview = _read_support_preview(support_dataset, task.label_mapping)
        subject = f"{model_name}, with the examples in {support_dataset.name}"

    def build_case(query: Sample, result: QueryResult) -> DiagnosisCase:
        return _build_case(query.name, result, task.label_mapping, preview)

    return CaseSource(
        header=build_header(segmenter, dataset, task.label_mapping.values()),
        subject=subject,
        cases=run_queries(segmenter, task.support, task.queries, build_case),
    )


def _read_support_preview(support_dataset: Dataset, label_mapping: Mapping[int, int]) -> SupportPreview:
    """Reads the support image that contains the most classes."""
    image, labels = max(support_dataset.samples, key=lambda sample: len(sample.class_areas)).read()
    dataset_labels = np.select([labels == label for label in label_mapping], list(label_mapping.values()))
    return SupportPreview(image, dataset_labels.astype(np.uint16))


def build_prediction_cases(dataset: Dataset, prediction_directory: Path) -> CaseSource:
    """Returns one case for each image of `dataset`, with its predicted mask read from `prediction_directory`."""
    mask_readers = open_predictions(dataset, prediction_directory)

    def iter_cases() -> Iterator[DiagnosisCase]:
        for sample, read_mask in zip(dataset.samples, mask_readers, strict=True):
            image, truth = sample.read()
            yield DiagnosisCase(sample.name, image, truth, read_mask(truth.shape), list(dataset.classes))

    return CaseSource(ReportHeader(dataset), f"The masks in {prediction_directory.resolve().name}", iter_cases())
