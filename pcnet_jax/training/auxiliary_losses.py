"""The losses that are added to a model's main loss: Model Doctor's treatments, and those that a recipe registers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.models import treatments
from pcnet_jax.models.base import Metrics, Model, Params, Prediction
from pcnet_jax.models.losses import EXTRA_LOSSES, prepend_background_logit
from pcnet_jax.models.ops.precision import resolve_compute_dtype, use_full_precision_for
from pcnet_jax.training.examples import PreparedExample


class AuxiliaryLoss(NamedTuple):
    """A weighted term of the total loss. Its unweighted value is logged under `name`."""

    name: str
    weight: float
    loss_fn: Callable[[Params, Prediction, PreparedExample], Float[Array, ""]]


def _compute_category_loss(
    center_axes: tuple[str, ...], _params: Params, prediction: Prediction, example: PreparedExample
) -> Float[Array, ""]:
    deep_features = prediction.intermediates["deep"][0]
    class_count = len(prediction.logits)
    predicted_labels = prepend_background_logit(prediction.logits).argmax(axis=0)
    predicted_masks = jax.nn.one_hot(predicted_labels - 1, class_count, axis=0)
    cell_labels = treatments.downsample_by_majority(
        example["target"], predicted_masks, example["target_valid"], deep_features.shape[:2]
    )
    return treatments.compute_category_loss(deep_features, *cell_labels, 1 + class_count, center_axes)


def _compute_boundary_loss(
    dtype: DTypeLike, params: Params, prediction: Prediction, example: PreparedExample
) -> Float[Array, ""]:
    valid = example["target_valid"]
    assignment_logits: Any = treatments.SuperpixelBranch(dtype).apply(
        {"params": params[treatments.SUPERPIXEL_BRANCH_NAME]}, prediction.intermediates["shallow"], valid.shape
    )
    foreground = jnp.clip(example["target"] / jnp.maximum(valid, 1e-6), 0, 1).transpose(1, 2, 0)
    background = 1 - foreground.sum(axis=-1, keepdims=True)
    soft_labels = jnp.concatenate([background, foreground], axis=-1)
    return treatments.compute_superpixel_loss(assignment_logits, soft_labels, valid)


def _compute_registered_loss(
    name: str, loss_index: int, _params: Params, prediction: Prediction, example: PreparedExample
) -> Float[Array, ""]:
    key = jax.random.fold_in(jax.random.key(example["seed"]), loss_index)
    return EXTRA_LOSSES[name](prediction, example["target"], example["target_valid"], key)


def build_auxiliary_losses(config: ConfigDict, center_axes: tuple[str, ...] = ()) -> list[AuxiliaryLoss]:
    """Returns the losses that have a non-zero weight in `treatments` or `train.extra_losses`.

    Args:
        config: the run's config.
        center_axes: the named batch axes over which the category loss averages its class centers. By default each
            example has separate centers, because the foreground is a different class in each episode.
    """
    registered_weights = sorted(config.train.extra_losses.items())
    unknown_names = [name for name, _ in registered_weights if name not in EXTRA_LOSSES]
    if unknown_names:
        raise PcnetError(
            f"train.extra_losses has {format_truncated_list(unknown_names)}; call register_loss in the recipe first."
        )
    for name, weight in config.treatments.items():
        if weight < 0:
            raise PcnetError(f"treatments.{name} must be >= 0, got {weight}.")

    dtype = resolve_compute_dtype(config.precision)
    losses = [
        AuxiliaryLoss("category", config.treatments.category, functools.partial(_compute_category_loss, center_axes)),
        AuxiliaryLoss("boundary", config.treatments.boundary, functools.partial(_compute_boundary_loss, dtype)),
    ]
    for index, (name, weight) in enumerate(registered_weights):
        losses.append(AuxiliaryLoss(f"extra_{name}", weight, functools.partial(_compute_registered_loss, name, index)))
    return [loss for loss in losses if loss.weight]


def compute_total_loss(
    model: Model,
    params: Params,
    model_inputs: Sequence[Any],
    example: PreparedExample,
    auxiliary_losses: Sequence[AuxiliaryLoss],
) -> tuple[Float[Array, ""], Metrics]:
    """Runs the model on one example, and returns its main loss plus the weighted auxiliary losses, and the metrics."""
    prediction: Any = model.apply({"params": params}, *model_inputs)
    loss, metrics = model.compute_loss(prediction, example["target"], example["target_valid"])
    for name, weight, loss_fn in auxiliary_losses:
        with use_full_precision_for(model.dtype):
            metrics[name] = loss_fn(params, prediction, example)
        loss += weight * metrics[name]
    return loss, metrics
