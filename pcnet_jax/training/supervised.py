"""Supervised training: an example is one image, with a target for every class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt, UInt8
from ml_collections import ConfigDict
from PIL import Image

from pcnet_jax.data.dataset import Sample
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.evaluation.fixed_support import FixedSupportTask, evaluate_fixed_support
from pcnet_jax.evaluation.runner import run_queries
from pcnet_jax.models.backbones.base import Architecture, Backbone
from pcnet_jax.models.base import Metrics, Params, SupervisedModel
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training import preview
from pcnet_jax.training.auxiliary_losses import AuxiliaryLoss, build_auxiliary_losses, compute_total_loss
from pcnet_jax.training.dataset_splits import DatasetSplit
from pcnet_jax.training.device_augmentation import augment_view
from pcnet_jax.training.examples import PreparedExample, RawExample
from pcnet_jax.training.frozen_backbone import FrozenBackbone, extract_example_features
from pcnet_jax.training.loaders import ImageLoader
from pcnet_jax.training.step import BATCH_AXES
from pcnet_jax.training.task import ValidationResult


class SupervisedInputs(NamedTuple):
    """The arguments of a supervised model's `__call__`."""

    features: list[Float[Array, "_h _w _c"]]
    image: UInt8[Array, "s s 3"]


def check_supervised_config(config: ConfigDict) -> None:
    """Raises `PcnetError` if `config` has a setting that only a few-shot model supports."""
    validation = config.validation
    if validation.hold_out != "images" or validation.classes:
        raise PcnetError(
            "A supervised model cannot validate on novel classes, so validation.hold_out must be 'images' and "
            f"validation.classes must be empty, got {validation.hold_out!r} and {validation.classes}."
        )
    if config.treatments.category and config.train.accumulate > 1:
        raise PcnetError(
            "With treatments.category, a supervised model computes class centres over the whole batch, so "
            f"train.accumulate must be 0 or 1, got {config.train.accumulate}."
        )


def infer_model_options(model: SupervisedModel, splits: Sequence[DatasetSplit]) -> dict[str, Any]:
    """Returns the options that come from the data: the intensity window, and the classes unless `model` has some."""
    if len(splits) > 1:
        raise PcnetError(
            f"A supervised model trains on one dataset, but data.path lists {len(splits)}. The classes of one dataset "
            "may be unannotated in another."
        )
    (split,) = splits
    labels = tuple(sorted(split.training_indices_by_class))
    names = tuple(split.dataset.classes[label] for label in labels)
    return {"labels": model.labels or labels, "names": model.names or names, "window": split.intensity_window}


def prepare_image(model: SupervisedModel, example: RawExample) -> PreparedExample:
    """Augments an `ImageLoader`'s example on the device, and adds its one-hot target."""
    (image,), (labels,) = example["images"], example["labels"]
    if "augmentation" in example:
        image, labels = augment_view(image, labels, jnp.array(labels.shape), example["augmentation"][0])
    target = jax.nn.one_hot(labels.astype(int) - 1, len(model.labels), axis=0)
    target_valid = (labels != jnp.iinfo(labels.dtype).max).astype(target.dtype)
    return {**example, "images": image[None], "target": target, "target_valid": target_valid}


def build_model_inputs(architecture: Architecture, backbone_params: Params, example: RawExample) -> SupervisedInputs:
    """Extracts an example's features, and removes the view axis."""
    feature_maps = extract_example_features(architecture, backbone_params, example)
    return SupervisedInputs([feature_map[0] for feature_map in feature_maps], example["images"][0])


def compute_image_loss(
    model: SupervisedModel,
    architecture: Architecture,
    params: Params,
    backbone_params: Params,
    example: PreparedExample,
    auxiliary_losses: Sequence[AuxiliaryLoss] = (),
) -> tuple[Float[Array, ""], Metrics]:
    """Returns one image's total loss and metrics. No gradient flows to `backbone_params`."""
    model_inputs = build_model_inputs(architecture, backbone_params, example)
    return compute_total_loss(model, params, model_inputs, example, auxiliary_losses)


def _match_labels_by_name(model: SupervisedModel, split: DatasetSplit) -> dict[int, int]:
    """Maps the model's labels to the dataset's. They can differ when the model is a warm start."""
    base_labels = split.training_indices_by_class.keys()
    label_mapping = {}
    for model_label, name in zip(model.labels, model.names, strict=True):
        for dataset_label in split.dataset.find_labels(name) & base_labels:
            label_mapping[model_label] = dataset_label
    unknown_names = [split.dataset.classes[label] for label in base_labels - label_mapping.values()]
    if unknown_names:
        raise PcnetError(
            f"The init_from model lacks the classes {format_truncated_list(unknown_names)}; add them to data.leave_out."
        )
    return label_mapping


def _build_class_index_table(model: SupervisedModel, label_mapping: Mapping[int, int]) -> UInt[np.ndarray, " labels"]:
    """Returns the lookup table from dataset labels to the class indices of `RawExample.labels`."""
    dtype = np.min_scalar_type(len(model.labels) + 1)
    table = np.zeros(IGNORE_INDEX + 1, dtype)
    for model_label, dataset_label in label_mapping.items():
        table[dataset_label] = 1 + model.labels.index(model_label)
    table[IGNORE_INDEX] = np.iinfo(dtype).max
    return table


class SupervisedTask:
    """The `Task` of a supervised model."""

    def __init__(self, config: ConfigDict, model: SupervisedModel, backbone: Backbone, split: DatasetSplit) -> None:
        self._config = config
        self._split = split
        self.model = model
        self.backbone = FrozenBackbone(config, model, backbone)
        self._auxiliary_losses = build_auxiliary_losses(config, center_axes=BATCH_AXES)
        self.accumulation_steps = config.train.accumulate or 1
        self.trained_classes = sorted(split.base_class_names)
        self._label_mapping = _match_labels_by_name(model, split)
        self.loader = ImageLoader(config, split, _build_class_index_table(model, self._label_mapping))

    def build_model_inputs(self, backbone_params: Params, example: RawExample) -> SupervisedInputs:
        return build_model_inputs(self.backbone.architecture, backbone_params, example)

    def compute_loss(
        self, params: Params, backbone_params: Params, example: RawExample
    ) -> tuple[Float[Array, ""], Metrics]:
        prepared_example = prepare_image(self.model, example)
        return compute_image_loss(
            self.model, self.backbone.architecture, params, backbone_params, prepared_example, self._auxiliary_losses
        )

    def _list_validation_samples(self) -> list[Sample]:
        indices = sorted(set().union(*self._split.validation_queries_by_class.values()))
        return [self._split.dataset.samples[index] for index in indices[: self._config.validation.episodes]]

    def validate(self, params: Params) -> ValidationResult | None:
        """Scores `params` on the held-out images, at their original size."""
        samples = self._list_validation_samples()
        if not samples:
            return None
        segmenter = self.backbone.build_segmenter(params)
        task = FixedSupportTask(segmenter.recall(self._label_mapping), self._label_mapping, samples)
        scores = evaluate_fixed_support(segmenter, task).scores
        return ValidationResult(scores.miou, len(samples), scores.errors)

    def render_preview(self, params: Params) -> Image.Image:
        segmenter = self.backbone.build_segmenter(params)
        samples = self._list_validation_samples()
        stride = math.ceil(len(samples) / preview.COLUMN_COUNT)
        columns = run_queries(
            segmenter,
            segmenter.recall(self._label_mapping),
            samples[::stride],
            lambda _, result: preview.render_column(result, self._label_mapping),
        )
        return preview.join_columns(columns)
