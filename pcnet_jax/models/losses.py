"""Segmentation losses on one query's logits, and the registry of losses that recipes add.

In every function, `mask` is the fraction of each cell that each class covers, and `valid` is the fraction that is not
ignored. Ignored pixels therefore count as neither foreground nor background.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcnet_jax.models.base import Prediction

ExtraLoss = Callable[[Prediction, Float[Array, "classes h w"], Float[Array, "h w"], PRNGKeyArray], Float[Array, ""]]
EXTRA_LOSSES: dict[str, ExtraLoss] = {}


def register_loss(name: str, loss: ExtraLoss) -> None:
    """Registers a loss, which a recipe enables by giving it a weight in `train.extra_losses`.

    Args:
        name: its key in `train.extra_losses`.
        loss: called as `loss(prediction, mask, valid, key)`, and returns the scalar loss of one episode. The random
            `key`, for dropout or sampling, depends only on the seed, the step and the episode's index in the batch.
    """
    EXTRA_LOSSES[name] = loss


def prepend_background_logit(logits: Float[Array, "classes h w"]) -> Float[Array, "1+classes h w"]:
    """Inserts the background's logit as class 0. It is always 0, because the other logits are relative to it."""
    return jnp.pad(logits, ((1, 0), (0, 0), (0, 0)))


def compute_bce_loss(
    logits: Float[Array, "classes h w"], mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
) -> Float[Array, ""]:
    """Computes the binary cross-entropy, averaged over classes and valid pixels."""
    total = jnp.sum(valid * jax.nn.softplus(logits) - mask * logits)
    return total / (len(logits) * jnp.maximum(valid.sum(), 1e-6))


def compute_cross_entropy_loss(
    logits: Float[Array, "classes h w"], mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
) -> Float[Array, ""]:
    """Computes the softmax cross-entropy of mutually exclusive classes, averaged over valid pixels."""
    total = jnp.sum(valid * jax.nn.logsumexp(prepend_background_logit(logits), axis=0)) - jnp.sum(mask * logits)
    return total / jnp.maximum(valid.sum(), 1e-6)


def compute_dice_loss(
    logits: Float[Array, "classes h w"], mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
) -> Float[Array, " classes"]:
    """Computes each class's Dice loss, which weights a small object as much as a large one.

    The terms are squared, so that the optimal probability of a partly covered cell is its value in `mask`.
    """
    probability = jax.nn.sigmoid(logits) * valid
    return jnp.sum((probability - mask) ** 2, axis=(1, 2)) / (jnp.sum(probability**2 + mask**2, axis=(1, 2)) + 1e-3)


def compute_jaccard_loss(
    logits: Float[Array, "classes h w"], mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
) -> Float[Array, " classes"]:
    """Computes 1 − soft IoU for each class.

    On ambiguous pixels it favours the prediction with the highest IoU, so the logits need no bias after training.
    """
    probability = jax.nn.sigmoid(logits) * valid
    intersection = jnp.sum(jnp.minimum(probability, mask), axis=(1, 2))
    union = jnp.sum(jnp.maximum(probability, mask), axis=(1, 2))
    return 1 - intersection / (union + 1e-3)
