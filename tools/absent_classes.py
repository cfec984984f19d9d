"""Measures whether predictions depend on the support set, with 1-shot episodes whose class is absent from the query.

python -m tools.absent_classes --data=PATH [--model=DIR]
"""

import argparse

import numpy as np

from pcnet_jax import Segmenter
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import Episode
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation import metrics
from pcnet_jax.evaluation.episode_plan import EvaluationSelection, plan_episodes
from pcnet_jax.evaluation.protocols import EvaluationProtocol
from pcnet_jax.evaluation.runner import QueryResult, run_episodes


def _replace_with_absent_classes(dataset: Dataset, episodes: list[Episode]) -> list[Episode]:
    """Returns episodes with the same queries, each with a random support image of a class that the query lacks."""
    rng = np.random.default_rng(0)
    indices_by_label = dataset.group_samples_by_class()
    negative_episodes = []
    for episode in episodes:
        absent_labels = indices_by_label.keys() - dataset.samples[episode.query].class_areas.keys()
        label = int(rng.choice(sorted(absent_labels)))
        support_index = int(rng.choice(indices_by_label[label]))
        negative_episodes.append(Episode(label, episode.query, (support_index,)))
    return negative_episodes


def _get_mask_and_truth(_: Episode, result: QueryResult) -> tuple[np.ndarray, np.ndarray]:
    return result.mask > 0, result.query.labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model")
    parser.add_argument("--episodes", type=int, default=500)
    arguments = parser.parse_args()

    dataset = load_dataset(arguments.data)
    plan = plan_episodes(dataset, EvaluationProtocol(episodes=arguments.episodes), EvaluationSelection())
    episodes = plan.list_episodes()
    segmenter = Segmenter.load(arguments.model, feature_cache_gb=4)
    outputs = run_episodes(segmenter, dataset, _replace_with_absent_classes(dataset, episodes), _get_mask_and_truth)
    counts, foreground_fractions = [], []
    for episode, (mask, truth) in zip(episodes, outputs, strict=True):
        counts.append(metrics.count_pixels(mask, truth, episode.label))
        foreground_fractions.append(mask.mean())

    class_names = [dataset.classes[episode.label] for episode in episodes]
    miou = metrics.compute_iou_scores(class_names, np.array(counts)).miou
    print(f"Images with over 1% of their pixels marked: {np.mean(np.greater(foreground_fractions, 0.01)):.1%}")
    print(f"mIoU against the class that the query contains: {miou:.1f}")


if __name__ == "__main__":
    main()
