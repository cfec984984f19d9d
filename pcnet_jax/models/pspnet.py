"""The supervised model: ResNet's last two stages, PSPNet's pyramid pooling, and Model Doctor's skip decoder."""

import dataclasses
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from pcnet_jax.errors import PcnetError
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.backbones.resnet import Bottleneck, ResNet
from pcnet_jax.models.base import Metrics, Prediction, SupervisedModel
from pcnet_jax.models.layers import ConvBlock, resize
from pcnet_jax.models.losses import compute_cross_entropy_loss, prepend_background_logit
from pcnet_jax.models.ops.linear import Dense
from pcnet_jax.models.ops.precision import get_activation_dtype

_FROZEN_STAGE_COUNT = 2


def pool_adaptive_average(x: Float[Array, "b h w c"], bins: int) -> Float[Array, "b bins bins c"]:
    """Averages `x` into `bins` × `bins` cells. As in PyTorch, cells overlap where `bins` does not divide the size."""

    def build_weights(size: int) -> Float[np.ndarray, "bins size"]:
        membership = np.zeros((bins, size), np.float32)
        for i in range(bins):
            membership[i, i * size // bins : math.ceil((i + 1) * size / bins)] = 1
        return membership / membership.sum(axis=1, keepdims=True)

    return jnp.einsum("yi,bijc,xj->byxc", build_weights(x.shape[1]), x, build_weights(x.shape[2]))


def compute_class_margins(logits: Float[Array, "classes h w"]) -> Float[Array, "classes h w"]:
    """Returns each class's logit minus the highest other logit, including the background's.

    At each pixel, at most one margin is positive.
    """
    is_top_class = jnp.arange(len(logits))[:, None, None] == logits.argmax(axis=0)
    max_without_top_class = prepend_background_logit(jnp.where(is_top_class, -jnp.inf, logits)).max(axis=0)
    max_logit = prepend_background_logit(logits).max(axis=0)
    return logits - jnp.where(is_top_class, max_without_top_class, max_logit)


class PSPNet(SupervisedModel):
    """Trains a ResNet's last two stages and a decoder on the features of its frozen first two stages.

    Attributes:
        blocks: the number of bottleneck blocks in each trainable stage, which must match the backbone's.
        width: the number of output channels of the pyramid pooling module.
        bins: the grid size of each pyramid pooling level.
    """

    blocks: tuple[int, ...] = (6, 3)
    width: int = 256
    bins: tuple[int, ...] = (1, 2, 3, 6)

    backbone_kind = "pyramid"

    @nn.nowrap
    def get_frozen_backbone(self, backbone: Backbone) -> Backbone:
        resnet = backbone.architecture
        if not isinstance(resnet, ResNet) or resnet.blocks[_FROZEN_STAGE_COUNT:] != self.blocks:
            raise PcnetError(
                f"PSPNet needs a ResNet whose last two stages have model.options.blocks={self.blocks} blocks, such as "
                f"resnet50; the backbone {backbone.name} does not match."
            )
        return dataclasses.replace(backbone, architecture=resnet.clone(blocks=resnet.blocks[:_FROZEN_STAGE_COUNT]))

    @nn.nowrap
    def get_output_size(self, image_size: int) -> int:
        return image_size

    @nn.compact
    def __call__(self, features: Sequence[Float[Array, "_h _w _c"]], image: UInt8[Array, "s s 3"]) -> Prediction:
        """Returns the logits of all classes in `labels`, (classes, s, s), relative to a background logit of 0."""
        *skips, x = self._compute_stage_outputs(features)
        x = deep = self._pool_pyramid(x)
        for i, width in enumerate((self.width // 2, self.width // 4, self.width // 4)):
            skip = self._project(skips.pop(), width // 2, f"skip{i}")
            x = jnp.concatenate([resize(x, skip.shape[1:3]), skip], axis=-1)
            x = ConvBlock((width,), self.dtype, name=f"up{i}")(x)
        # With this bias, the classes together are initially as probable as the background.
        bias_init = nn.initializers.constant(-math.log(len(self.labels)))
        logits = nn.Dense(len(self.labels), bias_init=bias_init, name="logits")(x[0]).transpose(2, 0, 1)
        logits = jax.image.resize(logits, (len(logits), *image.shape[:2]), "linear")
        return Prediction(logits=logits, intermediates={"deep": deep.astype(jnp.float32), "shallow": skip[0]})

    def predict(
        self,
        features: Sequence[Float[Array, "_h _w _c"]],
        image: UInt8[Array, "s s 3"],
        support: Int[Array, " classes"],
    ) -> Prediction:
        """Returns the margins of the classes whose indices are in `support`, as one-versus-rest logits."""
        prediction = self(features, image)
        intermediates = prediction.intermediates.copy()
        intermediates["deep"] = intermediates["deep"].repeat(len(support), axis=0)
        return Prediction(logits=compute_class_margins(prediction.logits)[support], intermediates=intermediates)

    @nn.nowrap
    def compute_loss(
        self, prediction: Prediction, mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
    ) -> tuple[Float[Array, ""], Metrics]:
        loss = compute_cross_entropy_loss(prediction.logits, mask, valid)
        return loss, {"cross_entropy": loss}

    @nn.nowrap
    def _compute_stage_outputs(self, features: Sequence[Array]) -> list[Float[Array, "1 _h _w _c"]]:
        """Runs the trainable ResNet stages, and returns the outputs of all four stages from shallow to deep."""
        activation_dtype = get_activation_dtype(self.dtype)
        outputs = [nn.relu(feature_map[None].astype(activation_dtype)) for feature_map in (features[0], features[-1])]
        for stage, block_count in enumerate(self.blocks, start=_FROZEN_STAGE_COUNT + 1):
            x = outputs[-1]
            width = x.shape[-1] // 2
            for block in range(block_count):
                # The names are the backbone's, so that `init_from_backbone` copies its weights.
                stride, name = 2 if block == 0 else 1, f"layer{stage}.{block}"
                x = nn.relu(Bottleneck(width, stride, block == 0, self.dtype, name=name)(x))
            outputs.append(x)
        return outputs

    @nn.nowrap
    def _pool_pyramid(self, x: Float[Array, "1 h w c"]) -> Float[Array, "1 h w width"]:
        levels = [self._project(pool_adaptive_average(x, bins), self.width // 2, f"bins{bins}") for bins in self.bins]
        branches = [self._project(x, self.width, "unpooled"), *(resize(level, x.shape[1:3]) for level in levels)]
        return ConvBlock((self.width,), self.dtype, name="pyramid")(jnp.concatenate(branches, axis=-1))

    @nn.nowrap
    def _project(self, x: Float[Array, "1 h w c"], width: int, name: str) -> Float[Array, "1 h w width"]:
        return nn.relu(nn.GroupNorm(4, name=f"{name}_norm")(Dense(width, self.dtype, name=name)(x)))
