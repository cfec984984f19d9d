"""The convolutional layers, compared with Flax's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax.models.ops.linear import Conv, NarrowConv
from tests.helpers.common import compute_relative_error

pytestmark = pytest.mark.usefixtures("full_precision")


def build_flax_conv(x, features):
    module = nn.Conv(features, (3, 3), bias_init=nn.initializers.normal(1))
    return module, module.init(jax.random.key(0), x)


def test_narrow_conv_matches_flax():
    x = np.random.default_rng(0).standard_normal((2, 5, 7, 3), np.float32)
    reference, variables = build_flax_conv(x, 4)
    assert compute_relative_error(NarrowConv(4).apply(variables, x), reference.apply(variables, x)) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_wide_conv_and_its_gradients_match_flax(dtype, tolerance, platform_path):
    x = np.random.default_rng(0).standard_normal((2, 5, 7, 64), np.float32)
    reference, variables = build_flax_conv(x, 72)
    cotangent = jnp.sin(reference.apply(variables, x))

    def compute_output_and_gradients(module):
        y, backward = jax.vjp(module.apply, variables, x)
        return jax.tree.leaves((y, backward(cotangent)))

    actual, expected = compute_output_and_gradients(Conv(72, dtype)), compute_output_and_gradients(reference)
    assert max(map(compute_relative_error, actual, expected)) < tolerance
