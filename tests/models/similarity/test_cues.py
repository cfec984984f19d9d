"""The default model's parameter-free cues, compared with direct formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax.models.similarity import matching, texture
from pcnet_jax.models.similarity.ridge import RidgeSolverConfig
from tests.helpers.common import compute_relative_error
from tests.helpers.reference_attention import compute_reference_attention, make_attention_inputs

pytestmark = pytest.mark.usefixtures("full_precision")


def make_unit_tokens(seed, *shape):
    tokens = np.random.default_rng(seed).standard_normal((*shape, 24)) + 0.5
    return (tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)).astype(np.float32)


def test_first_matching_cue_equals_pcnet_attention():
    query, keys = make_unit_tokens(0, 37), make_unit_tokens(1, 2, 53)
    _, _, masks, valid = make_attention_inputs(key_count=106)
    compute_cues = jax.jit(matching.compute_matching_cues, static_argnums=(4, 5))
    cues = compute_cues(query, keys, masks.reshape(2, 53, 3), valid.reshape(2, 53), 0.035, jnp.float32)
    expected = compute_reference_attention(query[None] / 0.035, keys.reshape(1, 106, -1), masks, valid)[0]
    assert compute_relative_error(cues.token_cues[..., 0].T, expected) < 1e-4


def test_ridge_classifier_matches_direct_solve():
    tokens, is_foreground = make_unit_tokens(2, 200), np.arange(200) < 30
    design, weights = np.c_[tokens, np.ones(200)], np.where(is_foreground, 0.5 / 30, 0.5 / 170)
    gram, target = design.T * weights @ design, design.T @ (weights * (2 * is_foreground - 1))
    expected = np.linalg.solve(gram + 0.01 * np.eye(25), target)
    masks, valid = np.float32(is_foreground[:, None]), np.ones(200, np.float32)
    classifiers = jax.jit(matching.fit_ridge, static_argnums=3)(tokens, masks, valid, RidgeSolverConfig(0.01, 1e-3, 30))
    assert compute_relative_error(matching.compute_ridge_scores(tokens, classifiers)[0], design @ expected) < 5e-3


def test_texture_classifier_matches_weighted_ridge_regression():
    rng = np.random.default_rng(0)
    responses = np.concatenate([rng.standard_normal((5, 12, 12)), np.ones((1, 12, 12))]).astype(np.float32)
    mask = responses[0] + rng.standard_normal((12, 12)) > 1
    design, is_foreground = responses.reshape(6, -1), mask.ravel()
    weights = np.where(is_foreground, 0.5 / is_foreground.sum(), 0.5 / (~is_foreground).sum())
    gram, target = design * weights @ design.T, design * weights @ (2 * is_foreground - 1)
    expected = np.linalg.solve(gram + 0.1 * np.eye(6), target)
    moments = jax.jit(texture.compute_moments)(responses, np.float32(mask[..., None]), np.ones((12, 12), np.float32))
    classifiers, _ = jax.jit(texture.fit_classifiers, static_argnums=1)(moments, RidgeSolverConfig(0.1, 1e-6, 50))
    assert compute_relative_error(classifiers[0, 1], expected) < 1e-4
