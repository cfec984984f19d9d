"""SAM 2.1's mask decoder: a two-way transformer between tokens and the image, and a hypernetwork per output mask."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pcnet_jax.models.ops.activations import gelu
from pcnet_jax.models.ops.linear import Dense
from pcnet_jax.models.ops.matmul import matmul, matmul_transposed_lhs
from pcnet_jax.models.sam.prompt_encoder import EMBED_DIM, PointType, PromptEncoder, SamPrompt

MASK_COUNT = 4  # One mask for an unambiguous prompt, then three candidates for an ambiguous one.
LAYER_COUNT = 2
MLP_DIM = 2048
_HEAD_COUNT = 8
# The output tokens are the object score token, which only video uses, the IoU token, and the mask tokens.
_OUTPUT_TOKEN_COUNT = 2 + MASK_COUNT

# The decoder is small, and its predicted IoUs rank the masks, so its activations stay in float32.
_Dense = functools.partial(Dense, float32_output=True)
_LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5)


class _DenseParams(nn.Module):
    """Returns a dense layer's kernel and bias without applying them."""

    @nn.compact
    def __call__(self, input_dim: int, output_dim: int) -> tuple[Array, Array]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (input_dim, output_dim))
        return kernel.astype(jnp.float32), self.param("bias", nn.initializers.zeros, (output_dim,))


class DecoderAttention(nn.Module):
    """Multi-head attention with `qkv_dim` channels in all heads together.

    There are few tokens and many image cells. So the cross-attention methods reorder their products, and apply the
    image's projections to the tokens instead. `queries` and `keys` include their position embeddings.
    """

    qkv_dim: int
    dtype: DTypeLike

    @nn.compact
    def attend_tokens_to_tokens(
        self, queries: Float[Array, "n c"], values: Float[Array, "n c"], is_valid: Bool[Array, " n"]
    ) -> Float[Array, "n c"]:
        """Computes self-attention, in which `queries` are also the keys."""
        q, k = self._project_tokens("q_proj", queries, scale=True), self._project_tokens("k_proj", queries)
        weights = jax.nn.softmax(jnp.einsum("nhd,mhd->hnm", q, k), where=is_valid)
        attended = jnp.einsum("hnm,mhd->nhd", weights, self._project_tokens("v_proj", values))
        return _Dense(EMBED_DIM, self.dtype, name="o_proj")(attended.reshape(len(queries), -1))

    @nn.compact
    def attend_tokens_to_image(
        self, queries: Float[Array, "n c"], keys: Float[Array, "cells c"], values: Float[Array, "cells c"]
    ) -> Float[Array, "n c"]:
        key_kernel, _ = self._get_image_projection("k_proj")  # The softmax cancels the keys' bias.
        value_kernel, value_bias = self._get_image_projection("v_proj")
        q = self._project_tokens("q_proj", queries, scale=True)
        folded_queries = jnp.einsum("nhd,chd->hnc", q, key_kernel).reshape(-1, EMBED_DIM)
        scores = matmul(folded_queries, keys, self.dtype, transpose_rhs=True)
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        pooled = matmul(weights, values, self.dtype) / weights.sum(axis=-1, keepdims=True)
        attended = jnp.einsum("hnc,chd->nhd", pooled.reshape(_HEAD_COUNT, -1, EMBED_DIM), value_kernel) + value_bias
        return _Dense(EMBED_DIM, self.dtype, name="o_proj")(attended.reshape(len(queries), -1))

    @nn.compact
    def attend_image_to_tokens(
        self,
        queries: Float[Array, "cells c"],
        keys: Float[Array, "n c"],
        values: Float[Array, "n c"],
        is_valid: Bool[Array, " n"],
    ) -> Float[Array, "cells c"]:
        query_kernel, query_bias = self._get_image_projection("q_proj")
        k = self._project_tokens("k_proj", keys, scale=True)
        folded_keys = jnp.einsum("nhd,chd->nhc", k, query_kernel).reshape(-1, EMBED_DIM)
        score_bias = jnp.where(is_valid[:, None], jnp.sum(k * query_bias, axis=-1), -jnp.inf)
        scores = matmul(folded_keys, queries, self.dtype, transpose_rhs=True)
        scores = scores.reshape(*score_bias.shape, -1) + score_bias[..., None]  # (n, heads, cells)
        weights = jax.nn.softmax(scores, axis=0).reshape(-1, len(queries))
        output_kernel, output_bias = _DenseParams(name="o_proj")(self.qkv_dim, EMBED_DIM)
        v = self._project_tokens("v_proj", values)
        folded_values = jnp.einsum("nhd,hdc->nhc", v, output_kernel.reshape(_HEAD_COUNT, -1, EMBED_DIM))
        return matmul_transposed_lhs(weights, folded_values.reshape(-1, EMBED_DIM), self.dtype) + output_bias

    @nn.nowrap
    def _project_tokens(self, name: str, tokens: Float[Array, "n c"], scale: bool = False) -> Float[Array, "n heads d"]:
        x = _Dense(self.qkv_dim, self.dtype, name=name)(tokens).reshape(len(tokens), _HEAD_COUNT, -1)
        return x * x.shape[-1] ** -0.5 if scale else x

    @nn.nowrap
    def _get_image_projection(self, name: str) -> tuple[Float[Array, "c heads d"], Float[Array, "heads d"]]:
        kernel, bias = _DenseParams(name=name)(EMBED_DIM, self.qkv_dim)
        return kernel.reshape(EMBED_DIM, _HEAD_COUNT, -1), bias.reshape(_HEAD_COUNT, -1)


class Mlp(nn.Module):
    """Dense layers with `widths` output channels, and a ReLU between each two."""

    widths: tuple[int, ...]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "*n c"]) -> Float[Array, "*n _c"]:
        for index, width in enumerate(self.widths):
            x = _Dense(width, self.dtype, name=f"fc{index + 1}")(nn.relu(x) if index else x)
        return x


class TwoWayBlock(nn.Module):
    """Token self-attention, attention from the tokens to the image, an MLP, and attention from the image to the tokens.

    Attributes:
        is_first: whether the self-attention omits the position embedding and the residual connection.
    """

    is_first: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        tokens: Float[Array, "n c"],
        image: Float[Array, "cells c"],
        token_positions: Float[Array, "n c"],
        image_positions: Float[Array, "cells c"],
        is_valid: Bool[Array, " n"],
    ) -> tuple[Float[Array, "n c"], Float[Array, "cells c"]]:
        """Returns the updated `tokens` and `image`. `is_valid` is False for padding tokens."""
        self_attention = DecoderAttention(EMBED_DIM, self.dtype, name="self_attn")
        token_attention = DecoderAttention(EMBED_DIM // 2, self.dtype, name="cross_attn_token_to_image")
        image_attention = DecoderAttention(EMBED_DIM // 2, self.dtype, name="cross_attn_image_to_token")
        positioned_image = image + image_positions

        if self.is_first:
            tokens = self_attention.attend_tokens_to_tokens(tokens, tokens, is_valid)
        else:
            tokens += self_attention.attend_tokens_to_tokens(tokens + token_positions, tokens, is_valid)
        tokens = _LayerNorm(name="layer_norm1")(tokens)
        tokens += token_attention.attend_tokens_to_image(tokens + token_positions, positioned_image, image)
        tokens = _LayerNorm(name="layer_norm2")(tokens)
        tokens += Mlp((MLP_DIM, EMBED_DIM), self.dtype, name="mlp")(tokens)
        tokens = _LayerNorm(name="layer_norm3")(tokens)
        image += image_attention.attend_image_to_tokens(positioned_image, tokens + token_positions, tokens, is_valid)
        return tokens, _LayerNorm(name="layer_norm4")(image)


def to_nested_order(x: Float[Array, "b h h c"], levels: int) -> Float[Array, "b h h c"]:
    """Permutes the cells so that each 2 × 2 block is contiguous, recursively for `levels` levels (Z-order).

    In this order, each of the decoder's transposed convolutions is a dense layer and a reshape.
    """
    axis_sizes = (x.shape[1] >> levels, *[2] * levels)
    interleaved_axes = [axis for level in range(1, levels + 2) for axis in (level, level + levels + 1)]
    return x.reshape(len(x), *axis_sizes, *axis_sizes, -1).transpose(0, *interleaved_axes, -1).reshape(x.shape)


class MaskDecoder(nn.Module):
    """Predicts `MASK_COUNT` masks for one image and one prompt."""

    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, feature_maps: Sequence[Float[Array, "_h _h _c"]], prompt: SamPrompt
    ) -> tuple[Float[Array, "masks g g"], Float[Array, " masks"]]:
        """Returns each mask's logits at stride 4, and its predicted IoU."""
        fine, medium, coarse = feature_maps
        embeddings = PromptEncoder(name="prompts")(prompt)
        output_tokens = self.param("tokens", nn.initializers.normal(1.0), (_OUTPUT_TOKEN_COUNT, EMBED_DIM))
        # The initial tokens also serve as the tokens' position embedding.
        tokens = token_positions = jnp.concatenate([output_tokens, embeddings.sparse])
        is_valid = jnp.pad(prompt.point_types != PointType.PADDING, (_OUTPUT_TOKEN_COUNT, 0), constant_values=True)
        image = coarse.reshape(-1, EMBED_DIM) + embeddings.dense
        for index in range(LAYER_COUNT):
            block = TwoWayBlock(index == 0, self.dtype, name=f"layer{index}")
            tokens, image = block(tokens, image, token_positions, embeddings.image_positions, is_valid)

        # From here on, token 0 is the IoU token and the others are the mask tokens.
        tokens, token_positions = tokens[1:_OUTPUT_TOKEN_COUNT], token_positions[1:_OUTPUT_TOKEN_COUNT]
        attention = DecoderAttention(EMBED_DIM // 2, self.dtype, name="final")
        tokens += attention.attend_tokens_to_image(tokens + token_positions, image + embeddings.image_positions, image)
        tokens = _LayerNorm(name="final_norm")(tokens)

        # The upsampled cells stay in nested order, like `medium` and `fine`, until the logits are transposed.
        x = _Dense(4 * medium.shape[-1], self.dtype, name="upscale_conv1")(image).reshape(medium.shape) + medium
        x = gelu(nn.LayerNorm(name="upscale_layer_norm")(x))
        x = gelu(_Dense(4 * fine.shape[-1], self.dtype, name="upscale_conv2")(x).reshape(fine.shape) + fine)
        mask_kernels = [
            Mlp((EMBED_DIM, EMBED_DIM, fine.shape[-1]), self.dtype, name=f"mask{i}")(tokens[1 + i])
            for i in range(MASK_COUNT)
        ]
        predicted_ious = nn.sigmoid(Mlp((EMBED_DIM, EMBED_DIM, MASK_COUNT), self.dtype, name="scores")(tokens[0]))
        logits = matmul(x.reshape(-1, x.shape[-1]), jnp.stack(mask_kernels), jnp.float32, transpose_rhs=True)
        logits = logits.reshape(len(coarse), len(coarse), 2, 2, 2, 2, MASK_COUNT).transpose(6, 0, 2, 4, 1, 3, 5)
        return logits.reshape(MASK_COUNT, *fine.shape[:2]), predicted_ious
