"""PCNet's Eq. 1 as a direct formula, and random inputs for it."""

import jax
import jax.numpy as jnp
import numpy as np


def compute_reference_attention(queries, keys, masks, valid):
    """Attends from scaled `queries`, (batch, n, d), to `keys`, (batch, m, d), and returns (batch, n, classes)."""
    weights = jax.nn.softmax(jnp.einsum("bnd,bmd->bnm", queries, keys), where=valid > 0)
    return (weights @ masks) / (weights @ valid)[..., None]


def make_attention_inputs(query_count=37, key_count=53):
    """Returns queries, keys, masks of three classes, and validity. About a fifth of the keys are ignored."""
    rng = np.random.default_rng(0)
    valid = rng.random(key_count, np.float32) * (rng.random(key_count) > 0.2)
    masks = rng.random((key_count, 3), np.float32) * valid[:, None]
    queries = rng.standard_normal((4, query_count, 8), np.float32)
    keys = rng.standard_normal((4, key_count, 8), np.float32)
    return queries, keys, masks, valid
