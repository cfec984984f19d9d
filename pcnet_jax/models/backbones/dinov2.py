"""DINOv2, with or without register tokens, at any input size."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models.backbones.base import Architecture, Tensors, normalise
from pcnet_jax.models.ops.activations import gelu
from pcnet_jax.models.ops.attention import compute_attention
from pcnet_jax.models.ops.linear import Dense
from pcnet_jax.models.ops.resampling import build_bicubic_weights

PATCH_SIZE = 14
_HEAD_DIM = 64
_PRETRAINED_GRID_SIZE = 37  # The position embedding's height and width, in patches.
_PATCH_PROJECTION = "embeddings.patch_embeddings.projection"


class DinoV2Block(nn.Module):
    """A pre-norm transformer block, whose LayerScale and attention scale 1/√d are folded into its kernels."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b n c"]) -> Float[Array, "b n c"]:
        batch_size, token_count, width = x.shape
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.LayerNorm(name="norm1")(x)).astype(self.dtype)
        queries, keys, values = jnp.unstack(qkv.reshape(batch_size, token_count, 3, -1, _HEAD_DIM), axis=2)
        y = compute_attention(queries, keys, values, self.dtype).reshape(x.shape)
        x += Dense(width, self.dtype, name="out")(y)
        y = gelu(Dense(4 * width, self.dtype, name="fc1")(nn.LayerNorm(name="norm2")(x)))
        return x + Dense(width, self.dtype, name="fc2")(y)


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(dtype: DTypeLike, params: Any, x: Float[Array, "b n c"]) -> Any:
    """Applies one block. Under `jit` it is traced once for all layers, which shortens start-up."""
    return DinoV2Block(dtype, parent=None).apply({"params": params}, x)


class DinoV2(Architecture):
    """A DINOv2 vision transformer.

    Attributes:
        width: the number of channels.
        depth: the number of blocks in the checkpoint.
        registers: the number of register tokens.
        layers: the blocks whose outputs are returned, counted from 1.
    """

    width: int = 384
    depth: int = 12
    registers: int = 0
    layers: tuple[int, ...] = (6, 9, 11, 12)

    kind = "patches"

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "b h w 3"]) -> list[Float[Array, "b h//14 w//14 c"]]:
        """Returns the patch tokens of each of `layers`, after the final norm. Incomplete patches are cropped."""
        batch_size, row_count, column_count = len(pixels), pixels.shape[1] // PATCH_SIZE, pixels.shape[2] // PATCH_SIZE
        patches = normalise(pixels[:, : row_count * PATCH_SIZE, : column_count * PATCH_SIZE])
        patches = patches.reshape(batch_size, row_count, PATCH_SIZE, column_count, PATCH_SIZE * 3).swapaxes(2, 3)
        # The patch embedding stays in float32: it is under 1% of the work, but would cause half of bfloat16's error.
        kernel = self.param("patch_filters", nn.initializers.lecun_normal(), (PATCH_SIZE * PATCH_SIZE * 3, self.width))
        x = jnp.matmul(patches.reshape(batch_size, row_count * column_count, -1), kernel, precision="highest")
        x += self.param("patch_bias", nn.initializers.zeros, (self.width,))

        positions_shape = (_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE, self.width)
        positions = self.param("positions", nn.initializers.zeros, positions_shape)
        antialias = self.registers > 0  # Only the checkpoints with registers resize their positions with antialiasing.
        row_weights = build_bicubic_weights(_PRETRAINED_GRID_SIZE, row_count, antialias)
        column_weights = build_bicubic_weights(_PRETRAINED_GRID_SIZE, column_count, antialias)
        positions = jnp.einsum("yi,ijc,xj->yxc", row_weights, positions, column_weights, precision="highest")
        x += positions.reshape(-1, self.width)
        # The prefix is the class token, followed by the register tokens.
        prefix = self.param("prefix", nn.initializers.zeros, (1 + self.registers, self.width))
        x = jnp.concatenate([jnp.broadcast_to(prefix, (batch_size, *prefix.shape)), x], axis=1)

        final_norm = nn.LayerNorm(name="norm")
        feature_maps = {}
        for layer in range(1, max(self.layers) + 1):
            if self.is_initializing():
                x = DinoV2Block(self.dtype, name=f"block{layer}")(x)
            else:
                x = _apply_block(self.dtype, self.variables["params"][f"block{layer}"], x)
            if layer in self.layers:
                patch_tokens = final_norm(x[:, len(prefix) :])
                feature_maps[layer] = patch_tokens.reshape(batch_size, row_count, column_count, -1).astype(self.dtype)
        return [feature_maps[layer] for layer in self.layers]

    @nn.nowrap
    def standard_name(self, name: str) -> str | None:
        """Returns `name`: the standard names are those of `transformers`."""
        return None if name == "embeddings.mask_token" else name

    @nn.nowrap
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        shapes: dict[str, tuple[int, ...]] = {
            "embeddings.cls_token": (1, 1, width),
            "embeddings.position_embeddings": (1, 1 + _PRETRAINED_GRID_SIZE**2, width),
        }
        if self.registers:
            shapes["embeddings.register_tokens"] = (1, self.registers, width)
        weight_shapes = {_PATCH_PROJECTION: (width, 3, PATCH_SIZE, PATCH_SIZE), "layernorm": (width,)}
        for index in range(self.depth):
            block = f"encoder.layer.{index}"
            weight_shapes |= {
                f"{block}.attention.attention.query": (width, width),
                f"{block}.attention.attention.key": (width, width),
                f"{block}.attention.attention.value": (width, width),
                f"{block}.attention.output.dense": (width, width),
                f"{block}.norm1": (width,),
                f"{block}.norm2": (width,),
                f"{block}.mlp.fc1": (4 * width, width),
                f"{block}.mlp.fc2": (width, 4 * width),
            }
            shapes |= {f"{block}.layer_scale1.lambda1": (width,), f"{block}.layer_scale2.lambda1": (width,)}
        for name, shape in weight_shapes.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    @nn.nowrap
    def convert(self, tensors: Tensors) -> Tensors:
        def convert_norm(path: str, name: str) -> dict[str, np.ndarray]:
            return {f"{path}/scale": tensors[f"{name}.weight"], f"{path}/bias": tensors[f"{name}.bias"]}

        def convert_dense(path: str, output_scales: dict[str, float | np.ndarray]) -> dict[str, np.ndarray]:
            """Concatenates the layers named in `output_scales` into one, and folds in each one's scale."""
            kernels = [tensors[f"{name}.weight"].T * scale for name, scale in output_scales.items()]
            biases = [tensors[f"{name}.bias"] * scale for name, scale in output_scales.items()]
            return {f"{path}/kernel": np.concatenate(kernels, axis=-1), f"{path}/bias": np.concatenate(biases)}

        positions = tensors["embeddings.position_embeddings"][0]
        prefix_tokens = [tensors["embeddings.cls_token"][0] + positions[:1]]
        if self.registers:
            prefix_tokens.append(tensors["embeddings.register_tokens"][0])
        params = convert_norm("norm", "layernorm") | {
            "positions": positions[1:].reshape(_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE, -1),
            "prefix": np.concatenate(prefix_tokens),
            "patch_filters": tensors[f"{_PATCH_PROJECTION}.weight"].transpose(2, 3, 1, 0).reshape(-1, self.width),
            "patch_bias": tensors[f"{_PATCH_PROJECTION}.bias"],
        }
        for index in range(self.depth):
            path, block = f"block{index + 1}", f"encoder.layer.{index}"
            attention = f"{block}.attention.attention"
            attention_scale, mlp_scale = (tensors[f"{block}.layer_scale{i}.lambda1"] for i in (1, 2))
            params |= convert_norm(f"{path}/norm1", f"{block}.norm1")
            params |= convert_norm(f"{path}/norm2", f"{block}.norm2")
            params |= convert_dense(
                f"{path}/qkv",
                {f"{attention}.query": _HEAD_DIM**-0.5, f"{attention}.key": 1.0, f"{attention}.value": 1.0},
            )
            # The keys' bias adds a constant to each row of scores, which the softmax cancels. It only costs precision.
            params[f"{path}/qkv/bias"][self.width : 2 * self.width] = 0
            params |= convert_dense(f"{path}/out", {f"{block}.attention.output.dense": attention_scale})
            params |= convert_dense(f"{path}/fc1", {f"{block}.mlp.fc1": 1.0})
            params |= convert_dense(f"{path}/fc2", {f"{block}.mlp.fc2": mlp_scale})
        return params
