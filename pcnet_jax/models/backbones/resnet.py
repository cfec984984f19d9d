"""ResNet50 (v1.5), with batch normalization folded into its kernels."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models.backbones.base import Architecture, Tensors, normalise
from pcnet_jax.models.ops.linear import Conv, Dense, slice_windows

_BATCH_NORM_EPSILON = 1e-5
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_TRANSFORMERS_STEM_PATTERN = r"embedder\.embedder\.(convolution|normalization)\.(\w+)"
_TRANSFORMERS_BLOCK_PATTERN = (
    r"encoder\.stages\.(\d)\.layers\.(\d+)\.(?:shortcut|layer\.(\d))\.(convolution|normalization)\.(\w+)"
)


class _ConvMapping(NamedTuple):
    """A convolution's Flax path, and its name, its batch norm's name and its (out, in, h, w) shape in a checkpoint."""

    flax_path: str
    conv_name: str
    norm_name: str
    weight_shape: tuple[int, ...]


class Bottleneck(nn.Module):
    """A bottleneck block with 4 × `width` output channels. It omits the final ReLU, since PCNet uses the raw sum."""

    width: int
    stride: int
    project_shortcut: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b _h _w _c"]:
        y = nn.relu(Dense(self.width, self.dtype, name="conv1")(x))
        y = nn.relu(Conv(self.width, self.dtype, stride=self.stride, name="conv2")(y))
        y = Dense(4 * self.width, self.dtype, name="conv3")(y)
        if self.project_shortcut:
            x = Dense(4 * self.width, self.dtype, name="downsample")(x[:, :: self.stride, :: self.stride])
        return x + y


class ResNet(Architecture):
    """A ResNet of bottleneck blocks.

    Attributes:
        width: the number of the stem's output channels.
        blocks: the number of blocks in each stage.
    """

    width: int = 64
    blocks: tuple[int, ...] = (3, 4, 6, 3)

    kind = "pyramid"

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "b h w 3"]) -> list[Float[Array, "b _h _w _c"]]:
        """Returns the outputs, before the ReLU, of the first stage's last block and of all later blocks."""
        x = nn.relu(Conv(self.width, self.dtype, kernel_size=7, stride=2, name="conv1")(normalise(pixels)))
        # This is max pooling. Zero padding is correct, because x is not negative.
        x = functools.reduce(jnp.maximum, slice_windows(x, size=3, stride=2))
        feature_maps = []
        for stage, block_count in enumerate(self.blocks):
            for block in range(block_count):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"layer{stage + 1}.{block}"
                x = Bottleneck(self.width << stage, stride, block == 0, self.dtype, name=name)(x)
                feature_maps.append(x.astype(self.dtype))
                x = nn.relu(x)
        return feature_maps[self.blocks[0] - 1 :]

    @nn.nowrap
    def standard_name(self, name: str) -> str | None:
        """Translates the names of `transformers` to the standard ones, which are timm's and torchvision's."""
        if name.startswith(("fc.", "classifier.")) or name.endswith(".num_batches_tracked"):
            return None
        name = name.removeprefix("resnet.")
        if match := re.fullmatch(_TRANSFORMERS_STEM_PATTERN, name):
            layer_type, tensor = match.groups()
            return f"bn1.{tensor}" if layer_type == "normalization" else f"conv1.{tensor}"
        if match := re.fullmatch(_TRANSFORMERS_BLOCK_PATTERN, name):
            stage, block, layer_index, layer_type, tensor = match.groups()
            is_norm = layer_type == "normalization"
            if layer_index is None:
                layer = "downsample.1" if is_norm else "downsample.0"
            else:
                layer = f"{'bn' if is_norm else 'conv'}{int(layer_index) + 1}"
            return f"layer{int(stage) + 1}.{block}.{layer}.{tensor}"
        return name

    @nn.nowrap
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for conv in self._iter_convolutions():
            shapes[f"{conv.conv_name}.weight"] = conv.weight_shape
            shapes |= {f"{conv.norm_name}.{tensor}": conv.weight_shape[:1] for tensor in _BATCH_NORM_TENSORS}
        return shapes

    @nn.nowrap
    def convert(self, tensors: Tensors) -> Tensors:
        params = {}
        for conv in self._iter_convolutions():
            scale, bias, mean, variance = (
                tensors[f"{conv.norm_name}.{tensor}"].astype(np.float64) for tensor in _BATCH_NORM_TENSORS
            )
            scale /= np.sqrt(variance + _BATCH_NORM_EPSILON)
            kernel = tensors[f"{conv.conv_name}.weight"].transpose(2, 3, 1, 0) * scale
            is_pointwise = conv.weight_shape[-1] == 1  # A 1 × 1 convolution is a `Dense`.
            params[f"{conv.flax_path}/kernel"] = kernel[0, 0] if is_pointwise else kernel
            params[f"{conv.flax_path}/bias"] = bias - mean * scale
        return params

    @nn.nowrap
    def _iter_convolutions(self) -> Iterator[_ConvMapping]:
        yield _ConvMapping("conv1", "conv1", "bn1", (self.width, 3, 7, 7))
        input_channels = self.width
        for stage, block_count in enumerate(self.blocks):
            width = self.width << stage
            for block in range(block_count):
                name = f"layer{stage + 1}.{block}"
                shapes = ((width, input_channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1))
                for i, shape in enumerate(shapes, start=1):
                    yield _ConvMapping(f"{name}/conv{i}", f"{name}.conv{i}", f"{name}.bn{i}", shape)
                if block == 0:
                    shape = (4 * width, input_channels, 1, 1)
                    yield _ConvMapping(f"{name}/downsample", f"{name}.downsample.0", f"{name}.downsample.1", shape)
                input_channels = 4 * width
