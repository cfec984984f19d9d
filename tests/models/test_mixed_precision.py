"""Checks that bfloat16 computations are accurate, and that XLA does not widen their products to float32."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax import PromptSegmenter
from pcnet_jax.models.backbones.dinov2 import DinoV2Block
from pcnet_jax.models.ops.linear import Conv
from pcnet_jax.models.ops.matmul import matmul
from pcnet_jax.models.pcnet.mask_attention import compute_mask_attention
from pcnet_jax.models.similarity import matching
from pcnet_jax.training.few_shot import compute_episode_loss
from tests.helpers.common import compute_relative_error, flatten_params, make_shapes_scene
from tests.helpers.tiny_models import build_tiny_network
from tools.random_weights import get_random_weights_path

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's compiled program")


@pytest.mark.parametrize(
    ("rhs_shape", "transpose_rhs"), [((6, 7), False), ((6, 4), False), ((7, 6), True), ((4, 6), True)]
)
def test_matmul_gradients_are_accurate_and_use_bfloat16_inputs(rhs_shape, transpose_rhs):
    rng = np.random.default_rng(0)
    operands = rng.standard_normal((5, 6), np.float32), rng.standard_normal(rhs_shape, np.float32)
    gradient_fn = jax.jit(
        jax.grad(lambda lhs, rhs: jnp.sin(matmul(lhs, rhs, jnp.bfloat16, transpose_rhs)).sum(), (0, 1))
    )
    reference_fn = jax.jit(jax.grad(lambda lhs, rhs: jnp.sin(lhs @ (rhs.T if transpose_rhs else rhs)).sum(), (0, 1)))
    assert max(map(compute_relative_error, gradient_fn(*operands), reference_fn(*operands))) < 0.03
    products = [line for line in gradient_fn.lower(*operands).as_text().splitlines() if "dot_general" in line]
    assert [line.count("xbf16>") for line in products] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("has_bfloat16_activations", [False, True])
def test_pcnet_bfloat16_gradient_is_aligned_with_float32(platform_path, request, has_bfloat16_activations):
    if has_bfloat16_activations:
        request.getfixturevalue("accelerator_activations")
    network = build_tiny_network("pcnet")
    batch = network.make_batch([[0, 4], [4, 8]])

    def compute_unit_gradient(dtype):
        model, architecture = network.model.clone(dtype=dtype), network.architecture.clone(dtype=dtype)

        def compute_loss(params, episode):
            return compute_episode_loss(model, architecture, params, network.backbone_params, episode)[0]

        def compute_batch_loss(params):
            return jax.vmap(compute_loss, (None, 0))(params, batch).mean()

        gradient = flatten_params(jax.jit(jax.grad(compute_batch_loss))(network.params))
        return gradient / np.linalg.norm(gradient)

    assert 0.99 < compute_unit_gradient(jnp.bfloat16) @ compute_unit_gradient(jnp.float32) < 1


@pytest.mark.slow
def test_sam_bfloat16_on_default_device_is_close_to_float32_on_cpu(full_precision):
    def predict_logits(precision):
        sam = PromptSegmenter.load(image_size=224, precision=precision, weights=get_random_weights_path("sam"))
        outline = sam.segment(make_shapes_scene(0)[0], points=[(20, 30)], within=(0, 0, 80, 60))
        return np.sort([candidate.logits.grid for candidate in (outline, *outline.alternatives)], axis=0)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = predict_logits("float32")
    assert 0 < compute_relative_error(predict_logits("bfloat16"), expected) < 0.05


def list_compiled_product_dtypes(function, *shapes):
    """Returns the left operand's type for each compiled matrix product whose dimensions are all at least 64."""
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    program = jax.jit(function).lower(*inputs).compile().as_text()
    dtypes, min_sizes = {}, {}
    for name, dtype, shape in re.findall(r"(%\S+) = (\w+)\[([\d,]+)\]", program):
        dtypes[name], min_sizes[name] = dtype, min(int(size) for size in shape.split(",")[-2:])
    products = re.findall(r" dot\((%\S+), (%\S+)\)", program)
    return [dtypes[lhs] for lhs, rhs in products if min(min_sizes[lhs], min_sizes[rhs]) >= 64]


def apply_dense(x, kernel):
    return matmul(x, kernel, jnp.bfloat16)


def apply_mask_attention(queries, keys):
    query_heads, key_heads = queries.reshape(1, -1, 2, 64), keys.reshape(1, -1, 2, 64)
    return compute_mask_attention(query_heads, key_heads, keys[None, :, None, :1], keys[:, 1], jnp.bfloat16)


def compute_affinities(lhs, rhs):
    return matching.compute_affinities(lhs, rhs, 0.1, jnp.bfloat16)


@requires_cpu
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    ("function", "rhs_shape", "product_count"),
    [
        (apply_dense, (128, 64), 3),
        (apply_dense, (128, 256), 3),
        (apply_mask_attention, (320, 128), 4),
        (compute_affinities, (320, 128), 3),
    ],
)
def test_compiled_products_and_gradients_stay_in_bfloat16(function, rhs_shape, product_count, batch_size):
    """XLA widens a product that has a transposed operand to float32, whose kernel is half as fast."""
    gradient_fn = jax.grad(lambda lhs, rhs: jnp.sin(jax.vmap(function)(lhs, rhs)).sum(), (0, 1))
    dtypes = list_compiled_product_dtypes(gradient_fn, (batch_size, 192, 128), (batch_size, *rhs_shape))
    assert dtypes == ["bf16"] * product_count


@requires_cpu
@pytest.mark.parametrize("batch_size", [1, 2])
def test_compiled_wide_conv_and_gradients_are_bfloat16_products(batch_size):
    def compute_loss(batch, kernel):
        variables = {"params": {"kernel": kernel, "bias": jnp.zeros(128)}}
        return jnp.sin(jax.vmap(lambda x: Conv(128, jnp.bfloat16).apply(variables, x))(batch)).sum()

    dtypes = list_compiled_product_dtypes(jax.grad(compute_loss, (0, 1)), (batch_size, 1, 12, 12, 64), (3, 3, 64, 128))
    assert dtypes == ["bf16"] * 3


@requires_cpu
def test_compiled_dinov2_products_stay_in_bfloat16():
    block = DinoV2Block(jnp.bfloat16)
    variables = jax.jit(block.init)(jax.random.key(0), np.ones((1, 1, 128), np.float32))
    assert list_compiled_product_dtypes(lambda x: block.apply(variables, x), (1, 261, 128)) == ["bf16"] * 6
