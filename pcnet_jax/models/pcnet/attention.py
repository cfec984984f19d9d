"""The cross-attention of the PCC block (Eq. 1), which turns one backbone stage's feature maps into pixel-wise cues."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.attention import merge_heads, split_heads
from pcnet_jax.models.ops.linear import Dense
from pcnet_jax.models.pcnet.mask_attention import compute_mask_attention

# ResNet50's feature maps have a standard deviation near 3. With this gain, the initial softmax is neither uniform nor
# saturated.
_INITIAL_GAIN = 0.2
_VALUE_KERNEL_INIT = nn.initializers.variance_scaling(_INITIAL_GAIN**2, "fan_in", "truncated_normal")
_VALUE_HEAD_DIM = 4


class SupportTokens(TypedDict):
    """One stage's support tokens, concatenated over the shots. Saved supports store these keys and layouts.

    The batch axis `b` is the stage's feature maps in `CrossAttention`, and classes × feature maps in
    `MaskedFeatureAttention`. The first has `masks` and the second has `values`.
    """

    keys: Float[Array, "b*heads tokens d"]
    valid: Float[Array, " tokens"]
    masks: NotRequired[Float[Array, "tokens classes"]]
    values: NotRequired[Float[Array, "b*heads tokens v"]]


def concatenate_shots(shots: Sequence[SupportTokens]) -> SupportTokens:
    """Concatenates the shots along the token axis, so that one softmax covers all of them (Eq. 10)."""

    def concatenate_tokens(*arrays: Array) -> Array:
        return jnp.concatenate(arrays, axis=max(arrays[0].ndim - 2, 0))

    return jax.tree.map(concatenate_tokens, *shots)


def build_sinusoidal_embedding(token_count: int, channels: int) -> Float[np.ndarray, "tokens channels"]:
    """Returns the Transformer's 1-D position embedding, with sines and cosines interleaved."""
    angles = np.arange(token_count)[:, None] / 10_000 ** (np.arange(0, channels, 2) / channels)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(token_count, channels).astype(np.float32)


def _init_centering_kernel(_key: Array, shape: tuple[int, int]) -> Float[Array, "c c"]:
    """Returns a scaled projection that subtracts each token's mean over its channels.

    That mean accounts for half of the deepest feature maps' variance, and carries no information about the class.
    """
    return _INITIAL_GAIN * (jnp.eye(*shape) - 1 / shape[0])


class HeadProjection(nn.Module):
    """Computes a stage's queries or keys: adds the position embedding, projects c → c, and splits the heads."""

    num_heads: int
    use_bias: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features: Float[Array, "maps k h w c"]) -> Float[Array, "maps k*h*w heads d"]:
        map_count, shot_count, height, width, channels = features.shape
        x = features.reshape(map_count, shot_count, height * width, channels)
        x = x + build_sinusoidal_embedding(height * width, channels)
        x = Dense(channels, self.dtype, self.use_bias, _init_centering_kernel, name="dense")(x)
        return x.reshape(map_count, -1, self.num_heads, channels // self.num_heads)


class CrossAttention(nn.Module):
    """Attention from the query's tokens to the support's tokens, with the support's masks as values."""

    num_heads: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.query = HeadProjection(self.num_heads, use_bias=True, dtype=self.dtype)
        # A bias on the keys would add a constant to each row of scores, which the softmax cancels.
        self.key = HeadProjection(self.num_heads, use_bias=False, dtype=self.dtype)

    def encode(
        self, features: Float[Array, "maps k h w c"], masks: Float[Array, "k h w classes"], valid: Float[Array, "k h w"]
    ) -> SupportTokens:
        """Computes the keys and values of k support images. `masks` and `valid` are as in `Shots`."""
        keys = merge_heads(self.key(features).astype(self.dtype))
        return {"keys": keys, "masks": masks.reshape(valid.size, -1), "valid": valid.reshape(-1)}

    def __call__(
        self, features: Float[Array, "maps h w c"], support: SupportTokens
    ) -> Float[Array, "classes h w maps"]:
        """Returns the query's pixel-wise cues: one channel per feature map, averaged over the heads."""
        map_count, height, width, _ = features.shape
        cues = self._attend(self.query(features[:, None]), support["masks"][None, :, None], support)
        return cues.mean(axis=2).reshape(map_count, height, width, -1).transpose(3, 1, 2, 0)

    def _attend(
        self, queries: Float[Array, "b n heads d"], values: Float[Array, "#b m #heads v"], support: SupportTokens
    ) -> Float[Array, "b n heads v"]:
        keys = split_heads(support["keys"], self.num_heads)
        shot_count = len(support["valid"]) // queries.shape[1]
        return compute_mask_attention(queries, keys, values, support["valid"], self.dtype, shot_count)


class MaskedFeatureAttention(CrossAttention):
    """The baseline of the paper's Figure 9, whose keys and values are the support's masked features.

    The attention output is added to a projection of the query's features.
    """

    def setup(self) -> None:
        super().setup()
        value_channels = self.num_heads * _VALUE_HEAD_DIM
        self.value = Dense(value_channels, self.dtype, kernel_init=_VALUE_KERNEL_INIT)
        self.residual = Dense(value_channels, self.dtype, use_bias=False, kernel_init=_VALUE_KERNEL_INIT)

    def encode(
        self, features: Float[Array, "maps k h w c"], masks: Float[Array, "k h w classes"], valid: Float[Array, "k h w"]
    ) -> SupportTokens:
        masked = jnp.einsum("tkhwc,khwn->ntkhwc", features, masks).reshape(-1, *features.shape[1:])
        values = self.value(masked) * valid[..., None]
        values = values.reshape(len(masked), valid.size, self.num_heads, -1)
        return {"keys": merge_heads(self.key(masked)), "values": merge_heads(values), "valid": valid.reshape(-1)}

    def __call__(
        self, features: Float[Array, "maps h w c"], support: SupportTokens
    ) -> Float[Array, "classes h w maps*heads*v"]:
        map_count, height, width, _ = features.shape
        class_count = len(support["keys"]) // (map_count * self.num_heads)
        queries = jnp.tile(self.query(features[:, None]), (class_count, 1, 1, 1))
        attended = self._attend(queries, split_heads(support["values"], self.num_heads), support)
        attended = attended.reshape(class_count, map_count, height, width, -1).transpose(0, 2, 3, 1, 4)
        residual = self.residual(features).transpose(1, 2, 0, 3).reshape(height, width, -1)
        return nn.relu(attended.reshape(class_count, height, width, -1) + residual)
