"""Attention whose values are masks (Eq. 1 and 10), with one kernel for each platform.

With `valid` as one more column of the values, the operation is a ratio of two outputs of ordinary softmax attention.
Each kernel returns those outputs up to a positive factor for each query, which cancels in the ratio.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.attention import has_cudnn_kernel, merge_heads, split_heads
from pcnet_jax.models.ops.matmul import compute_matmul_gradients, matmul
from pcnet_jax.models.ops.precision import use_full_precision_for

# The maximum number of attention scores in memory for one episode. A CPU's block fits its cache.
CPU_BLOCK_SIZE = 1_600_000
ACCELERATOR_BLOCK_SIZE = 64_000_000
MIN_BLOCK_ROWS = 128  # With fewer queries, loading the keys limits a matrix product's speed.
_ROW_ALIGNMENT = 16  # Blocks fill whole vector registers.


def compute_mask_attention(
    queries: Float[Array, "b n heads d"],
    keys: Float[Array, "b m heads d"],
    values: Float[Array, "#b m #heads v"],
    valid: Float[Array, " m"],
    dtype: DTypeLike,
    shot_count: int = 1,
) -> Float[Array, "b n heads v"]:
    """Computes Σ eˢ·value / Σ eˢ·valid over the keys, where s = QKᵀ/√d.

    No kernel stores the score matrix: the backward pass recomputes it.

    Args:
        queries: not yet scaled by 1/√d.
        keys: the tokens of `shot_count` support images, concatenated.
        values: 0 wherever `valid` is 0.
        valid: the fraction of each token that is neither ignored nor padding.
        dtype: the type of the matrix products' inputs.
        shot_count: the number of support images, including padding, which the CPU kernel skips.

    Returns:
        float32 values, averaged under the attention weights.
    """
    # Nearly uniform attention returns nearly the mean value. Subtracting it leaves bfloat16's 8 bits for the rest.
    mean_value = jax.lax.stop_gradient(values.sum(axis=1, keepdims=True) / jnp.maximum(valid.sum(), 1e-12))
    valid_column = jnp.broadcast_to(valid[:, None, None], (*values.shape[:-1], 1))
    columns = jnp.concatenate([values - mean_value * valid_column, valid_column], axis=-1)

    kernels: dict[str, Any] = {
        "cpu": functools.partial(_attend_on_cpu, dtype, shot_count),
        "default": functools.partial(_attend_with_xla, dtype),
    }
    if has_cudnn_kernel(dtype, keys.shape[-1]) and columns.shape[-1] <= keys.shape[-1]:
        kernels["cuda"] = functools.partial(attend_with_flash_kernel, "cudnn", dtype)
    sums = jax.lax.platform_dependent(queries, keys, columns, valid, **kernels)
    return mean_value + sums[..., :-1] / jnp.maximum(sums[..., -1:], 1e-12)


def _replace_ignored_keys(keys: Float[Array, "m *rest"], valid: Float[Array, " m"]) -> Float[Array, "m *rest"]:
    """Gives each ignored token a valid token's key, so that it cannot set the softmax's maximum."""
    is_valid = jnp.expand_dims(valid > 0, range(1, keys.ndim))
    return jnp.where(is_valid, keys, jax.lax.stop_gradient(keys[valid.argmax()]))


def _split_queries(queries: Float[Array, "*groups n d"], max_rows: int) -> Float[Array, "*groups blocks rows d"]:
    """Pads the queries to equal blocks of about `max_rows` rows or fewer."""
    *groups, token_count, head_dim = queries.shape
    block_count = math.ceil(token_count / max(MIN_BLOCK_ROWS, max_rows))
    row_count = _ROW_ALIGNMENT * math.ceil(token_count / block_count / _ROW_ALIGNMENT)
    padding = [(0, 0)] * len(groups) + [(0, -token_count % row_count), (0, 0)]
    return jnp.pad(queries, padding).reshape(*groups, -1, row_count, head_dim)


def attend_with_flash_kernel(
    implementation: Any, dtype: DTypeLike, queries: Array, keys: Array, values: Array, valid: Array
) -> Float[Array, "b n heads v"]:
    """Calls `jax.nn.dot_product_attention`, which requires values of the keys' shape."""
    token_count, column_count = queries.shape[1], values.shape[-1]
    # JAX refuses to differentiate cuDNN's kernel at odd lengths. The added key is an ignored one.
    queries, keys, values = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (queries, keys, values))
    valid = jnp.pad(valid, (0, len(valid) % 2))
    keys = jax.vmap(_replace_ignored_keys, (0, None))(keys.astype(dtype), valid)
    values = jnp.pad(values.astype(dtype), [(0, 0)] * 3 + [(0, keys.shape[-1] - column_count)])
    output = jax.nn.dot_product_attention(
        queries.astype(dtype), keys, jnp.broadcast_to(values, keys.shape), implementation=implementation
    )
    return output[:, :token_count, :, :column_count].astype(jnp.float32)


def _attend_with_xla(
    dtype: DTypeLike, queries: Array, keys: Array, values: Array, valid: Array
) -> Float[Array, "b n heads v"]:
    """Processes all heads together, a block of queries at a time, with both products in `dtype`."""
    batch_size, token_count, head_count, head_dim = queries.shape
    values = jnp.broadcast_to(values, (*keys.shape[:-1], values.shape[-1]))
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)

    def attend_one_head(queries: Array, keys: Array, values: Array) -> Float[Array, "rows v"]:
        scores = matmul(queries, keys, dtype, transpose_rhs=True) / math.sqrt(head_dim)
        scores = jnp.where(valid > 0, scores, jnp.finfo(jnp.float32).min)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        return matmul(weights, values, dtype)

    @jax.checkpoint
    def attend_one_block(block: Float[Array, "b heads rows d"]) -> Float[Array, "b heads rows v"]:
        return jax.vmap(jax.vmap(attend_one_head))(block, keys, values)

    max_rows = ACCELERATOR_BLOCK_SIZE // (batch_size * head_count * len(valid))
    blocks = _split_queries(queries.swapaxes(1, 2), max_rows)
    sums = jax.lax.map(attend_one_block, jnp.moveaxis(blocks, 2, 0))
    return sums.transpose(1, 0, 3, 2, 4).reshape(batch_size, -1, head_count, values.shape[-1])[:, :token_count]


class _PartialSums(NamedTuple):
    """Σ eˢ·value, divided by e^`max_score`. Gradients treat `max_score` as a constant, so only ratios are valid."""

    sums: Float[Array, "*n v rows"]
    max_score: Float[Array, "*n rows"]


def _compute_block_forward(
    keys: Float[Array, "m d"], values: Float[Array, "m v"], queries: Float[Array, "rows d"], dtype: DTypeLike
) -> tuple[_PartialSums, tuple[Array, ...]]:
    """Attends with one block of queries. Keys are the scores' first axis, so that reductions add contiguous rows."""
    with use_full_precision_for(dtype):
        scores = matmul(keys, queries, dtype, transpose_rhs=True)
        max_score = scores.max(axis=0)
        return _PartialSums(values.T @ jnp.exp(scores - max_score), max_score), (keys, values, queries, max_score)


def _compute_block_backward(
    dtype: DTypeLike, residuals: tuple[Array, ...], cotangents: _PartialSums
) -> tuple[Array, ...]:
    """Returns the gradients for the keys, values and queries. It recomputes the scores."""
    keys, values, queries, max_score = residuals
    cotangent = cotangents.sums
    with use_full_precision_for(dtype):  # Custom gradients are traced outside `PrecisionModule.apply`.
        weights = jnp.exp(matmul(keys, queries, dtype, transpose_rhs=True) - max_score)
        weight_gradient = jnp.sum(values[..., None] * cotangent, axis=1)
        key_gradient, query_gradient = compute_matmul_gradients(dtype, True, (keys, queries), weights * weight_gradient)
        return key_gradient, weights @ cotangent.T, query_gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _compute_block(keys: Array, values: Array, queries: Array, dtype: DTypeLike) -> _PartialSums:
    return _compute_block_forward(keys, values, queries, dtype)[0]


_compute_block.defvjp(_compute_block_forward, _compute_block_backward)


def _merge_partial_sums(first: _PartialSums, second: _PartialSums) -> _PartialSums:
    """Adds two partial sums after rescaling both to their common maximum score, as in online softmax."""
    max_scores = jax.lax.stop_gradient((first.max_score, second.max_score))
    max_score = jnp.maximum(*max_scores)
    first_scale, second_scale = (jnp.exp(score - max_score)[..., None, :] for score in max_scores)
    return _PartialSums(first_scale * first.sums + second_scale * second.sums, max_score)


def _attend_on_cpu(
    dtype: DTypeLike, shot_count: int, queries: Array, keys: Array, values: Array, valid: Array
) -> Float[Array, "b n heads v"]:
    """Processes one head, one shot and one cache-sized block of queries at a time."""
    batch_size, token_count, head_count, head_dim = queries.shape

    def attend_one_head(inputs: tuple[Array, Array, Array]) -> Float[Array, "blocks v rows"]:
        blocks, head_keys, head_values = inputs

        def attend_one_shot(keys: Array, values: Array, valid: Array) -> _PartialSums:
            keys = _replace_ignored_keys(keys, valid)
            return jax.lax.map(lambda block: _compute_block(keys, values, block, dtype), blocks)

        def add_shot(total: _PartialSums, shot: tuple[Array, ...]) -> tuple[_PartialSums, None]:
            shot_keys, shot_values, shot_valid = shot

            def merge_shot() -> _PartialSums:
                return _merge_partial_sums(total, attend_one_shot(shot_keys, shot_values, shot_valid))

            is_padding = ~shot_valid.any()
            return jax.lax.cond(is_padding, lambda: total, merge_shot), None

        if shot_count == 1:
            return attend_one_shot(head_keys, head_values, valid).sums
        block_count, row_count, _ = blocks.shape
        empty = _PartialSums(
            jnp.zeros((block_count, values.shape[-1], row_count)),
            jnp.full((block_count, row_count), -jnp.inf, jnp.float32),
        )
        shots = tuple(x.reshape(shot_count, -1, *x.shape[1:]) for x in (head_keys, head_values, valid))
        total, _ = jax.lax.scan(add_shot, empty, shots)
        return total.sums

    values = jnp.broadcast_to(values, (*keys.shape[:-1], values.shape[-1]))
    tokens_per_shot = len(valid) // shot_count
    blocks = _split_queries(merge_heads(queries) / math.sqrt(head_dim), CPU_BLOCK_SIZE // tokens_per_shot)
    sums = jax.lax.map(attend_one_head, (blocks, merge_heads(keys), merge_heads(values)))
    sums = sums.swapaxes(2, 3).reshape(batch_size * head_count, -1, values.shape[-1])
    return split_heads(sums[:, :token_count], head_count)
