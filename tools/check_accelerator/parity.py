"""Compares the default device's bfloat16 values and gradients with float32 references."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcnet_jax.inference import exports
from pcnet_jax.models.pcnet.mask_attention import compute_mask_attention
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.training import few_shot
from pcnet_jax.training.examples import RawExample
from tools.benchmark.jax_workloads import make_training_example

# The limits on the relative L2 error. One rounding to bfloat16 contributes about 0.002.
MAX_VALUE_ERROR = 0.03
MAX_GRADIENT_ERROR = 0.1


class ValuesAndGradients(NamedTuple):
    """The pytrees of a forward pass's outputs and of the backward pass's gradients."""

    values: Any
    gradients: Any


def _compute_relative_error(actual_tree: Any, expected_tree: Any) -> float:
    (actual, _), (expected, _) = ravel_pytree(actual_tree), ravel_pytree(expected_tree)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _assert_close(actual: ValuesAndGradients, expected: ValuesAndGradients) -> str:
    """Returns a summary of the errors, or raises an AssertionError if either exceeds its limit."""
    value_error = _compute_relative_error(actual.values, expected.values)
    gradient_error = _compute_relative_error(actual.gradients, expected.gradients)
    summary = f"relative error {value_error:.2g} in values and {gradient_error:.2g} in gradients"
    if not (value_error < MAX_VALUE_ERROR and gradient_error < MAX_GRADIENT_ERROR):  # NaN also fails.
        raise AssertionError(f"{summary}; the limits are {MAX_VALUE_ERROR} and {MAX_GRADIENT_ERROR}")
    return summary


def _compute_reference_attention(queries: Array, keys: Array, values: Array, valid: Array) -> Array:
    """Computes Eq. 1 in float32 from the full attention matrix."""
    scores = jnp.einsum("bnhd,bmhd->bnhm", queries, keys, precision="highest") / queries.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores, where=valid > 0)
    numerator = jnp.dot(weights, values[0, :, 0], precision="highest")
    return numerator / jnp.dot(weights, valid[:, None], precision="highest")


def check_attention(head_dim: int, token_count: int) -> str:
    """Checks mask attention over five shots of `token_count` tokens each.

    The last shot is padding. The keys of ignored tokens are scaled by 100, so that they would dominate the softmax if
    they were not masked.
    """
    rng, key_count = np.random.default_rng(0), 5 * token_count
    valid = rng.random(key_count, np.float32) * (rng.random(key_count) > 0.2) * (np.arange(key_count) < 4 * token_count)
    values = ((rng.random((key_count, 2)) > 0.7) * valid[:, None])[None, :, None]
    queries = 2 * rng.standard_normal((2, token_count, 8, head_dim), np.float32)
    keys = rng.standard_normal((2, key_count, 8, head_dim), np.float32)
    keys[:, valid == 0] *= 100

    @functools.partial(jax.jit, static_argnums=0)
    def run_forward_and_backward(attention_fn: Callable[..., Array], queries: Array, keys: Array) -> ValuesAndGradients:
        def attend(queries: Array, keys: Array) -> Array:
            return attention_fn(queries, keys, jnp.asarray(values), jnp.asarray(valid))

        output, vjp_fn = jax.vjp(attend, queries, keys)
        cotangent = jnp.cos(jnp.arange(output.size)).reshape(output.shape)
        return ValuesAndGradients(output, vjp_fn(cotangent))

    bfloat16_attention = functools.partial(compute_mask_attention, dtype=jnp.bfloat16, shot_count=5)
    return _assert_close(
        actual=run_forward_and_backward(bfloat16_attention, queries, keys),
        expected=run_forward_and_backward(_compute_reference_attention, queries, keys),
    )


def compute_logits_and_gradients(model_path: Path, shots: int, precision: str) -> ValuesAndGradients:
    """Returns one episode's logits and the gradient of its loss, for the weights of an exported PCNet."""
    export, dtype = exports.read_export(model_path), jnp.dtype(precision).type
    backbone, model = export.load_backbone(dtype), PCNet(dtype=dtype)

    def compute_loss(params: Any, backbone_params: Any, example: RawExample) -> tuple[Array, Array]:
        episode = few_shot.prepare_episode(model, example)
        inputs = few_shot.build_model_inputs(backbone.architecture, backbone_params, episode)
        prediction: Any = model.apply({"params": params}, *inputs)
        loss, _ = model.compute_loss(prediction, episode["target"], episode["target_valid"])
        return loss, prediction.logits

    example = make_training_example(export.config["image_size"], shots)
    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(export.params, backbone.params, example)
    return jax.device_get(ValuesAndGradients(logits, gradients))


def check_pcnet(model_path: Path, shots: int) -> str:
    """Checks the whole network. The float32 reference uses neither cuDNN attention nor bfloat16 activations."""
    return _assert_close(
        actual=compute_logits_and_gradients(model_path, shots, "bfloat16"),
        expected=compute_logits_and_gradients(model_path, shots, "float32"),
    )
