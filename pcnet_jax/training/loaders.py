"""Builds training batches of uint8 images and labels on the host. Loaders can be pickled, for worker processes."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import UInt
from ml_collections import ConfigDict

from pcnet_jax.data.transforms import resize_label_map
from pcnet_jax.models.mask_pyramid import PackedMask, pack_mask
from pcnet_jax.training.dataset_splits import DatasetSplit
from pcnet_jax.training.episode_sampling import EpisodeSampler
from pcnet_jax.training.examples import RawBatch
from pcnet_jax.training.view_sampling import TrainingView, ViewSampler


class _LoadedView(NamedTuple):
    """A view, and its labels in the fixed-shape form of `RawExample.labels`."""

    view: TrainingView
    packed_labels: PackedMask | np.ndarray


def stack_trees(trees: Sequence[Any]) -> Any:
    """Stacks the corresponding leaves of pytrees along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class BatchLoader(abc.ABC):
    """Loads examples as a pure function of the seed, the step and the example's index in the global batch.

    A resumed run therefore needs no iterator state, and batches do not depend on the number of hosts or workers.
    """

    def __init__(self, config: ConfigDict, view_sampler: ViewSampler) -> None:
        self.view_sampler = view_sampler
        self._seed = config.seed
        self._image_size = config.image_size

    @abc.abstractmethod
    def _sample_example(self, step: int, example_index: int) -> list[_LoadedView]:
        """Returns the views of one example."""

    def load_batch(self, step: int, example_indices: range) -> RawBatch:
        """Returns the examples at `example_indices` of the global batch of `step`."""
        loaded_views = [view for index in example_indices for view in self._sample_example(step, index)]

        def stack_views(values: Sequence[Any]) -> Any:
            """Stacks one pytree for each view into leaves of shape (examples, views, ...)."""
            return jax.tree.map(
                lambda leaf: leaf.reshape(len(example_indices), -1, *leaf.shape[1:]), stack_trees(values)
            )

        batch: RawBatch = {
            "images": stack_views([loaded.view.pixels for loaded in loaded_views]),
            "labels": stack_views([loaded.packed_labels for loaded in loaded_views]),
            "seed": np.array([self._generate_loss_seed(step, index) for index in example_indices]),
        }
        if self.view_sampler.has_fresh_augmentation:
            parameters = [np.array(loaded.view.augmentation, np.float32) for loaded in loaded_views]
            batch["augmentation"] = stack_views(parameters)
        return batch

    def _generate_loss_seed(self, step: int, example_index: int) -> np.uint32:
        # The spawn key makes this seed independent of the random stream that samples the example.
        return np.random.SeedSequence([self._seed, step, example_index], spawn_key=[1]).generate_state(1)[0]


class EpisodeLoader(BatchLoader):
    """Loads episodes: the query and then the support images, each with a `PackedMask` of the episode's class."""

    def __init__(self, config: ConfigDict, splits: Sequence[DatasetSplit]) -> None:
        self._episode_sampler = EpisodeSampler(splits, config)
        super().__init__(config, self._episode_sampler.view_sampler)

    def _sample_example(self, step: int, example_index: int) -> list[_LoadedView]:
        episode = self._episode_sampler.sample_episode(step, example_index)
        views = [episode.query, *episode.supports]
        return [_LoadedView(view, pack_mask(view.labels, [episode.label], self._image_size)) for view in views]


class ImageLoader(BatchLoader):
    """Loads single views. Their labels are resized to the image, and converted with `class_index_table`."""

    def __init__(self, config: ConfigDict, split: DatasetSplit, class_index_table: UInt[np.ndarray, " labels"]) -> None:
        super().__init__(config, ViewSampler([split], config))
        self._sample_indices = split.training_indices
        self._class_index_table = class_index_table

    def _sample_example(self, step: int, example_index: int) -> list[_LoadedView]:
        rng = np.random.default_rng([self._seed, step, example_index])
        sample_index = self._sample_indices[int(rng.integers(len(self._sample_indices)))]
        view = self.view_sampler.sample_view(0, sample_index, rng)
        return [_LoadedView(view, self._class_index_table[resize_label_map(view.labels, self._image_size)])]
