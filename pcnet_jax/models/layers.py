"""Building blocks that several models share."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.linear import Conv
from pcnet_jax.models.ops.precision import get_activation_dtype


def resize(x: Float[Array, "b h w c"], size_hw: Sequence[int]) -> Float[Array, "b _h _w c"]:
    """Resizes feature maps bilinearly, at full precision if they are float32."""
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jax.image.resize(x, (x.shape[0], *size_hw, x.shape[3]), "linear", precision=precision)


def pool_2x2(x: Float[Array, "b h w c"]) -> Float[Array, "b h//2 w//2 c"]:
    """Halves the resolution by average pooling."""
    return sum((x[:, dy::2, dx::2] for dy in range(2) for dx in range(2)), jnp.zeros(())) / 4


def space_to_depth(x: Float[Array, "*b h w c"]) -> Float[Array, "*b h//2 w//2 4*c"]:
    """Moves each 2 × 2 block of pixels into the channel axis, in row-major order."""
    *batch, height, width, channels = x.shape
    x = x.reshape(*batch, height // 2, 2, width // 2, 2 * channels).swapaxes(-3, -2)
    return x.reshape(*batch, height // 2, width // 2, 4 * channels)


def depth_to_space(x: Float[Array, "*b h w c"]) -> Float[Array, "*b 2*h 2*w c//4"]:
    """Inverts `space_to_depth`."""
    *batch, height, width, channels = x.shape
    x = x.reshape(*batch, height, width, 2, channels // 2).swapaxes(-3, -2)
    return x.reshape(*batch, 2 * height, 2 * width, channels // 4)


def concatenate_shared_features(
    per_class: Float[Array, "classes h w c"], shared: Float[Array, "h w d"]
) -> Float[Array, "classes h w c+d"]:
    """Appends the channels of a class-independent feature map to each class's feature map."""
    return jnp.concatenate([per_class, jnp.broadcast_to(shared, (len(per_class), *shared.shape))], axis=-1)


class ConvBlock(nn.Module):
    """A stack of layers, each a 3 × 3 convolution, an optional group normalization and a ReLU.

    Attributes:
        widths: each layer's number of output channels.
        dtype: the type of the convolutions' inputs.
        num_groups: the number of normalization groups, or None for no normalization.
    """

    widths: Sequence[int]
    dtype: DTypeLike
    num_groups: int | None = 4

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w _c"]:
        activation_dtype = get_activation_dtype(self.dtype)
        for i, width in enumerate(self.widths):
            x = Conv(width, self.dtype, name=f"conv{i}")(x)
            if self.num_groups:
                x = nn.GroupNorm(self.num_groups, epsilon=1e-5, dtype=activation_dtype, name=f"norm{i}")(x)
            x = nn.relu(x)
        return x
