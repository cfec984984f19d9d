"""PCNet's decoder, which upsamples the fused cues from stride 8 to logits at the input's size."""

import math

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.layers import ConvBlock, concatenate_shared_features, resize
from pcnet_jax.models.ops.linear import Dense

# The backbone's features are far larger than the fused cues, and would dominate them with the default initializer.
_SKIP_KERNEL_INIT = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")


class PCNetDecoder(nn.Module):
    """A convolutional decoder with skip connections from the query's features at strides 8 and 4."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        fused: Float[Array, "classes h w c"],
        stride8_features: Float[Array, "h w _c"],
        stride4_features: Float[Array, "_h _w _d"],
        size_hw: tuple[int, ...],
    ) -> tuple[Float[Array, "classes height width"], Float[Array, "_h _w _e"]]:
        """Returns the logits at `size_hw`, and the skip connection's projection of `stride4_features`."""

        def project(features: Array, name: str) -> Array:
            return Dense(self.width // 2, self.dtype, kernel_init=_SKIP_KERNEL_INIT, name=name)(features)

        def convolve(x: Array, widths: tuple[int, ...], name: str) -> Array:
            return ConvBlock(widths, self.dtype, num_groups=None, name=name)(x)

        stride8_skip = project(stride8_features, "skip_eighth")
        stride4_skip = project(stride4_features, "skip_quarter")
        x = convolve(concatenate_shared_features(fused, stride8_skip), (self.width,), "eighth")
        x = resize(x, stride4_skip.shape[:2])
        x = convolve(concatenate_shared_features(x, stride4_skip), (self.width, self.width // 2), "quarter")
        x = resize(x, [math.ceil(size / 2) for size in size_hw])
        x = convolve(x, (self.width // 4,), "half")
        logits = resize(nn.Conv(1, (3, 3), name="logit")(x), size_hw)[..., 0]
        return logits, stride4_skip
