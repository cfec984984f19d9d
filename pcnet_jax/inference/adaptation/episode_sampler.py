"""Samples fine-tuning episodes from a support set: each example is a query for a support from the other folds."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pcnet_jax.data.transforms import build_host_mask_pyramid
from pcnet_jax.inference.adaptation import cross_validation
from pcnet_jax.inference.adaptation.cross_validation import FOLD_COUNT, ExampleSummary
from pcnet_jax.inference.adaptation.fine_tuning import AdaptationEpisode, AdaptationInputs
from pcnet_jax.inference.crop_encoder import CropEncoder, PredictionPass, SupportCrop
from pcnet_jax.inference.network import Features
from pcnet_jax.inference.support_set import ExampleReader, SupportExample
from pcnet_jax.models.base import Model, ShotFeatures, SupportFeatures
from pcnet_jax.runtime.prefetch import prefetch_map
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap

_MAX_POSITIVE_SHOTS = 5
_MAX_NEGATIVE_SHOTS = 10
_MAX_NEGATIVE_QUERIES = 3
_THREAD_COUNT = 2


class _EpisodeGroup(NamedTuple):
    """Episodes that share a class and a support. The indices refer to the support set's examples."""

    label: int
    support_indices: list[int]
    query_indices: list[int]


class AdaptationEpisodeSampler:
    """Samples episodes at the scale of `crop_encoder`.

    An episode's support has one class and a limited number of shots, so its cost is independent of the support set's
    size. `can_mirror` allows horizontal flips as data augmentation.
    """

    def __init__(
        self,
        crop_encoder: CropEncoder,
        example_readers: Sequence[ExampleReader],
        summaries: Sequence[ExampleSummary],
        can_mirror: bool,
    ) -> None:
        self._crop_encoder = crop_encoder
        self._example_readers = example_readers
        self._summaries = summaries
        self._can_mirror = can_mirror
        self._folds = cross_validation.assign_folds(summaries)
        self._get_shots = functools.lru_cache(_MAX_POSITIVE_SHOTS + _MAX_NEGATIVE_SHOTS + 1)(self._encode_shots)

    def sample_episodes(
        self, labels: Sequence[int], episode_count: int, max_crops_per_query: int
    ) -> list[AdaptationEpisode]:
        """Samples episodes round-robin over classes and folds, until there are `episode_count` or no more.

        Args:
            labels: the classes of this scale.
            episode_count: the target, which the last group of episodes may exceed.
            max_crops_per_query: limits the crops of a positive query, including augmented ones. A negative has one.
        """
        rounds = itertools.zip_longest(*map(self._plan_groups, labels))
        groups = [group for groups_in_round in rounds for group in groups_in_round if group]
        # With many classes, one crop of each is more useful than several crops of a few.
        crops_per_query = int(np.clip(episode_count // max(1, len(groups)), 1, max_crops_per_query))
        pass_count = 2 if self._crop_encoder.scale.refine else 1
        crops_per_query = max(crops_per_query, pass_count)

        selected_groups, planned_count = [], 0
        for group in groups:
            if planned_count >= episode_count:
                break
            selected_groups.append(group)
            planned_count += sum(
                self._count_crops(index, group.label, crops_per_query) for index in group.query_indices
            )
        device = jax.default_device.value

        def build_on_device(group: _EpisodeGroup) -> list[AdaptationEpisode]:
            with jax.default_device(device):
                return list(self._build_episodes(group, crops_per_query))

        futures = prefetch_map(build_on_device, selected_groups, _THREAD_COUNT)
        return [episode for future in futures for episode in future.result()]

    def _count_crops(self, query_index: int, label: int, crops_per_query: int) -> int:
        return crops_per_query if label in self._summaries[query_index].present_labels else 1

    def _plan_groups(self, label: int) -> Iterator[_EpisodeGroup]:
        """Yields a class's groups in rounds over the folds. A group has up to one positive query and some negatives."""
        annotated, negatives = cross_validation.split_positives_and_negatives(self._summaries)
        positives = [index for index in annotated if label in self._summaries[index].present_labels]
        other_classes = [index for index in annotated if index not in positives]
        # Odd labels visit the folds in a rotated order, so that classes do not all start at the same fold.
        fold_order = np.roll(range(FOLD_COUNT), label % 2).tolist()
        for round_index, offset in enumerate(range(0, len(positives), FOLD_COUNT)):
            for fold in fold_order:
                held_out_positives, positive_shots = self._split_by_fold(positives, fold)
                held_out_negatives, negative_shots = self._split_by_fold(negatives, fold)
                if not held_out_negatives:  # An example of another class is a negative for this one.
                    held_out_others, _ = self._split_by_fold(other_classes, fold)
                    held_out_negatives = held_out_others[:1]
                negative_queries = held_out_negatives[round_index * _MAX_NEGATIVE_QUERIES :][:_MAX_NEGATIVE_QUERIES]
                query_indices = held_out_positives[round_index : round_index + 1] + negative_queries
                if positive_shots and query_indices:
                    rotated_shots = np.roll(positive_shots, -offset).tolist()
                    support_indices = rotated_shots[:_MAX_POSITIVE_SHOTS] + negative_shots[:_MAX_NEGATIVE_SHOTS]
                    yield _EpisodeGroup(label, support_indices, query_indices)

    def _split_by_fold(self, indices: Sequence[int], fold: int) -> tuple[list[int], list[int]]:
        """Returns the indices that are in `fold`, and the others."""
        inside = [index for index in indices if self._folds[index] == fold]
        outside = [index for index in indices if self._folds[index] != fold]
        return inside, outside

    def _select_crops(self, index: int, example: SupportExample, label: int) -> list[SupportCrop]:
        """Returns the example's first crop for each prediction pass."""
        first_crops: dict[PredictionPass, SupportCrop] = {}
        for crop in self._crop_encoder.select_crops(index, example, [label]):
            first_crops.setdefault(crop.prediction_pass, crop)
        return list(first_crops.values())

    def _encode_shots(self, index: int, label: int) -> list[ShotFeatures]:
        """Returns the example's shot for each prediction pass."""
        example = self._example_readers[index]()
        crops = self._select_crops(index, example, label)
        return [self._crop_encoder.encode_crop(example, crop, label) for crop in crops]

    def _build_episodes(self, group: _EpisodeGroup, crops_per_query: int) -> Iterator[AdaptationEpisode]:
        """Yields the episodes of each query: its crop for each prediction pass, and then augmented copies of those."""
        label = group.label
        shots_by_pass = zip(*(self._get_shots(index, label) for index in group.support_indices), strict=True)
        supports = [self._crop_encoder.aggregate_shots(shots) for shots in shots_by_pass]
        for index in group.query_indices:
            example = self._example_readers[index]()
            crops = self._select_crops(index, example, label)
            half = cross_validation.get_half(self._folds[index])
            rng = np.random.default_rng([int(self._summaries[index].image_hash[:8] or "0", 16), label])
            for crop_number in range(self._count_crops(index, label, crops_per_query)):
                copy_number, pass_index = divmod(crop_number, len(crops))
                crop = crops[pass_index]
                if copy_number:
                    box = _sample_inner_box(crop.box, example.labels, label, rng)
                    crop = crop._replace(box=box, mirrored=self._can_mirror and copy_number % 2 == 1)
                yield AdaptationEpisode(label, half, self._build_inputs(example, crop, label, supports[pass_index]))

    def _build_inputs(
        self, example: SupportExample, crop: SupportCrop, label: int, support: SupportFeatures
    ) -> AdaptationInputs:
        module = self._crop_encoder.module
        features = self._crop_encoder.extract_features(example, crop)
        output_size = module.get_output_size(self._crop_encoder.input_size)
        (mask,), (valid,) = build_host_mask_pyramid(
            [example.crop_labels(crop.box, crop.mirrored)], [label], [output_size]
        )
        return AdaptationInputs(_compute_correlation_features(module, features, support), mask[..., 0], valid[0])


@functools.partial(jax.jit, static_argnums=0)
def _compute_correlation_features(model: Model, query: Features, support: SupportFeatures) -> Any:
    return model.apply({}, query.maps, query.image, support, method="compute_correlation_features")


def _sample_inner_box(box: Box, label_map: LabelMap, label: int, rng: np.random.Generator) -> Box:
    """Returns a random box inside `box`, with about 60% to 95% of its sides, around a random pixel of `label`."""
    side_ratios = rng.uniform(0.6, 0.95) * np.exp(rng.uniform(-0.05, 0.05, 2))
    shape = np.maximum(1, np.multiply(box.shape, side_ratios)).astype(int)
    class_pixels = np.argwhere(label_map[box.slices] == label)
    anchor_yx = rng.choice(class_pixels) if len(class_pixels) else np.divide(box.shape, 2)
    corner_yx = np.clip(anchor_yx - shape * rng.uniform(0.2, 0.8, 2), 0, np.subtract(box.shape, shape)).astype(int)
    return Box(*corner_yx.tolist(), *shape.tolist()).offset_by(box)
