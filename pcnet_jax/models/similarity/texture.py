"""Cues finer than a patch: linear classifiers on a fixed bank of color and contrast filters, fitted to the support."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcnet_jax.models.similarity.ridge import RidgeSolverConfig, solve_ridge_system

Planes = Float[Array, "_planes h h"]

_SALIENCY_FILTER_COUNT = 4


def _blur(planes: Planes, sigma: float) -> Planes:
    """Applies a Gaussian filter that is renormalized at the borders."""
    positions = jnp.arange(planes.shape[-1])
    weights = jnp.exp(-0.5 * ((positions[:, None] - positions) / sigma) ** 2)
    weights /= weights.sum(axis=0)
    for _ in range(2):  # Each pass filters the last axis and transposes the result.
        planes = (planes.reshape(-1, len(positions)) @ weights).reshape(planes.shape).swapaxes(1, 2)
    return planes


def _normalize_contrast(band: Planes) -> Planes:
    """Divides each plane by its root mean square, so that exposure has little effect."""
    return jnp.arcsinh(band * jax.lax.rsqrt(jnp.mean(band**2, axis=(1, 2), keepdims=True) + 1e-3))


def apply_filter_bank(colors: Float[Array, "h h 3"]) -> Float[Array, "f h h"]:
    """Returns the filter responses of an image in opponent colors.

    The first `_SALIENCY_FILTER_COUNT` responses measure local contrast, and are cues for any class. The last is the
    constant 1, for the classifiers' bias.
    """
    planes = colors.transpose(2, 0, 1)  # Plane 0 is brightness, and the other two are chroma.
    fine, medium, coarse = (_blur(planes, sigma) for sigma in (0.7, 3.0, 16.0))
    # These differences of Gaussians respond to thin lines and to blobs.
    lines, blobs = _normalize_contrast(fine - medium), _normalize_contrast(fine - coarse)
    high_pass = planes[:1] - fine[:1]
    log_energy = jnp.log(_blur(jnp.abs(high_pass), 2.0) + 0.003) / 2
    responses = [
        lines[:1],
        blobs[:1],
        jnp.abs(lines[1:]).sum(axis=0, keepdims=True) / 2,
        jnp.abs(blobs[1:]).sum(axis=0, keepdims=True) / 2,
        lines[1:],
        blobs[1:],
        jnp.abs(lines[:1]),
        jnp.abs(blobs[:1]),
        _normalize_contrast(medium[:1] - coarse[:1]),
        _normalize_contrast(high_pass),
        fine,
        fine**2,
        log_energy + 2,
        log_energy - log_energy.mean(),
        jnp.ones_like(log_energy),
    ]
    return jnp.concatenate(responses)


def compute_moments(
    responses: Float[Array, "f h h"], masks: Float[Array, "h h classes"], valid: Float[Array, "h h"]
) -> Float[Array, "3 classes f f"]:
    """Computes one shot's weighted Gram matrices of the filter responses. Those of several shots can be summed.

    Returns:
        The matrices of each class's foreground, of the background adjacent to it, and of its whole background.
    """
    foreground = masks.transpose(2, 0, 1)
    class_count = len(foreground)
    background = jnp.maximum(valid - foreground, 0) ** 2
    region_weights = jnp.concatenate([foreground**2, background * _blur(foreground, 3.0), background])
    design = responses.reshape(len(responses), -1)

    def compute_gram(weights: Float[Array, " pixels"]) -> Float[Array, "f f"]:
        return jnp.einsum("an,bn->ab", design * weights, design, precision="highest")

    grams = jax.lax.map(compute_gram, region_weights.reshape(3 * class_count, -1))
    return grams.reshape(3, class_count, *grams.shape[1:])


def fit_classifiers(
    moments: Float[Array, "3 classes f f"], solver: RidgeSolverConfig
) -> tuple[Float[Array, "classes 2 f"], Float[Array, "classes 2"]]:
    """Fits two class-balanced ridge classifiers per class: against the adjacent background and the whole background.

    Returns:
        The classifiers' coefficients, and each classifier's goodness of fit from 0 to 1.
    """
    # The last response is 1, so the last column holds the sums of the responses, and its last entry the total weight.
    means = moments / (2 * moments[..., -1:, -1:] + 1e-6)
    foreground, backgrounds = means[:1], means[1:]
    grams, targets = foreground + backgrounds, foreground[..., -1] - backgrounds[..., -1]

    def solve(gram: Array, target: Array) -> Array:
        return solve_ridge_system(lambda x: jnp.matmul(gram, x, precision="highest"), target, solver)

    coefficients = jax.vmap(jax.vmap(solve))(grams, targets)
    return coefficients.swapaxes(0, 1), jnp.sum(coefficients * targets, axis=-1).T


def compute_texture_cues(
    responses: Float[Array, "f h h"], classifiers: Float[Array, "classes 2 f"]
) -> Float[Array, "classes h h 6"]:
    """Returns the scores of each class's two `classifiers`, followed by the class-independent saliency responses."""
    class_count, filter_count = len(classifiers), len(responses)
    scores = jnp.arcsinh(2 * classifiers.reshape(-1, filter_count) @ responses.reshape(filter_count, -1))
    scores = scores.reshape(class_count, 2, *responses.shape[1:])
    saliency = responses[:_SALIENCY_FILTER_COUNT]
    saliency = jnp.broadcast_to(saliency, (class_count, *saliency.shape))
    return jnp.concatenate([scores, saliency], axis=1).transpose(0, 2, 3, 1)
