"""An image-guided decoder, which upsamples logits from the patch grid and aligns them with the image's edges."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcnet_jax.models.layers import concatenate_shared_features, depth_to_space, pool_2x2, resize, space_to_depth
from pcnet_jax.models.ops.linear import NarrowConv

UPSAMPLING_FACTOR = 8  # The ratio of the logits' resolution to the patch grid's.
_EMBEDDING_CHANNELS = 6  # Three color channels and three learned ones.


class EdgeDecoderOutput(NamedTuple):
    """The result of `EdgeDecoder` for an h × w patch grid."""

    logits: Float[Array, "classes 8*h 8*w"]
    middle_logits: Float[Array, "classes 2*h 2*w"]
    fine_guide: Float[Array, "4*h 4*w _g"]


def _blur(x: Float[Array, "b h w c"], sigma: float) -> Float[Array, "b h w c"]:
    """Applies an unnormalized Gaussian filter."""

    def build_weights(size: int) -> Float[Array, "size size"]:
        return jnp.exp(-0.5 * ((jnp.arange(size)[:, None] - jnp.arange(size)) / sigma) ** 2)

    return jnp.einsum("yi,bijc,xj->byxc", build_weights(x.shape[1]), x, build_weights(x.shape[2]))


def compute_matting_cue(
    embedding: Float[Array, "1 2*h 2*w e"], logits: Float[Array, "classes h w 1"], radius: float
) -> Float[Array, "classes 2*h 2*w 1"]:
    """Projects each pixel's embedding onto the line from the local background mean to the local foreground mean.

    Args:
        embedding: the pixels' embeddings, at twice the resolution of `logits`.
        logits: the coarse prediction, which defines foreground and background.
        radius: the standard deviation of the local means' Gaussian window, in cells of `logits`.

    Returns:
        Values from −1 to 1, which are positive nearer to the foreground.
    """
    probability = jax.nn.sigmoid(jax.lax.stop_gradient(logits))
    # The added channel of ones accumulates the weights that normalize the means.
    coarse = jnp.pad(pool_2x2(embedding), ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=1)
    sums = _blur(jnp.concatenate([probability**2 * coarse, (1 - probability) ** 2 * coarse]), radius)
    foreground, background = jnp.split(sums[..., :-1] / (sums[..., -1:] + 1e-6), 2)
    direction = (foreground - background) / (jnp.sum((foreground - background) ** 2, axis=-1, keepdims=True) + 0.05)
    offset = jnp.sum(direction * (foreground + background) / 2, axis=-1, keepdims=True)
    classifier = resize(jnp.concatenate([direction, offset], axis=-1), embedding.shape[1:3])
    return jnp.tanh(jnp.sum(classifier[..., :-1] * embedding, axis=-1, keepdims=True) - classifier[..., -1:])


class UpsamplingBlock(nn.Module):
    """Doubles the resolution, and adds a residual predicted from the image to the upsampled logits.

    Attributes:
        width: the number of hidden channels.
        depth: the number of residual convolutions.
        matting_radius: the `radius` of `compute_matting_cue`.
        output_channels: the number of logits per pixel.
    """

    width: int
    depth: int
    matting_radius: float
    output_channels: int = 1

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "classes h w _c"],
        logits: Float[Array, "classes h w 1"],
        guide: Float[Array, "1 2*h 2*w _g"],
        colors: Float[Array, "1 2*h 2*w 3"],
        pixel_cues: Float[Array, "classes 2*h 2*w _cues"],
    ) -> tuple[Float[Array, "classes 2*h 2*w width"], Float[Array, "classes 2*h 2*w output_channels"]]:
        """Returns the new hidden features and logits."""
        embedding = jnp.concatenate([colors, nn.Dense(_EMBEDDING_CHANNELS - 3, name="embedding")(guide)], axis=-1)
        coarse = jnp.concatenate([nn.Dense(self.width // 2 - 1, name="carry")(hidden), logits], axis=-1)
        upsampled = resize(coarse, guide.shape[1:3])
        upsampled_hidden, upsampled_logits = upsampled[..., :-1], upsampled[..., -1:]
        matting_cue = compute_matting_cue(embedding, logits, self.matting_radius)
        color_cues, extra_cues = pixel_cues[..., :2], pixel_cues[..., 2:]
        x = jnp.concatenate([upsampled_hidden, jnp.tanh(upsampled_logits / 3), matting_cue, color_cues], axis=-1)
        # The extra cues are the last channels, so that a decoder with them can be warm-started from one without.
        x = jnp.concatenate([concatenate_shared_features(x, guide[0]), extra_cues], axis=-1)
        x = nn.relu(nn.Dense(self.width, name="mix")(x))
        for i in range(self.depth):
            x += nn.relu(NarrowConv(self.width, name=f"conv{i}")(x))
        residual = nn.Dense(self.output_channels, kernel_init=nn.initializers.zeros, name="logit")(x)
        return x, upsampled_logits + 2 * residual


class EdgeDecoder(nn.Module):
    """Upsamples by 8: two `UpsamplingBlock`s, of which the second predicts 2 × 2 logits per pixel.

    Attributes:
        matting_radius: the `radius` of `compute_matting_cue`.
        fine_depth: the number of residual convolutions in the second block.
    """

    matting_radius: float
    fine_depth: int

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "classes h w c"],
        logits: Float[Array, "classes h w 1"],
        colors: Float[Array, "1 8*h 8*w 3"],
        pixel_cues: Float[Array, "classes 4*h 4*w _cues"],
    ) -> EdgeDecoderOutput:
        # The guide features do not depend on the class, so all classes share them.
        fine_guide = nn.relu(NarrowConv(16, name="fine_guide")(space_to_depth(colors)))
        middle_guide = nn.relu(nn.Dense(24, name="middle_guide")(space_to_depth(fine_guide)))
        fine_colors = pool_2x2(colors)

        middle_block = UpsamplingBlock(32, 2, self.matting_radius, name="middle")
        hidden, middle_logits = middle_block(hidden, logits, middle_guide, pool_2x2(fine_colors), pool_2x2(pixel_cues))
        fine_block = UpsamplingBlock(16, self.fine_depth, self.matting_radius, output_channels=4, name="fine")
        _, fine_logits = fine_block(hidden, middle_logits, fine_guide, fine_colors, pixel_cues)
        return EdgeDecoderOutput(depth_to_space(fine_logits)[..., 0], middle_logits[..., 0], fine_guide[0])
