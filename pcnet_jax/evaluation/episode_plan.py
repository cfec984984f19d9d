"""Selects the classes to evaluate, and samples their episodes according to a protocol."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from pcnet_jax.data import folds, split_files
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import Episode, count_distinct_images, interleave_pairs, sample_evaluation_episodes
from pcnet_jax.data.split_files import SplitList
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.evaluation.protocols import EvaluationProtocol


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationSelection:
    """The shot counts, classes and folds to evaluate.

    Attributes:
        shots: the support set sizes, each of which gets a separate result.
        seed: the first seed for sampling episodes.
        folds: the class folds, which are scored separately. If empty, all classes form one group.
        fold_scheme: how classes are assigned to folds; see `folds.get_fold_labels`.
        classes: the names of the classes to evaluate. If empty, all classes are evaluated.
        list_path: a split list of episodes or class names that restricts the images and classes.
    """

    shots: Sequence[int] = (1,)
    seed: int = 0
    folds: Sequence[int] = ()
    fold_scheme: str = "auto"
    classes: Sequence[str] = ()
    list_path: Path | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodePlan:
    """The episodes of an evaluation.

    Attributes:
        episodes: the episodes of each fold; the only key is None if there are no folds. Each episode has support
            images for the largest shot count, and smaller shot counts use a prefix of them.
        left_out: the names of the classes, split list lines and files that are not evaluated, by reason.
    """

    episodes: Mapping[int | None, Sequence[Episode]]
    left_out: Mapping[str, Sequence[str]]

    def list_episodes(self) -> list[Episode]:
        """Returns the episodes of all folds, in order."""
        return [episode for fold_episodes in self.episodes.values() for episode in fold_episodes]


def plan_episodes(dataset: Dataset, protocol: EvaluationProtocol, selection: EvaluationSelection) -> EpisodePlan:
    """Samples the episodes of each selected fold.

    Returns:
        The plan. Classes with too few distinct images for an episode are listed in its `left_out`.

    Raises:
        PcnetError: if all classes of a fold, or any class in `selection.classes`, have too few distinct images.
    """
    shots = max(selection.shots)
    min_image_count = 2 if protocol.with_replacement else shots + 1
    split_list = split_files.read_split_list(dataset, selection.list_path) if selection.list_path else None
    indices_by_label = dataset.group_samples_by_class(protocol.min_pixels)
    if split_list:
        indices_by_label = split_files.group_pairs_by_class(split_list.pairs, indices_by_label)

    episodes = {}
    undersized_classes: list[str] = []
    unsampled_classes: list[str] = []
    for fold, labels in _select_labels_by_fold(dataset, selection, split_list).items():
        candidates = {
            label: indices_by_label[label]
            for label in sorted(labels & indices_by_label.keys())
            if count_distinct_images(dataset.samples, indices_by_label[label], min_image_count) == min_image_count
        }
        undersized_classes += [dataset.classes[label] for label in sorted(labels - candidates.keys())]
        if not candidates or (undersized_classes and selection.classes):
            names = format_truncated_list(undersized_classes) or "any selected class"
            raise PcnetError(
                f"{dataset.name} has too few images of {names}: {shots}-shot episodes need {min_image_count} distinct "
                "images of a class. Reduce --shots, or label more images."
            )
        episodes[fold] = _sample_fold_episodes(dataset, protocol, selection, candidates, split_list)
        sampled_labels = {episode.label for episode in episodes[fold]}
        unsampled_classes += [dataset.classes[label] for label in sorted(candidates.keys() - sampled_labels)]
    left_out = {
        "classes_that_no_episode_reached": unsampled_classes,
        "classes_with_too_few_images": undersized_classes,
        "listed_but_missing": split_list.unmatched_lines if split_list else [],
        "files": dataset.problems,
    }
    return EpisodePlan(episodes=episodes, left_out=left_out)


def _select_labels_by_fold(
    dataset: Dataset, selection: EvaluationSelection, split_list: SplitList | None
) -> dict[int | None, set[int]]:
    if selection.classes:
        labels = set(folds.resolve_class_names(dataset, list(selection.classes), "--classes"))
    elif split_list:
        labels = {label for label, _ in split_list.pairs}
    else:
        labels = set(dataset.group_samples_by_class())
    if not selection.folds:
        return {None: labels}
    return {
        fold: labels.intersection(folds.get_fold_labels(dataset, selection.fold_scheme, fold))
        for fold in selection.folds
    }


def _sample_fold_episodes(
    dataset: Dataset,
    protocol: EvaluationProtocol,
    selection: EvaluationSelection,
    candidates: Mapping[int, Sequence[int]],
    split_list: SplitList | None,
) -> list[Episode]:
    """Samples one fold's episodes for every seed. `candidates` holds the usable sample indices of each label."""
    episode_count = protocol.episodes
    ordered_pairs = None
    if split_list:
        listed_pairs = [(label, index) for label, index in split_list.pairs if index in candidates.get(label, ())]
        if split_list.classes and protocol.whole_classes:
            episode_count = len(listed_pairs)
        # A list of class names is ordered by class, so with fewer episodes than pairs it would omit its last classes.
        # In that case the classes are sampled round-robin, as they are without a list.
        if not split_list.classes or episode_count >= len(listed_pairs):
            ordered_pairs = listed_pairs

    episodes = []
    for seed in range(selection.seed, selection.seed + protocol.seeds):
        episodes += sample_evaluation_episodes(
            dataset,
            interleave_pairs(candidates, seed) if ordered_pairs is None else ordered_pairs,
            candidates,
            shots=max(selection.shots),
            episode_count=episode_count,
            seed=seed,
            random_queries=protocol.random_queries,
            with_replacement=protocol.with_replacement,
            queries_per_support=protocol.queries,
        )
    return episodes
