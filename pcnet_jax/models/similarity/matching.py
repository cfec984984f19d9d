"""Cues that measure how similar each query token is to the support's classes.

All cues are similarities, never features, so a head that sees only them cannot memorize its training classes. None has
a parameter, and each costs one matrix product for all classes together. Tokens are L2-normalized. The constant scales
and offsets bring each cue to a range near ±1; trained heads depend on their values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.activations import l2_normalize
from pcnet_jax.models.ops.matmul import matmul
from pcnet_jax.models.similarity.ridge import RidgeSolverConfig, solve_weighted_ridge

_EPSILON = 1e-30


class MatchingCues(NamedTuple):
    """The result of `compute_matching_cues`.

    Attributes:
        token_cues: for each query token: the attention-weighted support mask; its best cosine with the foreground, and
            with the background; their difference; and the attention that it receives from the foreground, and from the
            background.
        global_cues: the mean best cosine with any query token, of the support's foreground and of its background.
    """

    token_cues: Float[Array, "classes n 6"]
    global_cues: Float[Array, "classes 2"]


class _ShotTokens(NamedTuple):
    keys: Float[Array, "*k m c"]
    region_weights: Float[Array, "*k m 2*classes"]
    masks: Float[Array, "*k m classes"]
    valid: Float[Array, "*k m"]


def compute_foreground_background_weights(
    masks: Float[Array, "*n classes"], valid: Float[Array, "*n"]
) -> tuple[Float[Array, "*n classes"], Float[Array, "*n classes"]]:
    """Returns each token's weight, from 0 to 1, as a foreground and as a background sample of each class.

    Each class's mask is divided by its maximum, so the best-covered tokens of a thin object get full foreground weight.
    """
    coverage = masks / jnp.maximum(masks.reshape(-1, masks.shape[-1]).max(axis=0), _EPSILON)
    return coverage**2, jnp.maximum(valid[..., None] - coverage, 0) ** 2


def compute_affinities(
    lhs: Float[Array, "n c"], rhs: Float[Array, "m c"], temperature: float, dtype: DTypeLike
) -> Float[Array, "n m"]:
    """Computes the softmax numerator exp((cos − 1) / `temperature`) for all pairs of unit vectors.

    Cosines are at most 1, so no pass is needed to find the maximum.
    """
    return jnp.exp((matmul(lhs, rhs, dtype, transpose_rhs=True) - 1) / temperature)


def compute_matching_cues(
    query: Float[Array, "n c"],
    keys: Float[Array, "k m c"],
    masks: Float[Array, "k m classes"],
    valid: Float[Array, "k m"],
    temperature: float,
    dtype: DTypeLike,
) -> MatchingCues:
    """Computes attention from the query to the support (PCNet's Eq. 1) and back, for one backbone layer.

    It processes one shot at a time, and skips shots that are padding.

    Args:
        query: the query's tokens.
        keys: the tokens of the k support images.
        masks: the fraction of each support token that each class covers.
        valid: the fraction of each support token that is neither ignored nor padding.
        temperature: the softmax temperature.
        dtype: the type of the inputs of the product of `query` and `keys`.
    """
    class_count = masks.shape[-1]
    region_weights = jnp.concatenate(compute_foreground_background_weights(masks, valid), axis=-1)

    def estimate_max_cosine(affinity_sum: Array) -> Array:
        """Returns the log-sum-exp of the cosines in a sum of affinities, minus 0.5 to center it."""
        return 0.5 + temperature * jnp.log(affinity_sum + 1e-15)

    def add_shot(sums: Array, shot: _ShotTokens) -> tuple[Array, Float[Array, " m"]]:
        affinities = compute_affinities(shot.keys, query, temperature, dtype)
        # These normalize the backward softmax, from each support token over the query's tokens.
        row_sums = affinities.sum(axis=1, keepdims=True) + _EPSILON
        values = [shot.region_weights, shot.region_weights / row_sums, shot.masks, shot.valid[:, None]]
        return sums + jnp.concatenate(values, axis=1).T @ affinities, estimate_max_cosine(row_sums[:, 0])

    def skip_shot(sums: Array, _: _ShotTokens) -> tuple[Array, Float[Array, " m"]]:
        return sums, jnp.zeros(keys.shape[1])

    def add_shot_unless_padding(sums: Array, shot: _ShotTokens) -> tuple[Array, Float[Array, " m"]]:
        return jax.lax.cond(shot.valid.any(), add_shot, skip_shot, sums, shot)

    sums, support_max_cosines = jax.lax.scan(
        add_shot_unless_padding if len(keys) > 1 else add_shot,
        jnp.zeros((5 * class_count + 1, len(query))),
        _ShotTokens(keys, region_weights, masks, valid),
    )
    to_foreground, to_background, from_foreground, from_background, to_mask = sums[:-1].reshape(5, class_count, -1)
    to_valid = sums[-1]
    areas = region_weights.sum(axis=(0, 1)) + 1e-6
    foreground_cosine, background_cosine = estimate_max_cosine(to_foreground), estimate_max_cosine(to_background)
    token_cues = [
        to_mask / (to_valid + _EPSILON),
        3 * foreground_cosine,
        3 * background_cosine,
        jnp.tanh(5 * (foreground_cosine - background_cosine)),
        jnp.log1p(from_foreground * len(query) / areas[:class_count, None]) / 2,
        jnp.log1p(from_background * len(query) / areas[class_count:, None]) / 2,
    ]
    mean_max_cosines = jnp.einsum("km,kmc->c", support_max_cosines, region_weights) / areas
    return MatchingCues(jnp.stack(token_cues, axis=-1), 3 * mean_max_cosines.reshape(2, class_count).T)


def fit_ridge(
    tokens: Float[Array, "m c"],
    masks: Float[Array, "m classes"],
    valid: Float[Array, " m"],
    solver: RidgeSolverConfig,
) -> Float[Array, "classes c+1"]:
    """Fits a ridge classifier for each class, with targets ±1 and equal total weight for foreground and background.

    Returns:
        Each classifier's coefficients, followed by its bias.
    """
    design = jnp.pad(tokens.astype(jnp.float32), ((0, 0), (0, 1)), constant_values=1)
    foreground, background = (
        weights.T / (2 * weights.sum(axis=0)[:, None] + 1e-6)
        for weights in compute_foreground_background_weights(masks, valid)
    )
    sample_weights = foreground + background
    targets = jnp.matmul(foreground - background, design, precision="highest")
    return solve_weighted_ridge(design, sample_weights, targets, solver)


def compute_ridge_scores(
    query: Float[Array, "n c"], classifiers: Float[Array, "classes c+1"]
) -> Float[Array, "classes n"]:
    """Applies the `classifiers` from `fit_ridge` to each query token."""
    return classifiers[:, :-1] @ query.T + classifiers[:, -1:]


def compute_whitened_similarity(
    query: Float[Array, "n c"], prototypes: Float[Array, "p c"], solver: RidgeSolverConfig
) -> Float[Array, "p n"]:
    """Computes each token's similarity to each prototype after whitening by the query's covariance.

    This discounts what a prototype has in common with distractors in the query, which the support may not contain.
    """
    mean = query.mean(axis=0)
    centered_query, centered_prototypes = query - mean, prototypes - mean
    uniform_weights = jnp.full((len(prototypes), len(query)), 1 / len(query))
    directions = solve_weighted_ridge(centered_query, uniform_weights, centered_prototypes, solver)
    similarity = directions @ centered_query.T
    return similarity / (jnp.sum(directions * centered_prototypes, axis=1, keepdims=True) + 1e-6)


def compute_query_prototypes(
    query: Float[Array, "layers n c"], probability: Float[Array, "classes n"]
) -> Float[Array, "layers 2*classes c"]:
    """Pools the query's tokens into foreground and background prototypes, weighted by a predicted `probability`."""
    foreground = probability / (probability.max(axis=1, keepdims=True) + 1e-6)
    weights = jnp.concatenate([foreground**3, (1 - probability) ** 3])
    return l2_normalize(jnp.einsum("pn,lnc->lpc", weights, query))


def compute_prototype_cosines(
    query: Float[Array, "layers n c"], prototypes: Float[Array, "layers 2*classes c"]
) -> Float[Array, "classes n 2*layers"]:
    """Computes each token's rescaled cosine with each class's foreground and background prototypes."""
    cosines = jnp.einsum("lpc,lnc->lpn", prototypes, query).transpose(1, 2, 0)
    return 3 * jnp.concatenate(jnp.split(cosines, 2), axis=-1) - 1


def compare_prototypes(
    lhs: Float[Array, "layers 2*classes c"], rhs: Float[Array, "layers 2*classes c"]
) -> Float[Array, "classes 4*layers"]:
    """Computes the four rescaled cosines between two pairs of foreground and background prototypes."""
    cosines = [jnp.sum(a * b, axis=-1) for a in jnp.split(lhs, 2, axis=1) for b in jnp.split(rhs, 2, axis=1)]
    return 3 * jnp.concatenate(cosines).T - 1


def standardize_cues(cues: Float[Array, "classes n c"]) -> Float[Array, "classes n c"]:
    """Standardizes each cue over the image's tokens, so that it stays informative where all cosines are high."""
    centered = cues - cues.mean(axis=1, keepdims=True)
    return jnp.arcsinh(centered * jax.lax.rsqrt(jnp.mean(centered**2, axis=1, keepdims=True) + 1e-3))
