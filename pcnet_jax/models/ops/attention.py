"""Softmax attention for the vision transformers, with one kernel for each platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.matmul import matmul
from pcnet_jax.models.ops.precision import resolve_compute_dtype

_MAX_CUDNN_HEAD_DIM = 128


def compute_attention(
    queries: Float[Array, "b n heads d"],
    keys: Float[Array, "b m heads d"],
    values: Float[Array, "b m heads d"],
    dtype: DTypeLike,
) -> Float[Array, "b n heads d"]:
    """Computes softmax(QKᵀ)·V, with inputs and output in `dtype`. `queries` must already be scaled by 1/√d."""
    kernels: dict[str, Callable[..., Array]] = {
        "cpu": functools.partial(_attend_on_cpu, dtype),
        "default": functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="xla"),
    }
    if has_cudnn_kernel(dtype, queries.shape[-1]):
        kernels["cuda"] = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="cudnn")
    return jax.lax.platform_dependent(queries.astype(dtype), keys.astype(dtype), values.astype(dtype), **kernels)


def has_cudnn_kernel(dtype: DTypeLike, head_dim: int) -> bool:
    """Returns whether cuDNN's flash attention is available, which requires an NVIDIA GPU with bfloat16.

    Where it is not available, even tracing it fails.
    """
    is_nvidia = "cuda" in jax.local_devices()[0].client.platform_version
    is_supported_size = head_dim % 8 == 0 and head_dim <= _MAX_CUDNN_HEAD_DIM
    return is_nvidia and dtype == resolve_compute_dtype("auto") == jnp.bfloat16 and is_supported_size


def merge_heads(x: Float[Array, "b n heads d"]) -> Float[Array, "b*heads n d"]:
    """Moves the heads into the batch axis."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def split_heads(x: Float[Array, "b*heads n d"], head_count: int) -> Float[Array, "b n heads d"]:
    """Inverts `merge_heads`. Within one program, XLA cancels the two transposes."""
    return x.reshape(-1, head_count, *x.shape[1:]).swapaxes(1, 2)


def _attend_on_cpu(dtype: DTypeLike, queries: Array, keys: Array, values: Array) -> Float[Array, "b n heads d"]:
    """Processes one head at a time, so that its scores stay in the CPU's cache."""

    def attend_one_head(inputs: tuple[Array, Array, Array]) -> Float[Array, "n d"]:
        head_queries, head_keys, head_values = inputs
        scores = matmul(head_queries, head_keys, dtype, transpose_rhs=True)
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        return (matmul(weights, head_values, dtype) / weights.sum(axis=-1, keepdims=True)).astype(dtype)

    outputs = jax.lax.map(attend_one_head, (merge_heads(queries), merge_heads(keys), merge_heads(values)))
    return split_heads(outputs, queries.shape[2])
