"""PCNet, from "Pixel-Wise and Class-Wise Semantic Cues for Few-Shot Segmentation in Astronaut Working Scenes".

Each of the backbone's last three stages has a pixel-wise and class-wise correlation (PCC) block, which concatenates
cross-attention cues with a class prototype. The blocks' outputs are fused and decoded. In training, reverse prototype
distillation (RPD) regularizes the prototypes. docs/architecture.md maps each equation to its function.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pcnet_jax.config import PCNetOptions
from pcnet_jax.models.base import FewShotModel, Intermediates, Metrics, Prediction, Shots
from pcnet_jax.models.losses import compute_bce_loss, compute_jaccard_loss
from pcnet_jax.models.ops.linear import Conv
from pcnet_jax.models.pcnet.attention import CrossAttention, MaskedFeatureAttention, SupportTokens, concatenate_shots
from pcnet_jax.models.pcnet.decoder import PCNetDecoder
from pcnet_jax.models.pcnet.fusion import Fusion
from pcnet_jax.models.prototypes import (
    compute_mean_area_fraction,
    compute_prototypes,
    compute_rpd_loss,
    sum_masked_averages,
)

_STAGE_STRIDES = (8, 16, 32)


class StageShot(NamedTuple):
    """The result of `PCNet.encode_shot` for one backbone stage."""

    tokens: SupportTokens
    pooled_features: Float[Array, "classes maps c"]
    area_fractions: Float[Array, "k classes"]


class StageSupport(TypedDict):
    """The support features of one PCC block. Saved supports store these keys."""

    tokens: SupportTokens
    # With `use_prototypes`: each feature map's projected prototype.
    prototypes: NotRequired[Float[Array, "classes maps prototype_width"]]
    # With `use_prototypes` and `weigh_by_area`: the mean fraction of a support image that each class covers.
    share: NotRequired[Float[Array, " classes"]]


def _stack_stages(features: Sequence[Float[Array, "*k _h _w _c"]]) -> list[Float[Array, "_maps *k _h _w _c"]]:
    """Stacks the feature maps of each of the last three stages. Maps belong to one stage if their shapes are equal."""
    stages = itertools.groupby(features[1:], key=lambda feature_map: feature_map.shape)
    return [jnp.stack(list(feature_maps)) for _, feature_maps in stages]


def _standardize_cues(cues: Float[Array, "classes h w maps"]) -> Float[Array, "classes h w maps"]:
    """Standardizes each channel over its pixels. A raw cue's mean mostly reflects the support object's size."""
    return jax.nn.standardize(cues, axis=(1, 2), variance=cues.var(axis=(1, 2), keepdims=True), epsilon=1e-8)


class PCNet(PCNetOptions, FewShotModel):
    """PCNet's trainable layers. The fields below set its widths, and `PCNetOptions` defines the others.

    Of those, `use_prototypes`, `distillation_weight`, `temperature` and `masked_features` are the paper's ablations.
    `standardise_cues` and `jaccard_weight` are not in the paper; they help when there are few base classes.

    Attributes:
        heads: the number of cross-attention heads.
        cue_width: the number of channels to which a PCC block projects its pixel-wise cues.
        prototype_width: the number of channels of a projected prototype.
        fusion_width: the number of channels of the fused feature map. The decoder starts with half as many.
    """

    heads: int = 8
    cue_width: int = 16
    prototype_width: int = 64
    fusion_width: int = 128

    backbone_kind = "pyramid"

    def setup(self) -> None:
        attention_class = MaskedFeatureAttention if self.masked_features else CrossAttention
        self.attention = [attention_class(self.heads, self.dtype) for _ in _STAGE_STRIDES]
        # A stage's feature maps share one projection. With one per map, the deepest map's would never get a gradient,
        # because in RPD that map is only a teacher.
        self.prototype = [nn.Dense(self.prototype_width) for _ in _STAGE_STRIDES]
        self.cues = [Conv(self.cue_width, self.dtype) for _ in _STAGE_STRIDES]
        self.fusion = Fusion(self.fusion_width, self.dtype)
        self.decoder = PCNetDecoder(self.fusion_width // 2, self.dtype)

    @nn.nowrap
    def get_mask_sizes(self, image_size: int) -> tuple[int, ...]:
        return tuple(math.ceil(image_size / stride) for stride in _STAGE_STRIDES)

    @nn.nowrap
    def get_output_size(self, image_size: int) -> int:
        return image_size

    def encode_shot(self, shots: Shots) -> list[StageShot]:
        """Computes each stage's attention keys and masked average pooling."""
        stages = zip(self.attention, _stack_stages(shots.features), shots.masks, shots.valid, strict=True)
        return [
            StageShot(
                tokens=attention.encode(feature_maps, masks, valid),
                pooled_features=sum_masked_averages(feature_maps, masks),
                area_fractions=masks.mean(axis=(1, 2)),
            )
            for attention, feature_maps, masks, valid in stages
        ]

    def aggregate(self, encoded: Sequence[list[StageShot]]) -> list[StageSupport]:
        """Concatenates the shots' tokens and projects their mean prototypes (Eq. 10), for each stage."""
        support = []
        for stage, project in enumerate(self.prototype):
            shots = [shot[stage] for shot in encoded]
            stage_support: StageSupport = {"tokens": concatenate_shots([shot.tokens for shot in shots])}
            if self.use_prototypes:
                stage_support["prototypes"] = project(compute_prototypes([shot.pooled_features for shot in shots]))
                if self.weigh_by_area:
                    area_fractions = jnp.concatenate([shot.area_fractions for shot in shots])
                    stage_support["share"] = compute_mean_area_fraction(area_fractions)
            support.append(stage_support)
        return support

    def predict(
        self, features: Sequence[Float[Array, "_h _w _c"]], image: UInt8[Array, "s s 3"], support: list[StageSupport]
    ) -> Prediction:
        """Runs the PCC blocks, the fusion and the decoder. The logits are (classes, s, s)."""
        stages = _stack_stages(features)
        pixel_cues, block_outputs = [], []
        for stage, feature_maps in enumerate(stages):
            block_output, cues = self._apply_pcc_block(stage, feature_maps, support[stage])
            block_outputs.append(block_output)
            pixel_cues.append(cues)
        fused = self.fusion(block_outputs)
        logits, shallow = self.decoder(
            fused, stride8_features=stages[0][-1], stride4_features=features[0], size_hw=image.shape[:2]
        )
        intermediates: Intermediates = {
            "deep": fused.astype(jnp.float32),
            "shallow": shallow.astype(jnp.float32),
            "pixel_cues_0": pixel_cues[0],
            "pixel_cues_1": pixel_cues[1],
            "pixel_cues_2": pixel_cues[2],
        }
        if self.use_prototypes:
            intermediates["prototypes"] = jnp.concatenate([stage["prototypes"] for stage in support], axis=1)
        return Prediction(logits=logits, intermediates=intermediates)

    def _apply_pcc_block(
        self, stage: int, feature_maps: Float[Array, "maps h w c"], support: StageSupport
    ) -> tuple[Float[Array, "classes h w _c"], Float[Array, "classes h w _cues"]]:
        """Returns the output of one stage's PCC block (Eq. 3), and its raw pixel-wise cues (Eq. 1)."""
        pixel_cues = self.attention[stage](feature_maps, support["tokens"])
        output = self.cues[stage](_standardize_cues(pixel_cues) if self.standardise_cues else pixel_cues)
        if self.use_prototypes:
            # This is the projected prototype of the stage's shallowest map. RPD could not change the raw prototype,
            # because the backbone is frozen.
            prototype = support["prototypes"][:, None, None, 0]
            if self.weigh_by_area:
                # Eq. 2 pools over the whole image. An unscaled prototype would dominate a small object's weak cues.
                prototype = prototype * support["share"][:, None, None, None]
            class_cues = jnp.broadcast_to(prototype, (*output.shape[:3], self.prototype_width))
            output = jnp.concatenate([output, class_cues], axis=-1)
        return output, pixel_cues

    @nn.nowrap
    def compute_loss(
        self, prediction: Prediction, mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
    ) -> tuple[Float[Array, ""], Metrics]:
        """Computes the weighted sum of the BCE and RPD losses (Eq. 9) and of the optional Jaccard loss."""
        metrics = {"bce": compute_bce_loss(prediction.logits, mask, valid)}
        loss = self.bce_weight * metrics["bce"]
        if self.jaccard_weight:
            is_present = mask.any(axis=(1, 2))
            metrics["jaccard"] = jnp.mean(is_present * compute_jaccard_loss(prediction.logits, mask, valid))
            loss += self.jaccard_weight * metrics["jaccard"]
        if self.use_prototypes:
            prototypes = prediction.intermediates["prototypes"]
            metrics["kl"] = compute_rpd_loss(prototypes, self.temperature).mean()
            # Collapsed, constant prototypes would also make the KL zero. A vector metric is logged as its standard
            # deviation over the batch's classes, which reveals that.
            metrics["prototype"] = prototypes.reshape(-1)
            loss += self.distillation_weight * metrics["kl"]
        return loss, metrics
