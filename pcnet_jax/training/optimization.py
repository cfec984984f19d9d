"""Builds the Optax optimizer and learning rate schedule from the `optimizer` group of a config."""

import functools
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from pcnet_jax.models.base import Params

_MIN_MUON_OUTPUT_CHANNELS = 8


def build_learning_rate_schedule(optimizer_config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Returns a linear warm-up of at most half the run, followed by a cosine decay or a constant rate."""
    peak_rate = optimizer_config.learning_rate
    warmup_steps = min(optimizer_config.warmup_steps, total_steps // 2)
    if optimizer_config.schedule == "cosine":
        main_schedule = optax.cosine_decay_schedule(peak_rate, total_steps - warmup_steps)
    else:
        main_schedule = optax.constant_schedule(peak_rate)
    if not warmup_steps:
        return main_schedule
    warmup_schedule = optax.linear_schedule(peak_rate / (warmup_steps + 1), peak_rate, warmup_steps)
    return optax.join_schedules([warmup_schedule, main_schedule], [warmup_steps])


def _get_muon_dimension_numbers(params: Params) -> Any:
    """Assigns hidden layers' kernels to Muon. Biases and narrow output layers get None, which selects Adam."""

    def get_dimension_numbers(leaf: Any) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2 or leaf.shape[-1] < _MIN_MUON_OUTPUT_CHANNELS:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map(get_dimension_numbers, params)


def _build_slow_layer_mask(optimizer_config: ConfigDict, params: Params) -> Any:
    """Returns a tree that is True where a component of the parameter's path has a prefix in `slow_layers`."""
    prefixes = tuple(optimizer_config.slow_layers)
    return jax.tree.map_with_path(lambda path, _: any(entry.key.startswith(prefixes) for entry in path), params)


def stop_frozen_gradients(optimizer_config: ConfigDict, params: Params) -> Params:
    """Applies `stop_gradient` to the `slow_layers` if `slow_rate` is 0.

    XLA then skips their backward pass, which for PCNet's attention is half of the step's time.
    """
    if optimizer_config.slow_rate:
        return params
    frozen_mask = _build_slow_layer_mask(optimizer_config, params)
    return jax.tree.map(lambda leaf, is_frozen: jax.lax.stop_gradient(leaf) if is_frozen else leaf, params, frozen_mask)


def build_optimizer(optimizer_config: ConfigDict, total_steps: int) -> optax.GradientTransformation:
    """Chains gradient clipping, SGD, AdamW or Muon, and the scaling of the `slow_layers`' updates by `slow_rate`.

    Checkpoints store the optimizer's state, so the structure of the chain must not change.
    """
    schedule = build_learning_rate_schedule(optimizer_config, total_steps)
    momentum, weight_decay = optimizer_config.momentum, optimizer_config.weight_decay
    if optimizer_config.name == "sgd":
        # As in PyTorch's SGD, weight decay is added to the gradient before momentum is applied.
        update = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, momentum))
    elif optimizer_config.name == "adamw":
        update = optax.adamw(schedule, b1=momentum, b2=0.99, weight_decay=weight_decay)
    else:
        update = optax.contrib.muon(
            schedule,
            beta=momentum,
            weight_decay=weight_decay,
            adam_b2=0.99,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_get_muon_dimension_numbers,
        )

    clip = optax.clip_by_global_norm(optimizer_config.clip_norm) if optimizer_config.clip_norm else optax.identity()
    scale_slow_layers = optax.masked(
        optax.scale(optimizer_config.slow_rate), functools.partial(_build_slow_layer_mask, optimizer_config)
    )
    return optax.chain(clip, update, scale_slow_layers)
