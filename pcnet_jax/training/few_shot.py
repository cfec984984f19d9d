"""Episodic training of a few-shot model on a frozen backbone."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8
from ml_collections import ConfigDict
from PIL import Image

from pcnet_jax.data.episodes import Episode, interleave_pairs, sample_evaluation_episodes
from pcnet_jax.evaluation.episodic import count_episode_pixels
from pcnet_jax.evaluation.fixed_support import FixedSupportTask, evaluate_fixed_support
from pcnet_jax.evaluation.metrics import DetectionErrors, PixelCounts, compute_iou_scores
from pcnet_jax.evaluation.runner import run_episodes
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.models.backbones.base import Architecture, Backbone
from pcnet_jax.models.base import FewShotModel, Metrics, Params, Shots
from pcnet_jax.models.mask_pyramid import PackedMask, build_mask_pyramid
from pcnet_jax.training import preview
from pcnet_jax.training.auxiliary_losses import AuxiliaryLoss, build_auxiliary_losses, compute_total_loss
from pcnet_jax.training.dataset_splits import DatasetSplit
from pcnet_jax.training.device_augmentation import augment_view
from pcnet_jax.training.examples import PreparedEpisode, RawExample
from pcnet_jax.training.frozen_backbone import FrozenBackbone, extract_example_features
from pcnet_jax.training.loaders import EpisodeLoader
from pcnet_jax.training.step import get_default_accumulation_steps
from pcnet_jax.training.task import ValidationResult


class FewShotInputs(NamedTuple):
    """The arguments of `FewShotModel.__call__`."""

    shots: Shots
    query_features: list[Float[Array, "_h _w _c"]]
    query_image: UInt8[Array, "s s 3"]


def prepare_episode(model: FewShotModel, example: RawExample) -> PreparedEpisode:
    """Augments an `EpisodeLoader`'s example on the device, and adds the support's mask pyramid and the target."""
    images = example["images"]
    coverage, size_hw = example["labels"]
    if "augmentation" in example:
        images, coverage = jax.vmap(augment_view)(images, coverage, size_hw, example["augmentation"])
    image_size = images.shape[1]
    mask_sizes = model.get_mask_sizes(image_size)
    query_mask, support_masks = PackedMask(coverage[0], size_hw[0]), PackedMask(coverage[1:], size_hw[1:])
    masks, valid = jax.vmap(lambda mask: build_mask_pyramid(mask, mask_sizes))(support_masks)
    (target,), (target_valid,) = build_mask_pyramid(query_mask, [model.get_output_size(image_size)])
    return {
        **example,
        "images": images,
        "masks": masks,
        "valid": valid,
        "target": target.transpose(2, 0, 1),
        "target_valid": target_valid,
    }


def build_model_inputs(architecture: Architecture, backbone_params: Params, episode: PreparedEpisode) -> FewShotInputs:
    """Extracts an episode's features, and separates the query (view 0) from the support images."""
    images = episode["images"]
    feature_maps = extract_example_features(architecture, backbone_params, episode)
    support_features = [feature_map[1:] for feature_map in feature_maps]
    shots = Shots(features=support_features, images=images[1:], masks=episode["masks"], valid=episode["valid"])
    return FewShotInputs(shots, [feature_map[0] for feature_map in feature_maps], images[0])


def compute_episode_loss(
    model: FewShotModel,
    architecture: Architecture,
    params: Params,
    backbone_params: Params,
    episode: PreparedEpisode,
    auxiliary_losses: Sequence[AuxiliaryLoss] = (),
) -> tuple[Float[Array, ""], Metrics]:
    """Returns one episode's total loss and metrics. No gradient flows to `backbone_params`."""
    model_inputs = build_model_inputs(architecture, backbone_params, episode)
    return compute_total_loss(model, params, model_inputs, episode, auxiliary_losses)


def _sample_validation_episodes(split: DatasetSplit, episode_count: int) -> list[Episode]:
    """Returns 1-shot episodes, which are the same in every call."""
    pairs = interleave_pairs(split.validation_queries_by_class, seed=0)
    return sample_evaluation_episodes(
        split.dataset, pairs, split.validation_supports_by_class, shots=1, episode_count=episode_count, seed=0
    )


def _build_fixed_support_task(segmenter: Segmenter, split: DatasetSplit, validation: ConfigDict) -> FixedSupportTask:
    """Encodes `validation.shots` training images of each class, and selects up to `validation.episodes` queries."""
    rng = np.random.default_rng(0)
    samples = split.dataset.samples
    support_indices: set[int] = set()
    for label in split.validation_queries_by_class:
        class_indices = split.training_indices_by_class[label]
        # An image that was selected for another class counts for this class too.
        missing_count = max(0, validation.shots - len(support_indices.intersection(class_indices)))
        candidates = [index for index in rng.permutation(class_indices).tolist() if index not in support_indices]
        support_indices.update(candidates[:missing_count])
    support = segmenter.encode_examples(
        [functools.partial(segmenter.read_example, samples[index]) for index in sorted(support_indices)],
        {label: split.dataset.classes[label] for label in split.validation_queries_by_class},
    )
    queries = [samples[index] for index in rng.permutation(split.validation_indices)[: validation.episodes]]
    return FixedSupportTask(support, {label: label for label in support.classes}, queries)


class FewShotTask:
    """The `Task` of a few-shot model: an example is an episode of one base class."""

    def __init__(
        self, config: ConfigDict, model: FewShotModel, backbone: Backbone, splits: Sequence[DatasetSplit]
    ) -> None:
        self._config = config
        self.model = model
        self.backbone = FrozenBackbone(config, model, backbone)
        self._validation_splits = [split for split in splits if split.validation_queries_by_class]
        self._auxiliary_losses = build_auxiliary_losses(config)
        self.loader = EpisodeLoader(config, splits)
        self.accumulation_steps = config.train.accumulate or get_default_accumulation_steps(config.train.batch_size)
        self.trained_classes = sorted({name for split in splits for name in split.base_class_names})

    def build_model_inputs(self, backbone_params: Params, example: RawExample) -> FewShotInputs:
        return build_model_inputs(self.backbone.architecture, backbone_params, prepare_episode(self.model, example))

    def compute_loss(
        self, params: Params, backbone_params: Params, example: RawExample
    ) -> tuple[Float[Array, ""], Metrics]:
        episode = prepare_episode(self.model, example)
        return compute_episode_loss(
            self.model, self.backbone.architecture, params, backbone_params, episode, self._auxiliary_losses
        )

    def validate(self, params: Params) -> ValidationResult | None:
        """Scores `params` at the images' original size, on the same images in every call."""
        segmenter = self.backbone.build_segmenter(params)
        splits = self._validation_splits
        if self._config.validation.shots and splits and all(split.validation_indices for split in splits):
            return self._validate_with_fixed_support(segmenter)
        return self._validate_on_episodes(segmenter)

    def _validate_on_episodes(self, segmenter: Segmenter) -> ValidationResult | None:
        """Scores 1-shot episodes, which are divided among the datasets in proportion to their validation classes."""
        total_class_count = sum(len(split.validation_queries_by_class) for split in self._validation_splits)
        class_names: list[str] = []
        pixel_counts: list[PixelCounts] = []
        for split in self._validation_splits:
            class_count = len(split.validation_queries_by_class)
            episode_count = math.ceil(self._config.validation.episodes * class_count / total_class_count)
            episodes = _sample_validation_episodes(split, episode_count)
            class_names += [split.dataset.get_qualified_name(episode.label) for episode in episodes]
            pixel_counts += count_episode_pixels(segmenter, split.dataset, episodes)
        if not pixel_counts:
            return None
        return ValidationResult(compute_iou_scores(class_names, np.array(pixel_counts)).miou)

    def _validate_with_fixed_support(self, segmenter: Segmenter) -> ValidationResult:
        """Scores every class in every held-out image, with one support set for each dataset, as in `pcnet segment`."""
        class_ious: list[float] = []
        errors_by_dataset: list[DetectionErrors] = []
        image_count = 0
        for split in self._validation_splits:
            task = _build_fixed_support_task(segmenter, split, self._config.validation)
            scores = evaluate_fixed_support(segmenter, task).scores
            class_ious += scores.class_iou.values()
            errors_by_dataset.append(scores.errors)
            image_count += len(task.queries)
        miou = float(np.mean(class_ious)) if class_ious else 100.0
        total_errors = DetectionErrors(*np.sum(errors_by_dataset, axis=0).tolist())
        return ValidationResult(miou, image_count, total_errors)

    def render_preview(self, params: Params) -> Image.Image:
        split = self._validation_splits[0]
        columns = run_episodes(
            self.backbone.build_segmenter(params),
            split.dataset,
            _sample_validation_episodes(split, preview.COLUMN_COUNT),
            lambda episode, result: preview.render_column(result, {episode.label: episode.label}),
        )
        return preview.join_columns(columns)
