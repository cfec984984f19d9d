"""A recipe that registers a custom backbone, ResNet18, and an extra Dice loss.

    pcnet train    --config=examples/own_backbone.py --workdir=runs/own --config.data.path=cabin --config.data.fold=0
    pcnet export   --workdir=runs/own --out=own_model
    pcnet evaluate --model=own_model --recipe=examples/own_backbone.py --data=cabin --fold=0 --out=scores

An export stores its backbone's name but no code, so a command that loads it needs `--recipe` to run this file first.
"""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8
from ml_collections import ConfigDict

from pcnet_jax.extensions import Architecture, Prediction, Tensors, normalise, register_backbone, register_loss
from pcnet_jax.recipes import load_recipe

BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class BlockSpec(NamedTuple):
    """A residual block, named as in timm's checkpoint."""

    name: str
    channels: int
    stride: int


class ConvSpec(NamedTuple):
    """A convolution and its batch norm, named as in timm's checkpoint. The shape is (out, in, height, width)."""

    name: str
    norm_name: str
    weight_shape: tuple[int, ...]


def iter_blocks() -> Iterator[BlockSpec]:
    for stage in range(4):
        for block in range(2):
            stride = 2 if stage > 0 and block == 0 else 1
            yield BlockSpec(f"layer{stage + 1}.{block}", 64 << stage, stride)


def iter_convolutions() -> Iterator[ConvSpec]:
    yield ConvSpec("conv1", "bn1", (64, 3, 7, 7))
    for name, channels, stride in iter_blocks():
        input_channels = channels // stride
        yield ConvSpec(f"{name}.conv1", f"{name}.bn1", (channels, input_channels, 3, 3))
        yield ConvSpec(f"{name}.conv2", f"{name}.bn2", (channels, channels, 3, 3))
        if stride > 1:
            yield ConvSpec(f"{name}.downsample.0", f"{name}.downsample.1", (channels, input_channels, 1, 1))


class ResNet18(Architecture):
    """ResNet18, with batch normalization folded into its convolutions."""

    kind = "pyramid"

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "b h w 3"]) -> list[Float[Array, "b _h _w _c"]]:
        """Returns one feature map at stride 4, and two at each of the strides 8, 16 and 32."""

        def convolve(x: Array, name: str, channels: int, kernel_size: int, stride: int) -> Array:
            padding = kernel_size // 2
            return nn.Conv(channels, (kernel_size, kernel_size), stride, padding, dtype=self.dtype, name=name)(x)

        x = nn.relu(convolve(normalise(pixels), "conv1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        feature_maps = []
        for name, channels, stride in iter_blocks():
            y = nn.relu(convolve(x, f"{name}.conv1", channels, 3, stride))
            y = convolve(y, f"{name}.conv2", channels, 3, 1)
            shortcut = convolve(x, f"{name}.downsample.0", channels, 1, stride) if stride > 1 else x
            feature_maps.append(y + shortcut)
            x = nn.relu(feature_maps[-1])
        return feature_maps[1:]

    @nn.nowrap
    def standard_name(self, name: str) -> str | None:
        """Keeps timm's names, and ignores the classifier and the batch norm counters."""
        return None if name.startswith("fc.") or name.endswith("num_batches_tracked") else name

    @nn.nowrap
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor that the checkpoint must contain."""
        shapes = {}
        for conv in iter_convolutions():
            shapes[f"{conv.name}.weight"] = conv.weight_shape
            shapes |= {f"{conv.norm_name}.{tensor}": conv.weight_shape[:1] for tensor in BATCH_NORM_TENSORS}
        return shapes

    @nn.nowrap
    def convert(self, tensors: Tensors) -> Tensors:
        """Returns the Flax parameters by "/"-joined path."""
        params = {}
        for conv in iter_convolutions():
            weight, bias, mean, variance = (tensors[f"{conv.norm_name}.{tensor}"] for tensor in BATCH_NORM_TENSORS)
            scale = weight / np.sqrt(variance + 1e-5)
            params[f"{conv.name}/kernel"] = tensors[f"{conv.name}.weight"].transpose(2, 3, 1, 0) * scale
            params[f"{conv.name}/bias"] = bias - mean * scale
        return params


def compute_sampled_dice_loss(
    prediction: Prediction, mask: Float[Array, "classes h w"], valid: Float[Array, "h w"], key: PRNGKeyArray
) -> Float[Array, ""]:
    """Computes the Dice loss on a random half of the pixels."""
    is_sampled = jax.random.bernoulli(key, 0.5, valid.shape)
    probability = jax.nn.sigmoid(prediction.logits) * valid * is_sampled
    target = mask * is_sampled
    return 1 - (2 * jnp.sum(probability * target) + 1) / (jnp.sum(probability + target) + 1)


register_backbone("resnet18", ResNet18(), weights="timm/resnet18.a1_in1k")
register_loss("dice", compute_sampled_dice_loss)


def get_config() -> ConfigDict:
    config = load_recipe("pcnet_cpu")
    config.backbone.name = "resnet18"
    config.train.extra_losses = ConfigDict({"dice": 0.5})
    return config
