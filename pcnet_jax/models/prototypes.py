"""Class prototypes (Eq. 2 and 10 of the PCNet paper) and reverse prototype distillation (RPD, Eq. 4 to 7)."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcnet_jax.models.ops.activations import l2_normalize
from pcnet_jax.models.ops.matmul import matmul


def sum_masked_averages(
    feature_maps: Iterable[Float[Array, "k h w c"]], masks: Float[Array, "k h w classes"]
) -> Float[Array, "classes maps c"]:
    """Applies masked average pooling to each shot, and sums over the shots. A shot without the class adds 0."""
    class_count = masks.shape[-1]
    weights = masks / jnp.maximum(masks.sum(axis=(1, 2), keepdims=True), 1e-12)
    # Pad to two rows: on a CPU, XLA runs a product with one row as a scalar loop.
    weights = jnp.pad(weights.reshape(-1, class_count).T, ((0, max(0, 2 - class_count)), (0, 0)))
    sums = [matmul(weights, x.reshape(-1, x.shape[-1]), x.dtype) for x in feature_maps]
    return jnp.stack(sums, axis=1)[:class_count]


def compute_prototypes(sums: Sequence[Float[Array, "classes maps c"]]) -> Float[Array, "classes maps c"]:
    """Combines results of `sum_masked_averages` into the L2-normalized mean over the shots that contain each class.

    The normalization makes it unnecessary to divide by the number of those shots.
    """
    return l2_normalize(jnp.stack(list(sums)).sum(axis=0))


def compute_mean_area_fraction(area_fractions: Float[Array, "k classes"]) -> Float[Array, " classes"]:
    """Returns the fraction of an image that each class covers, averaged over the shots that contain the class."""
    return area_fractions.sum(axis=0) / jnp.maximum(jnp.count_nonzero(area_fractions, axis=0), 1)


def compute_rpd_loss(prototypes: Float[Array, "*n maps c"], temperature: float) -> Float[Array, "*n"]:
    """Computes the reverse prototype distillation loss: Σ KL(deeper ‖ shallower) over adjacent feature maps.

    Args:
        prototypes: the projected prototypes, from shallow to deep. In each pair the deeper one is the teacher, and
            gets no gradient.
        temperature: divides the prototypes before the softmax over their channels.
    """
    log_probability = jax.nn.log_softmax(prototypes / temperature)
    student, teacher = log_probability[..., :-1, :], jax.lax.stop_gradient(log_probability[..., 1:, :])
    return jnp.sum(jnp.exp(teacher) * (teacher - student), axis=(-2, -1))
