"""The data-parallel training step, with gradient accumulation."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pcnet_jax.errors import PcnetError
from pcnet_jax.models.base import Metrics, Params
from pcnet_jax.runtime.devices import is_accelerator

_DEVICE_AXIS = "batch"
_EXAMPLE_AXIS = "examples"
# A `psum` over these named axes, inside a loss, covers all examples of one microbatch on all devices.
BATCH_AXES = (_DEVICE_AXIS, _EXAMPLE_AXIS)

# The examples of one accumulation step: a pytree whose leaves are (local devices, examples per device, ...).
type Microbatch = Any
# (params, backbone_params, one example) -> (loss, metrics)
type LossFn = Callable[[Params, Params, Any], tuple[Float[Array, ""], Metrics]]


@flax.struct.dataclass
class TrainState:
    """The contents of a checkpoint. The field names are stored, so they must not change."""

    params: Params
    optimiser: optax.OptState


def check_batch_size(batch_size: int, device_count: int, accumulation_steps: int) -> None:
    """Raises `PcnetError` unless the batch divides evenly. An `accumulation_steps` of 0, for automatic, counts as 1."""
    accumulation_steps = accumulation_steps or 1
    divisor = device_count * accumulation_steps
    if batch_size % divisor:
        lower_size = batch_size // divisor * divisor
        suggestion = f"{lower_size} or {lower_size + divisor}" if lower_size else str(divisor)
        raise PcnetError(
            f"train.batch_size must be divisible by {device_count} devices × {accumulation_steps} accumulation steps, "
            f"got {batch_size}; use {suggestion}."
        )


def get_default_accumulation_steps(batch_size: int) -> int:
    """Returns 1 on accelerators, and on a CPU the number of steps that gives each device one episode at a time.

    A CPU is equally fast with single full-size episodes, and its memory use then does not grow with `batch_size`.
    """
    return 1 if is_accelerator() else batch_size // jax.device_count()


def split_batch(batch: Any, device_count: int, accumulation_steps: int) -> list[Microbatch]:
    """Splits a pytree whose leaves are (examples, ...) into one microbatch for each accumulation step."""
    reshaped = jax.tree.map(lambda leaf: leaf.reshape(accumulation_steps, device_count, -1, *leaf.shape[1:]), batch)
    return [jax.tree.map(operator.itemgetter(index), reshaped) for index in range(accumulation_steps)]


def _get_local_sharding(*axes: str) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.local_devices()), _DEVICE_AXIS), jax.P(*axes))


def replicate_on_devices(tree: Any) -> Any:
    """Copies a pytree to all local devices, with the sharding of a step's outputs.

    If the initial state had any other sharding, the second step would trigger a recompilation.
    """
    return jax.device_put(tree, _get_local_sharding())


def shard_microbatch(microbatch: Microbatch) -> Microbatch:
    """Copies a microbatch to the devices and blocks until it is there, so that the step does not wait for it."""
    return jax.block_until_ready(jax.device_put(microbatch, _get_local_sharding(_DEVICE_AXIS)))


def _compute_microbatch_gradient(
    loss_fn: LossFn, params: Params, backbone_params: Params, device_examples: Any
) -> tuple[Params, Metrics]:
    """Returns the gradient of the mean loss over all devices, and every example's metrics. It runs under `pmap`."""

    def compute_mean_loss(params: Params) -> tuple[Array, Metrics]:
        batched_loss_fn = jax.vmap(loss_fn, in_axes=(None, None, 0), axis_name=_EXAMPLE_AXIS)
        losses, metrics = batched_loss_fn(params, backbone_params, device_examples)
        return losses.mean(), metrics | {"loss": losses}

    gradient, metrics = jax.grad(compute_mean_loss, has_aux=True)(params)
    return jax.lax.pmean(gradient, _DEVICE_AXIS), jax.lax.all_gather(metrics, _DEVICE_AXIS, tiled=True)


def make_gradient_fn(loss_fn: LossFn) -> Callable[[Params, Params, Microbatch], tuple[Params, Metrics]]:
    """Returns a function from (params, backbone_params, microbatch) to the mean gradient and per-example metrics."""
    gradient_fn = functools.partial(_compute_microbatch_gradient, loss_fn)
    return jax.pmap(gradient_fn, _DEVICE_AXIS, in_axes=(None, None, 0), out_axes=None)


def apply_gradient(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    gradient_sum: Params,
    microbatch_metrics: Sequence[Metrics],
) -> tuple[TrainState, Metrics]:
    """Updates `state` with the mean of the microbatches' gradients, and reduces their metrics to scalars.

    Args:
        optimizer: the transformation whose state is `state.optimizer`.
        state: the state before the update.
        gradient_sum: the sum of the microbatches' gradients.
        microbatch_metrics: each microbatch's metrics, of shape (examples,) or (examples, channels).

    Returns:
        The new state, and the metrics: "gradient_norm", each scalar metric's mean, and as "NAME_spread" each vector
        metric's standard deviation over the examples (the root mean square over its channels).
    """
    gradient = jax.tree.map(lambda leaf: leaf / len(microbatch_metrics), gradient_sum)
    updates, optimizer_state = optimizer.update(gradient, state.optimiser, state.params)
    step_metrics = {"gradient_norm": optax.tree.norm(gradient)}
    for name in microbatch_metrics[0]:
        values = jnp.concatenate([metrics[name] for metrics in microbatch_metrics])
        if values.ndim == 1:
            step_metrics[name] = values.mean()
        else:
            step_metrics[f"{name}_spread"] = jnp.sqrt(values.var(axis=0).mean())
    return TrainState(params=optax.apply_updates(state.params, updates), optimiser=optimizer_state), step_metrics


def make_fused_step(
    loss_fn: LossFn, optimizer: optax.GradientTransformation
) -> Callable[[TrainState, Params, Microbatch], tuple[TrainState, Metrics]]:
    """Returns the training step for a single microbatch as one XLA program, which donates the state's buffers."""

    def train_step(state: TrainState, backbone_params: Params, device_examples: Any) -> tuple[TrainState, Metrics]:
        gradient, metrics = _compute_microbatch_gradient(loss_fn, state.params, backbone_params, device_examples)
        return apply_gradient(optimizer, state, gradient, [metrics])

    return jax.pmap(train_step, _DEVICE_AXIS, in_axes=(None, None, 0), out_axes=None, donate_argnums=0)


def make_step(
    loss_fn: LossFn, optimizer: optax.GradientTransformation
) -> Callable[[TrainState, Params, Sequence[Microbatch]], tuple[TrainState, Metrics]]:
    """Returns a function from (state, backbone_params, microbatches) to the new state and the global batch's metrics.

    The loss is an unweighted mean over examples, so the update does not depend on how the batch is split.
    """
    fused_step = make_fused_step(loss_fn, optimizer)
    gradient_fn = make_gradient_fn(loss_fn)
    add_gradients = jax.jit(optax.tree.add, donate_argnums=0)
    update_state = jax.jit(functools.partial(apply_gradient, optimizer), donate_argnums=0)

    def train_step(
        state: TrainState, backbone_params: Params, microbatches: Sequence[Microbatch]
    ) -> tuple[TrainState, Metrics]:
        if len(microbatches) == 1:
            return fused_step(state, backbone_params, microbatches[0])
        # This is a Python loop, because XLA's CPU back end runs convolution gradients 50 times slower inside a scan.
        gradient_sum, microbatch_metrics = None, []
        for microbatch in microbatches:
            gradient, metrics = gradient_fn(state.params, backbone_params, microbatch)
            gradient_sum = gradient if gradient_sum is None else add_gradients(gradient_sum, gradient)
            microbatch_metrics.append(metrics)
        return update_state(state, gradient_sum, microbatch_metrics)

    return train_step
