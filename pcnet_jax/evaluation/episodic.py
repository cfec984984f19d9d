"""Episodic evaluation: each query is segmented for one class, from a sampled support set."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import Episode
from pcnet_jax.evaluation import metrics
from pcnet_jax.evaluation.episode_plan import EpisodePlan
from pcnet_jax.evaluation.metrics import IouScores, PixelCounts
from pcnet_jax.evaluation.runner import QueryResult, map_with_progress, run_episodes
from pcnet_jax.inference.segmenter import Segmenter


class FoldResult(NamedTuple):
    """The scores of one fold. `miou_interval` is the 95% confidence interval, or None with too few query images."""

    fold: int | None
    episode_count: int
    scores: IouScores
    miou_interval: list[float] | None

    def to_json(self) -> dict[str, Any]:
        return {
            "fold": self.fold,
            "episodes": self.episode_count,
            "miou_interval": self.miou_interval,
            **self.scores._asdict(),
        }


class EpisodicResult(NamedTuple):
    """The scores for one shot count.

    Attributes:
        shots: the support set size.
        scores: the mean of the folds' scores.
        miou_interval: the 95% confidence interval, or None if any fold has too few query images.
        folds: the scores of each fold; empty if no folds were selected.
    """

    shots: int
    scores: IouScores
    miou_interval: list[float] | None
    folds: list[FoldResult]

    def to_json(self) -> dict[str, Any]:
        return {
            "shots": self.shots,
            "miou": self.scores.miou,
            "miou_interval": self.miou_interval,
            "fb_iou": self.scores.fb_iou,
            "class_iou": self.scores.class_iou,
            "folds": [fold.to_json() for fold in self.folds],
        }


def count_episode_pixels(
    segmenter: Segmenter, dataset: Dataset, episodes: Sequence[Episode], network_size: bool = False
) -> list[PixelCounts]:
    """Runs the episodes, distributed over all hosts, and returns the pixel counts of each in order.

    Pixels are counted at the network's input size if `network_size` is set, and otherwise at the query's original size.
    """

    def count_query_pixels(episode: Episode, result: QueryResult) -> PixelCounts:
        return metrics.count_pixels(result.mask == episode.label, result.query.labels, episode.label)

    def run_shard(shard: Sequence[Episode]) -> Iterator[PixelCounts]:
        return run_episodes(segmenter, dataset, shard, count_query_pixels, network_size)

    # A small dataset has far fewer distinct episodes than a protocol samples, so each runs only once.
    distinct_episodes = list(dict.fromkeys(episodes))
    counts = dict(zip(distinct_episodes, map_with_progress(run_shard, distinct_episodes, "episode"), strict=True))
    return [PixelCounts(*counts[episode]) for episode in episodes]


def evaluate_episodes(
    segmenter: Segmenter, dataset: Dataset, plan: EpisodePlan, *, shots: int, network_size: bool
) -> EpisodicResult:
    """Runs the plan's episodes with their first `shots` support images, and scores each fold and their mean."""
    fold_results = []
    fold_replicates = []
    for fold, planned_episodes in plan.episodes.items():
        episodes = [episode._replace(supports=episode.supports[:shots]) for episode in planned_episodes]
        counts = np.array(count_episode_pixels(segmenter, dataset, episodes, network_size))
        class_names = [dataset.classes[episode.label] for episode in episodes]
        query_indices = [episode.query for episode in episodes]
        replicates = metrics.bootstrap_miou(class_names, query_indices, counts)
        fold_interval = None
        if metrics.can_estimate_interval(class_names, query_indices):
            fold_interval = metrics.compute_confidence_interval(replicates)
        fold_scores = metrics.compute_iou_scores(class_names, counts)
        fold_results.append(FoldResult(fold, len(episodes), fold_scores, fold_interval))
        fold_replicates.append(replicates)

    mean_scores = IouScores(
        miou=float(np.mean([result.scores.miou for result in fold_results])),
        fb_iou=float(np.mean([result.scores.fb_iou for result in fold_results])),
        class_iou={name: iou for result in fold_results for name, iou in result.scores.class_iou.items()},
    )
    interval = None
    if all(result.miou_interval for result in fold_results):
        interval = metrics.compute_confidence_interval(np.mean(fold_replicates, axis=0))
    return EpisodicResult(shots, mean_scores, interval, [result for result in fold_results if result.fold is not None])
