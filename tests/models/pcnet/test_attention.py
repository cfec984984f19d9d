"""PCNet's attention kernels, compared with direct formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax.models.pcnet import attention, mask_attention
from tests.helpers.common import compute_relative_error
from tests.helpers.reference_attention import compute_reference_attention, make_attention_inputs

pytestmark = pytest.mark.usefixtures("full_precision")


def compute_blocked_attention(queries, keys, masks, valid, shot_count=1):
    """Calls `compute_mask_attention` with the arguments of `compute_reference_attention`."""
    unscaled_queries = queries[:, :, None] * queries.shape[-1] ** 0.5
    inputs = unscaled_queries, keys[:, :, None], masks[None, :, None], valid
    return mask_attention.compute_mask_attention(*inputs, jnp.float32, shot_count)[:, :, 0]


def compute_output_and_gradients(function, *inputs):
    """Traces `function` anew, so that it sees the current patches, and backpropagates a fixed cotangent."""

    def compute_vjp(*inputs):
        output, backward = jax.vjp(function, *inputs)
        return output, *backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.jit(compute_vjp)(*inputs)


@pytest.mark.parametrize(("block_size", "shot_count"), [(1, 1), (1500, 1), (10**9, 1), (1500, 4)])
def test_output_and_gradients_match_reference(platform_path, monkeypatch, block_size, shot_count):
    monkeypatch.setattr(mask_attention, "MIN_BLOCK_ROWS", 1)
    monkeypatch.setattr(mask_attention, "CPU_BLOCK_SIZE", block_size)
    monkeypatch.setattr(mask_attention, "ACCELERATOR_BLOCK_SIZE", block_size)
    queries, keys, masks, valid = make_attention_inputs(key_count=53 * shot_count)
    valid[53:106] = 0  # The second shot is padding.

    def compute_vjp(attend):
        return compute_output_and_gradients(
            lambda q, k, v: attend(q, k, v * (valid > 0)[:, None], valid), queries, keys, masks
        )

    results = compute_vjp(functools.partial(compute_blocked_attention, shot_count=shot_count))
    for actual, expected in zip(results, compute_vjp(compute_reference_attention), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_masked_feature_attention_matches_loop_over_classes_maps_and_heads(platform_path):
    rng, module = np.random.default_rng(1), attention.MaskedFeatureAttention(num_heads=2, dtype=jnp.float32)
    query, shots = rng.standard_normal((2, 3, 4, 6), np.float32), rng.standard_normal((2, 2, 3, 4, 6), np.float32)
    valid = np.float32(rng.random((2, 3, 4)) > 0.2)
    masks = rng.random((2, 3, 4, 3), np.float32) * valid[..., None]

    def attend(module):
        return module(query, module.encode(shots, masks, valid))

    initialize = jax.jit(functools.partial(module.init_with_output, method=attend))
    output, variables = jax.device_get(initialize(jax.random.key(0)))

    params, positions = variables["params"], attention.build_sinusoidal_embedding(12, 6)
    for class_index, map_index, head in np.ndindex(3, 2, 2):
        qk_channels, value_channels = slice(3 * head, 3 * head + 3), slice(4 * head, 4 * head + 4)
        query_tokens = query[map_index].reshape(12, 6)
        masked = (shots[map_index] * masks[..., class_index, None]).reshape(2, 12, 6)
        q = (query_tokens + positions) @ params["query"]["dense"]["kernel"][:, qk_channels]
        k = (masked + positions).reshape(24, 6) @ params["key"]["dense"]["kernel"][:, qk_channels]
        v = masked.reshape(24, 6) @ params["value"]["kernel"][:, value_channels]
        residual = query_tokens @ params["residual"]["kernel"][:, value_channels]
        expected = np.maximum(jax.nn.softmax(q @ k.T / 3**0.5, where=valid.ravel() > 0) @ v + residual, 0)
        np.testing.assert_allclose(output.reshape(3, 12, 2, 2, 4)[class_index, :, map_index, head], expected, atol=1e-5)


def test_flash_kernel_output_and_gradients_match_reference(monkeypatch):
    """XLA's implementation substitutes for cuDNN's, and gets the same padding and replaced keys."""
    kernel = functools.partial(mask_attention.attend_with_flash_kernel, "xla", jnp.float32)
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *arguments, **_: kernel(*arguments))
    queries, keys, masks, valid = make_attention_inputs()
    keys[:, valid == 0] *= 1000

    def compute_vjp(attend):
        return compute_output_and_gradients(lambda q, k: attend(q, k, masks, valid), queries, keys)

    results = compute_vjp(compute_blocked_attention)
    for actual, expected in zip(results, compute_vjp(compute_reference_attention), strict=True):
        assert compute_relative_error(actual, expected) < 1e-4


def test_ignored_token_with_large_score_does_not_change_output(platform_path):
    queries, keys, masks, valid = make_attention_inputs()
    scaled_keys = np.where((valid == 0)[:, None], 1000 * keys, keys)
    # The lambda is a new function, so `jit` traces it with this test's `platform_path`.
    actual = jax.jit(lambda *inputs: compute_blocked_attention(*inputs))(queries, scaled_keys, masks, valid)
    assert compute_relative_error(actual, compute_reference_attention(queries, keys, masks, valid)) < 1e-5


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bound is for the CPU's block size")
def test_forward_and_backward_passes_do_not_store_score_matrix():
    gradient_fn = jax.jit(jax.grad(lambda *inputs: compute_blocked_attention(*inputs).sum(), argnums=(0, 1)))
    memory = gradient_fn.lower(*make_attention_inputs(2500, 12500)).compile().memory_analysis()
    score_bytes_per_head = 2500 * 12500 * 4
    assert memory.temp_size_in_bytes < score_bytes_per_head / 2
