"""The evaluation report, and its serialization as scores.json."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pcnet_jax.data import class_names
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.evaluation.episode_plan import EpisodePlan, EvaluationSelection
from pcnet_jax.evaluation.episodic import EpisodicResult, evaluate_episodes
from pcnet_jax.evaluation.fixed_support import (
    THRESHOLD_SWEEP,
    FixedSupportResult,
    FixedSupportTask,
    evaluate_fixed_support,
)
from pcnet_jax.evaluation.protocols import EvaluationProtocol
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.storage import files

_log = logging.getLogger(__name__)


class ReportHeader(NamedTuple):
    """The dataset and the model that a report describes.

    Attributes:
        dataset: the ground truth.
        model_settings: the segmenter's settings, or None if the masks were read from files.
        trained_classes: the evaluated classes that the model was trained on, whose scores are not few-shot scores.
    """

    dataset: Dataset
    model_settings: Mapping[str, Any] | None = None
    trained_classes: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.dataset.name} (synthetic)" if self.dataset.is_synthetic else self.dataset.name

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {
            "data": self.dataset.name,
            "synthetic": self.dataset.is_synthetic,
            "generated_outlines": self.dataset.generated_mask_count,
        }
        if self.model_settings is not None:
            document["model_settings"] = self.model_settings
        return document | {"trained_on": list(self.trained_classes)}


class EpisodicReport(NamedTuple):
    """The report of an episodic evaluation, with one result for each shot count."""

    header: ReportHeader
    protocol_name: str
    protocol: EvaluationProtocol
    seed: int
    plan: EpisodePlan
    results: list[EpisodicResult]

    @property
    def left_out(self) -> Mapping[str, Sequence[str]]:
        return self.plan.left_out

    def to_json(self) -> dict[str, Any]:
        dataset = self.header.dataset
        episode_list = [
            {
                "fold": fold,
                "class": dataset.classes[episode.label],
                "query": dataset.samples[episode.query].name,
                "supports": [dataset.samples[index].name for index in episode.supports],
            }
            for fold, episodes in self.plan.episodes.items()
            for episode in episodes
        ]
        return {
            "protocol": self.protocol_name,
            **self.header.to_json(),
            "protocol_settings": dataclasses.asdict(self.protocol),
            "seed": self.seed,
            "episodes": len(episode_list),
            "results": [result.to_json() for result in self.results],
            "left_out": self.left_out,
            "episode_list": episode_list,
        }


class FixedSupportReport(NamedTuple):
    """The report of a fixed-support evaluation.

    Attributes:
        header: the dataset and the model.
        support_dataset: the support set, or None for a supervised model.
        is_adapted: whether the model's head was adapted to the support set.
        result: the scores.
        left_out: the names of the images and files that were not evaluated, by reason.
    """

    header: ReportHeader
    support_dataset: Dataset | None
    is_adapted: bool
    result: FixedSupportResult
    left_out: Mapping[str, Sequence[str]]

    @property
    def shots(self) -> int:
        """The number of support images, which is 0 for a supervised model."""
        return len(self.support_dataset.samples) if self.support_dataset else 0

    def to_json(self) -> dict[str, Any]:
        return {
            **self.header.to_json(),
            "protocol": "fixed support" if self.support_dataset else "supervised",
            "support": self.support_dataset.name if self.support_dataset else None,
            "adapted": self.is_adapted,
            "results": [{"shots": self.shots, **self.result.to_json()}],
            "left_out": self.left_out,
        }


type EvaluationReport = EpisodicReport | FixedSupportReport


def build_header(segmenter: Segmenter, dataset: Dataset, evaluated_labels: Iterable[int]) -> ReportHeader:
    """Returns a report's header. Evaluated classes are matched to the model's training classes by canonical name."""
    trained_names = set(map(class_names.canonicalize_name, segmenter.trained_classes))
    trained_classes = [
        dataset.classes[label]
        for label in sorted(set(evaluated_labels))
        if class_names.canonicalize_name(dataset.get_qualified_name(label)) in trained_names
    ]
    return ReportHeader(dataset, segmenter.settings, trained_classes)


def build_episodic_report(
    segmenter: Segmenter,
    dataset: Dataset,
    plan: EpisodePlan,
    *,
    protocol_name: str,
    protocol: EvaluationProtocol,
    selection: EvaluationSelection,
) -> EpisodicReport:
    """Evaluates `plan` for each shot count in `selection`, and returns the report."""
    results = [
        evaluate_episodes(segmenter, dataset, plan, shots=shots, network_size=protocol.network_size)
        for shots in selection.shots
    ]
    header = build_header(segmenter, dataset, (episode.label for episode in plan.list_episodes()))
    return EpisodicReport(header, protocol_name, protocol, selection.seed, plan, results)


def build_fixed_support_report(
    segmenter: Segmenter, dataset: Dataset, task: FixedSupportTask, support_dataset: Dataset | None
) -> FixedSupportReport:
    """Evaluates `task` with a threshold sweep, and returns the report. A supervised model has no `support_dataset`."""
    result = evaluate_fixed_support(segmenter, task, THRESHOLD_SWEEP)
    queries = set(task.queries)
    excluded_names = [sample.name for sample in dataset.samples if sample not in queries]
    exclusion_reason = "copies_of_the_examples" if support_dataset else "training_images"
    left_out = {exclusion_reason: excluded_names, "files": dataset.problems}
    header = build_header(segmenter, dataset, task.label_mapping.values())
    return FixedSupportReport(header, support_dataset, task.support.adapted, result, left_out)


def write_report(report: EvaluationReport, model_name: str, output_directory: Path) -> None:
    """Writes scores.json. An existing one with different content is renamed to the first unused scores.N.json."""
    path = output_directory / "scores.json"
    content = files.encode_json({"model": model_name, **report.to_json()})
    if path.exists() and path.read_bytes() != content:
        backup_path = files.find_unused_path(lambda number: output_directory / f"scores.{number}.json")
        files.move(path, backup_path)
        _log.warning("Renamed the previous %s to %s.", path, backup_path.name)
    files.write_bytes(path, content)
