"""SAM 2.1's image encoder: Hiera, a hierarchical vision transformer with four stages, and its feature pyramid neck."""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models.backbones.base import normalise
from pcnet_jax.models.ops.activations import gelu
from pcnet_jax.models.ops.attention import compute_attention
from pcnet_jax.models.ops.linear import Dense
from pcnet_jax.models.ops.resampling import build_bicubic_weights

BASE_DIM = 96  # The number of channels of the first stage, and of every attention head.
FEATURE_MAP_CHANNELS = (32, 64, 256)  # At strides 4, 8 and 16.
PATCH_KERNEL_SIZE = 7
POSITION_GRID_SIZE = 7  # The global position embedding is resized from this size.
WINDOW_POSITION_GRID_SIZE = 8  # The window position embedding is tiled with this period.
_PATCH_STRIDE = 4
_STAGE_DEPTHS = (1, 2, 7, 2)
_STAGE_WINDOW_SIZES = (8, 4, 14, 7)
_GLOBAL_ATTENTION_BLOCKS = (5, 7, 9)


class HieraBlockConfig(NamedTuple):
    """One block's channel counts, and its attention window's size in tokens, which is 0 for global attention."""

    input_dim: int
    output_dim: int
    window_size: int


def iter_block_configs() -> Iterator[HieraBlockConfig]:
    """Yields each block's config. A stage's first block has the previous stage's input channels and window size."""
    stages = [stage for stage, depth in enumerate(_STAGE_DEPTHS) for _ in range(depth)]
    input_stage = 0
    for index, stage in enumerate(stages):
        window_size = 0 if index in _GLOBAL_ATTENTION_BLOCKS else _STAGE_WINDOW_SIZES[input_stage]
        yield HieraBlockConfig(BASE_DIM << input_stage, BASE_DIM << stage, window_size)
        input_stage = stage


def _pool_max_2x2(x: Float[Array, "b h w c"]) -> Float[Array, "b h//2 w//2 c"]:
    rows = jnp.maximum(x[:, ::2], x[:, 1::2])
    return jnp.maximum(rows[:, :, ::2], rows[:, :, 1::2])


def _partition_windows(x: Float[Array, "b h h c"], window_size: int) -> Float[Array, "windows n heads d"]:
    window_count, head_count = x.shape[1] // window_size, x.shape[-1] // BASE_DIM
    x = x.reshape(len(x), window_count, window_size, window_count, window_size, -1).swapaxes(2, 3)
    return x.reshape(-1, window_size * window_size, head_count, BASE_DIM)


def _merge_windows(x: Float[Array, "windows n heads d"], window_size: int, map_size: int) -> Float[Array, "b h h c"]:
    window_count, channels = map_size // window_size, x.shape[-2] * x.shape[-1]
    x = x.reshape(-1, window_count, window_count, window_size, window_size, channels).swapaxes(2, 3)
    return x.reshape(-1, map_size, map_size, channels)


class HieraBlock(nn.Module):
    """A transformer block with window attention, whose 1/√d is folded into the query kernel.

    A block that doubles the channels also halves the resolution, by max-pooling its queries.
    """

    config: HieraBlockConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h h c"]) -> Float[Array, "b _h _h _c"]:
        dim = self.config.output_dim
        window_size = self.config.window_size or x.shape[1]
        query_stride = dim // self.config.input_dim
        query_window_size = window_size // query_stride

        y = nn.LayerNorm(name="layer_norm1")(x)
        if query_stride > 1:
            x = _pool_max_2x2(Dense(dim, self.dtype, float32_output=True, name="proj")(y))
        # The padding tokens are not masked, because they were not masked in pretraining.
        padding = (0, -y.shape[1] % window_size)
        y = jnp.pad(y, ((0, 0), padding, padding, (0, 0)))
        queries, keys, values = (Dense(dim, self.dtype, name=name)(y) for name in ("query", "key", "value"))
        if query_stride > 1:
            queries = _pool_max_2x2(queries)
        y = compute_attention(
            _partition_windows(queries, query_window_size),
            _partition_windows(keys, window_size),
            _partition_windows(values, window_size),
            self.dtype,
        )
        y = _merge_windows(y, query_window_size, queries.shape[1])[:, : x.shape[1], : x.shape[1]]
        x += Dense(dim, self.dtype, name="out")(y)

        y = gelu(Dense(4 * dim, self.dtype, name="fc1")(nn.LayerNorm(name="layer_norm2")(x)))
        return x + Dense(dim, self.dtype, name="fc2")(y)


class Hiera(nn.Module):
    """The encoder and its neck, into which conversion folds the mask decoder's skip projections."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "b h h 3"]) -> list[Float[Array, "b _h _h _c"]]:
        """Returns the feature maps at strides 4, 8 and 16 of square images whose size is a multiple of 32."""
        kernel_size, padding = (PATCH_KERNEL_SIZE, PATCH_KERNEL_SIZE), PATCH_KERNEL_SIZE // 2
        x = nn.Conv(BASE_DIM, kernel_size, _PATCH_STRIDE, padding, precision="highest", name="patches")(
            normalise(pixels)
        )

        positions = self.param("positions", nn.initializers.zeros, (POSITION_GRID_SIZE, POSITION_GRID_SIZE, BASE_DIM))
        window_positions = self.param(
            "window_positions", nn.initializers.zeros, (WINDOW_POSITION_GRID_SIZE, WINDOW_POSITION_GRID_SIZE, BASE_DIM)
        )
        resize_weights = build_bicubic_weights(POSITION_GRID_SIZE, x.shape[1], antialias=False)
        x += jnp.einsum("yi,ijc,xj->yxc", resize_weights, positions, resize_weights, precision="highest")
        tile_count = x.shape[1] // WINDOW_POSITION_GRID_SIZE
        x += jnp.tile(window_positions, (tile_count, tile_count, 1))

        stage_outputs = {}  # By number of channels, which identifies the stage.
        for index, config in enumerate(iter_block_configs()):
            x = HieraBlock(config, self.dtype, name=f"block{index}")(x)
            stage_outputs[config.output_dim] = x

        neck_channels = (*FEATURE_MAP_CHANNELS, FEATURE_MAP_CHANNELS[-1])
        fine, medium, coarse, coarsest = (
            Dense(neck_channels[stage], self.dtype, name=f"neck{stage}")(output)
            for stage, output in enumerate(stage_outputs.values())
        )
        coarse += coarsest.repeat(2, axis=1).repeat(2, axis=2)
        return [feature_map.astype(self.dtype) for feature_map in (fine, medium, coarse)]
