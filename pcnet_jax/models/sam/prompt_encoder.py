"""SAM 2.1's prompt encoder, which embeds points and a box as tokens, and a previous mask as a feature map."""

import enum
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcnet_jax.models.layers import space_to_depth
from pcnet_jax.models.ops.activations import gelu
from pcnet_jax.models.ops.linear import Dense

EMBED_DIM = 256


class PointType(enum.IntEnum):
    """The role of a point in a prompt. Each prompt has one `END`, and `PADDING` keeps its arrays' shapes fixed."""

    BACKGROUND = 0
    FOREGROUND = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3
    END = 4
    PADDING = 5


class SamPrompt(NamedTuple):
    """The prompt for one object.

    Attributes:
        points: (x, y), as fractions of the image's size. A box is its two corners.
        point_types: each point's `PointType`.
        logits: a previous mask's logits, at stride 4.
        has_logits: whether to use `logits`.
    """

    points: Float[Array | np.ndarray, "n 2"]
    point_types: Int[Array | np.ndarray, " n"]
    logits: Float[Array | np.ndarray, "g g"]
    has_logits: Bool[Array | np.ndarray, ""]


class PromptEmbeddings(NamedTuple):
    """The result of `PromptEncoder`. `cells` are those of the image's feature map at stride 16.

    Attributes:
        sparse: one token per point.
        dense: the mask embedding, to be added to the image's features.
        image_positions: the image's position embedding.
    """

    sparse: Float[Array, "n c"]
    dense: Float[Array, "cells c"]
    image_positions: Float[Array, "cells c"]


def _compute_angles(coordinates: Array | np.ndarray, frequencies: Float[Array, " f"]) -> Float[Array, "n f"]:
    """Returns the angles of the random Fourier features of `coordinates`, from 0 to 1, along one axis."""
    return (2 * coordinates[:, None] - 1) * frequencies


def _embed_grid_positions(size: int, frequencies_xy: Float[Array, "2 f"]) -> Float[Array, "size size 2*f"]:
    """Returns sin(x + y) and cos(x + y), where x and y are the angles of each cell's center.

    With the angle sum identities, sines and cosines are computed once per row and column, instead of once per cell.
    """
    centers = (np.arange(size, dtype=np.float32) + 0.5) / size
    x, y = _compute_angles(centers, frequencies_xy[0]), _compute_angles(centers, frequencies_xy[1])
    sin_x, cos_x = jnp.sin(x), jnp.cos(x)
    column_terms = jnp.stack([jnp.hstack([sin_x, cos_x]), jnp.hstack([cos_x, -sin_x])])
    row_terms = jnp.tile(jnp.stack([jnp.cos(y), jnp.sin(y)]), 2)
    return jnp.einsum("kyc,kxc->yxc", row_terms, column_terms, precision="highest")


class PromptEncoder(nn.Module):
    """Embeds a `SamPrompt`, in float32."""

    @nn.compact
    def __call__(self, prompt: SamPrompt) -> PromptEmbeddings:
        frequencies_xy = 2 * np.pi * self.param("frequencies", nn.initializers.normal(1.0), (2, EMBED_DIM // 2))

        angles = _compute_angles(prompt.points[:, 0], frequencies_xy[0])
        angles += _compute_angles(prompt.points[:, 1], frequencies_xy[1])
        has_position = prompt.point_types < PointType.END
        point_positions = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1) * has_position[:, None]
        type_embeddings = self.param("kinds", nn.initializers.normal(1.0), (PointType.END + 1, EMBED_DIM))
        sparse = point_positions + type_embeddings[jnp.minimum(prompt.point_types, PointType.END)]

        x = jnp.asarray(prompt.logits)[..., None]
        for layer, channels in enumerate((4, 16), start=1):
            # A 2 × 2 convolution with stride 2 is a dense layer after `space_to_depth`.
            x = Dense(channels, name=f"conv{layer}")(space_to_depth(x))
            x = gelu(nn.LayerNorm(name=f"layer_norm{layer}")(x))
        no_mask_embedding = self.param("no_mask", nn.initializers.zeros, (EMBED_DIM,))
        dense = jnp.where(prompt.has_logits, Dense(EMBED_DIM, name="conv3")(x), no_mask_embedding)

        image_positions = _embed_grid_positions(len(x), frequencies_xy)
        return PromptEmbeddings(sparse, dense.reshape(-1, EMBED_DIM), image_positions.reshape(-1, EMBED_DIM))
