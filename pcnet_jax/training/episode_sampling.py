"""Samples training episodes, each as a pure function of the seed, the step and its index in the global batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from pcnet_jax.data.episodes import sample_supports
from pcnet_jax.errors import PcnetError
from pcnet_jax.training.dataset_splits import DatasetSplit
from pcnet_jax.training.view_sampling import TrainingView, ViewSampler

_MAX_NEGATIVE_ATTEMPTS = 8


class TrainingEpisode(NamedTuple):
    """The views of one episode. `label` is its class in their label maps."""

    label: int
    query: TrainingView
    supports: list[TrainingView]


class _BaseClass(NamedTuple):
    dataset_index: int
    label: int


class _ClassDistribution(NamedTuple):
    classes: list[_BaseClass]
    probabilities: Float[np.ndarray, " classes"]


def _build_class_distribution(splits: Sequence[DatasetSplit], shot_count: int) -> _ClassDistribution:
    """Returns the sampling probability of each base class that has more than `shot_count` training images.

    Within a dataset, it is proportional to the square root of the class's image count. This is a compromise between
    favouring common classes and overfitting to rare ones.
    """
    classes, weights = [], []
    for dataset_index, split in enumerate(splits):
        class_weights = {
            label: len(indices) ** 0.5
            for label, indices in split.training_indices_by_class.items()
            if len(indices) > shot_count
        }
        total_weight = sum(class_weights.values())
        for label, weight in class_weights.items():
            classes.append(_BaseClass(dataset_index, label))
            weights.append(split.sampling_weight * weight / total_weight)
    if not classes:
        raise PcnetError(
            f"train.shots includes {shot_count}, but no class has the {shot_count + 1} training images that this "
            "needs; label more images, or lower train.shots."
        )
    return _ClassDistribution(classes, np.array(weights) / sum(weights))


class EpisodeSampler:
    """Samples episodes from the base classes of all datasets.

    Stored runs resume with the same episodes only if the order of the calls to the random generator does not change.
    """

    def __init__(self, splits: Sequence[DatasetSplit], config: ConfigDict) -> None:
        self._splits = splits
        self._config = config
        self._class_distributions = {count: _build_class_distribution(splits, count) for count in config.train.shots}
        self.view_sampler = ViewSampler(splits, config)

    def sample_episode(self, step: int, example_index: int) -> TrainingEpisode:
        """Returns the episode at `example_index` in the global batch of `step`.

        With probability `data.negative_share`, some support images after the first are negatives: images without the
        class. With probability `data.absent_share`, the query is a negative.
        """
        data_config, shot_counts = self._config.data, self._config.train.shots
        # A batch is one array, so all episodes of a step have the same number of shots.
        shot_count = shot_counts[step % len(shot_counts)]
        rng = np.random.default_rng([self._config.seed, step, example_index])
        classes, probabilities = self._class_distributions[shot_count]
        dataset_index, label = classes[rng.choice(len(classes), p=probabilities)]
        split = self._splits[dataset_index]

        class_indices = split.training_indices_by_class[label]
        query_index = class_indices[int(rng.integers(len(class_indices)))]
        distinct_indices = sample_supports(split.dataset.samples, class_indices, query_index, shot_count, rng)
        # Duplicates of an image are excluded, which can leave too few support images. They are then repeated.
        support_indices = np.resize(distinct_indices, shot_count).tolist()
        supports = [
            self.view_sampler.sample_view_of_class(dataset_index, index, label, rng) for index in support_indices
        ]

        if data_config.negative_share and shot_count > 1 and rng.random() < data_config.negative_share:
            positive_count = int(rng.integers(1, shot_count))
            for shot_index in range(positive_count, shot_count):
                supports[shot_index] = self._sample_negative(dataset_index, label, rng) or supports[shot_index]

        if rng.random() < data_config.absent_share:
            negative = self._sample_negative(dataset_index, label, rng)
            if negative and not any(np.array_equal(negative.pixels, support.pixels) for support in supports):
                return TrainingEpisode(label, negative, supports)
        query = self.view_sampler.sample_view_of_class(dataset_index, query_index, label, rng)
        return TrainingEpisode(label, query, supports)

    def _sample_negative(self, dataset_index: int, label: int, rng: np.random.Generator) -> TrainingView | None:
        """Returns a view of an image without the class, or None if rejection sampling finds no such image.

        With probability `data.near_share` it is a hard negative: it contains a class that co-occurs with `label`, so
        its scene is similar.
        """
        split = self._splits[dataset_index]
        samples = split.dataset.samples
        candidate_indices = split.training_indices
        hard_negative_probability = self._config.data.near_share
        if hard_negative_probability and rng.random() < hard_negative_probability:
            co_occurring_labels = [
                other_label
                for index in split.training_indices_by_class[label]
                for other_label in samples[index].class_areas
                if other_label != label
            ]
            co_occurring_label = int(rng.choice(co_occurring_labels or [label]))
            candidate_indices = split.training_indices_by_class.get(co_occurring_label, candidate_indices)
        for position in rng.integers(len(candidate_indices), size=_MAX_NEGATIVE_ATTEMPTS).tolist():
            sample_index = candidate_indices[position]
            if label not in samples[sample_index].class_areas:
                return self.view_sampler.sample_view(dataset_index, sample_index, rng)
        return None
