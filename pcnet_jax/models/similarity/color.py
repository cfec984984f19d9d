"""Color cues: a diagonal Gaussian model of each class's foreground and background, in an opponent color space."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

# The rows are R, G and B. The columns are brightness, red minus green, and blue minus yellow.
_RGB_TO_OPPONENT = ((1.5, 4.0, -2.0), (1.5, -4.0, -2.0), (1.5, 0.0, 4.0))


def to_opponent_colors(images: UInt8[Array, "b s s 3"], size: int) -> Float[Array, "b size size 3"]:
    """Resizes RGB images to `size` × `size`, and converts them to zero-centered opponent colors."""
    planes = images.transpose(0, 3, 1, 2).astype(jnp.float32)  # The resize is far faster with channels first.
    planes = jax.image.resize(planes, (len(images), 3, size, size), "linear")
    return (planes.transpose(0, 2, 3, 1) / 255 - 0.5) @ jnp.array(_RGB_TO_OPPONENT)


def compute_color_statistics(
    colors: Float[Array, "*n 3"], weights: Float[Array, "*n regions"], min_variance: float
) -> Float[Array, "2 regions 3"]:
    """Returns each region's weighted mean color, stacked with its variance plus `min_variance`."""
    colors, weights = colors.reshape(-1, 3), weights.reshape(-1, weights.shape[-1]).T
    total_weight = weights.sum(axis=1, keepdims=True) + 1e-6
    mean = weights @ colors / total_weight
    mean_square = weights @ colors**2 / total_weight
    return jnp.stack([mean, jnp.maximum(mean_square - mean**2, 0) + min_variance])


def compute_color_cues(
    colors: Float[Array, "h w 3"], statistics: Float[Array, "2 2*classes 3"]
) -> Float[Array, "classes h w 2"]:
    """Compares each pixel's color with the support's `statistics`, from `compute_color_statistics`.

    Returns:
        The similarity to each class's foreground, and the squashed log-likelihood ratio of foreground to background.
    """
    mean, variance = statistics[:, :, None, None]
    channel_distances = ((colors[..., i] - mean[..., i]) ** 2 / variance[..., i] for i in range(3))
    squared_distance = sum(channel_distances, jnp.zeros(()))
    foreground_cost, background_cost = jnp.split(squared_distance + jnp.log(variance).sum(axis=-1), 2)
    similarity = 1 / (1 + squared_distance[: len(foreground_cost)] / 3)
    return jnp.stack([similarity, jnp.tanh((background_cost - foreground_cost) / 6)], axis=-1)
