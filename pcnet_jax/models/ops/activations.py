"""Parameter-free functions of activations. They compute in float32 for any input type."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def gelu(x: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Computes the exact GELU with erf, which is faster than the erfc in `nn.gelu`."""
    x = x.astype(jnp.float32)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def l2_normalize(vectors: Float[Array, "*n c"]) -> Float[Array, "*n c"]:
    """Scales the last axis to unit length. A zero vector stays zero."""
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)
