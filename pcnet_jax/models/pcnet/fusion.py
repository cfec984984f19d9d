"""Progressive fusion of the PCC blocks' outputs, from deep to shallow (Eq. 8)."""

from collections.abc import Sequence

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.layers import ConvBlock, resize


class Fusion(nn.Module):
    """Projects each stage to `width` channels, then repeatedly upsamples, adds the next shallower one and convolves."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, stages: Sequence[Float[Array, "b _h _w _c"]]) -> Float[Array, "b h w width"]:
        """Fuses `stages`, ordered from shallow to deep, into one feature map at the shallowest stage's resolution."""
        projected = [
            ConvBlock((self.width // 2, self.width), self.dtype, name=f"stage{i}")(x) for i, x in enumerate(stages)
        ]
        fused = projected[-1]
        for i in reversed(range(len(projected) - 1)):
            merged = projected[i] + resize(fused, projected[i].shape[1:3])
            fused = ConvBlock((self.width,) * 3, self.dtype, name=f"merge{i}")(merged)
        return fused
