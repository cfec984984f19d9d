"""`SimilarityNet`: PCNet's pixel-wise and class-wise cues on DINOv2, decoded by a head that sees only similarities."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models import losses
from pcnet_jax.models.backbones.dinov2 import PATCH_SIZE
from pcnet_jax.models.base import FewShotModel, Intermediates, Metrics, Prediction, Shots
from pcnet_jax.models.layers import pool_2x2
from pcnet_jax.models.ops.activations import l2_normalize
from pcnet_jax.models.prototypes import compute_prototypes, sum_masked_averages
from pcnet_jax.models.similarity import color, matching
from pcnet_jax.models.similarity.decoder import UPSAMPLING_FACTOR, EdgeDecoder
from pcnet_jax.models.similarity.head import SimilarityHead
from pcnet_jax.models.similarity.ridge import RidgeSolverConfig


class SimilarityShot(NamedTuple):
    """The result of `SimilarityNet.encode_shot`, for a g × g patch grid.

    Attributes:
        tokens: each backbone layer's L2-normalized patch tokens.
        colors: the images, in opponent colors.
        masks: `Shots.masks` on the patch grid.
        valid: `Shots.valid` on the patch grid.
        color_masks: `Shots.masks` at the resolution of `colors`.
        color_valid: `Shots.valid` at the resolution of `colors`.
        texture_moments: the result of `texture.compute_moments`, which only `ContrastNet` computes.
    """

    tokens: list[Float[Array, "k g g c"]]
    colors: Float[Array, "k 2*g 2*g 3"]
    masks: Float[Array, "k g g classes"]
    valid: Float[Array, "k g g"]
    color_masks: Float[Array, "k 2*g 2*g classes"]
    color_valid: Float[Array, "k 2*g 2*g"]
    texture_moments: Float[Array, "k 3 classes f f"] | None = None


class SimilaritySupport(TypedDict):
    """The support features of `SimilarityNet`. Saved supports store these keys."""

    keys: list[Float[Array, "k m c"]]  # Each backbone layer's L2-normalized tokens.
    masks: Float[Array, "k m classes"]
    valid: Float[Array, "k m"]
    prototypes: Float[Array, "layers 2*classes c"]
    ridges: list[Float[Array, "classes c+1"]]  # The classifiers of each of `ridge_layers`.
    colours: Float[Array, "2 2*classes 3"]  # The result of `color.compute_color_statistics`.
    overall: Float[Array, "classes _d"]  # The global cues that depend only on the support.


class CorrelationFeatures(NamedTuple):
    """All that the trainable layers read from a query and a support. They depend on no parameter.

    Attributes:
        token_cues: cues for each token of the g × g patch grid.
        global_cues: cues for the whole image.
        pixel_cues: cues at four times the patch grid's resolution.
        support_prototypes: the support's foreground and background prototypes.
        query_tokens: the query's L2-normalized tokens.
        query_colors: the query, in opponent colors.
    """

    token_cues: Float[Array, "classes g g _c"]
    global_cues: Float[Array, "classes _d"]
    pixel_cues: Float[Array, "classes 4*g 4*g _f"]
    support_prototypes: Float[Array, "layers 2*classes c"]
    query_tokens: Float[Array, "layers g*g c"]
    query_colors: Float[Array, "1 8*g 8*g 3"]


def _compute_mask_statistics(
    masks: Float[Array, "k g g classes"], foreground_weights: Float[Array, "k g g classes"]
) -> Float[Array, "classes 4"]:
    """Returns global cues for the number of shots that contain each class, and for its objects' size and thickness."""
    shot_counts = jnp.maximum(jnp.sum(masks.max(axis=(1, 2)) > 0, axis=0), 1)
    total_area = masks.sum(axis=(0, 1, 2))
    area_fraction = total_area / (shot_counts * (masks.shape[1] * masks.shape[2]))
    weight_per_area = foreground_weights.sum(axis=(0, 1, 2)) / (total_area + 1e-6)
    max_coverage = masks.max(axis=(0, 1, 2))
    return jnp.stack([1 / shot_counts, jnp.log(area_fraction + 1e-4) / 3 + 1, weight_per_area, max_coverage], axis=-1)


def _downsample_target(target: Float[Array, "*n s s"], size: int) -> Float[Array, "*n size size"]:
    """Averages blocks of pixels. `size` must divide s."""
    factor = target.shape[-1] // size
    return target.reshape(*target.shape[:-2], size, factor, size, factor).mean(axis=(-3, -1))


class SimilarityNet(FewShotModel):
    """The model of the first shipped head. Its `*_layers` fields are indices into the backbone's feature maps.

    Attributes:
        width: the number of the head's hidden channels.
        pixel_bias: added to each pixel's logit. A higher value gives fewer false negatives and more false positives.
        presence_bias: added to each class's presence logit. The loss uses neither bias, so both can be tuned after
            training.
        presence_slope: each pixel's logit is capped at this multiple of the presence logit.
        match_temperature: the softmax temperature of the attention between the query and the support.
        affinity_layers: the layers whose token affinities propagate information within the query.
        affinity_temperatures: the softmax temperature of each of `affinity_layers`. Higher values propagate further.
        ridge_layers: the layers on which a ridge classifier is fitted to the support.
        ridge: the L2 penalty of the ridge classifiers and of the whitening.
        solver_tolerance: the relative residual at which conjugate gradients stop.
        solver_steps: the maximum number of conjugate gradient iterations.
        least_colour_variance: added to each color variance, so that a uniform color gives no overconfident cues.
        matting_radius: the standard deviation, in cells, of the window in which the decoder estimates the local
            foreground and background colors.
        coarse_weight: the weight of the auxiliary loss on the lower-resolution logits.
        presence_weight: the weight of the presence loss.
    """

    width: int = 64
    pixel_bias: float = 0.0
    presence_bias: float = 0.0
    presence_slope: float = 2.0
    match_temperature: float = 0.035
    affinity_layers: tuple[int, int] = (-1, 1)
    affinity_temperatures: tuple[float, float] = (0.12, 0.07)
    ridge_layers: tuple[int, ...] = (1, -1)
    ridge: float = 0.01
    solver_tolerance: float = 1e-3
    solver_steps: int = 30
    least_colour_variance: float = 0.02
    matting_radius: float = 1.5
    coarse_weight: float = 0.6
    presence_weight: float = 0.25

    backbone_kind = "patches"
    size_multiple = PATCH_SIZE
    use_extent_features: ClassVar[bool] = False  # See `SimilarityHead`.
    fine_depth: ClassVar[int] = 1  # See `EdgeDecoder`.

    def setup(self) -> None:
        self.head = SimilarityHead(
            self.width, self.affinity_layers, self.affinity_temperatures, self.dtype, self.use_extent_features
        )
        self.decoder = EdgeDecoder(self.matting_radius, self.fine_depth)

    @property
    def _solver(self) -> RidgeSolverConfig:
        return RidgeSolverConfig(self.ridge, self.solver_tolerance, self.solver_steps)

    @nn.nowrap
    def get_mask_sizes(self, image_size: int) -> tuple[int, ...]:
        grid_size = image_size // PATCH_SIZE
        return grid_size, 2 * grid_size

    @nn.nowrap
    def get_output_size(self, image_size: int) -> int:
        return UPSAMPLING_FACTOR * (image_size // PATCH_SIZE)

    def encode_shot(self, shots: Shots) -> SimilarityShot:
        (masks, color_masks), (valid, color_valid) = shots.masks, shots.valid
        tokens = [l2_normalize(feature_map) for feature_map in shots.features]
        colors = color.to_opponent_colors(shots.images, color_masks.shape[1])
        return SimilarityShot(tokens, colors, masks, valid, color_masks, color_valid)

    def aggregate(self, encoded: Sequence[SimilarityShot]) -> SimilaritySupport:
        """Computes the support's prototypes and color statistics, and fits its ridge classifiers."""
        shots: SimilarityShot = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *encoded)
        shot_count, class_count, channels = len(shots.masks), shots.masks.shape[-1], shots.tokens[0].shape[-1]

        foreground, background = matching.compute_foreground_background_weights(shots.masks, shots.valid)
        region_weights = jnp.concatenate([foreground, background], axis=-1)
        prototypes = compute_prototypes([sum_masked_averages(shots.tokens, region_weights)]).swapaxes(0, 1)
        global_cues = [
            _compute_mask_statistics(shots.masks, region_weights[..., :class_count]),
            matching.compare_prototypes(prototypes, prototypes),
        ]

        flat_masks, flat_valid = shots.masks.reshape(-1, class_count), shots.valid.reshape(-1)
        classifiers = [
            matching.fit_ridge(shots.tokens[layer].reshape(-1, channels), flat_masks, flat_valid, self._solver)
            for layer in self.ridge_layers
        ]
        color_weights = jnp.concatenate(
            matching.compute_foreground_background_weights(shots.color_masks, shots.color_valid), axis=-1
        )
        return {
            "keys": [tokens.reshape(shot_count, -1, channels).astype(self.dtype) for tokens in shots.tokens],
            "masks": shots.masks.reshape(shot_count, -1, class_count),
            "valid": shots.valid.reshape(shot_count, -1),
            "prototypes": prototypes,
            "ridges": classifiers,
            "colours": color.compute_color_statistics(shots.colors, color_weights, self.least_colour_variance),
            "overall": jnp.concatenate(global_cues, axis=-1),
        }

    def predict(
        self, features: Sequence[Float[Array, "g g c"]], image: UInt8[Array, "s s 3"], support: SimilaritySupport
    ) -> Prediction:
        """Returns logits of shape (classes, 8g, 8g)."""
        return self.decode(self.compute_correlation_features(features, image, support))

    def compute_correlation_features(
        self, features: Sequence[Float[Array, "g g c"]], image: UInt8[Array, "s s 3"], support: SimilaritySupport
    ) -> CorrelationFeatures:
        """Runs the parameter-free part of `predict`, whose result adaptation reuses for all of its steps."""
        masks, valid, prototypes = support["masks"], support["valid"], support["prototypes"]
        grid_size, class_count = len(features[0]), masks.shape[-1]
        query = l2_normalize(jnp.stack(list(features))).reshape(len(features), grid_size * grid_size, -1)
        colors = color.to_opponent_colors(image[None], UPSAMPLING_FACTOR * grid_size)
        color_cues = color.compute_color_cues(pool_2x2(colors)[0], support["colours"])

        matches = [
            matching.compute_matching_cues(tokens, keys, masks, valid, self.match_temperature, self.dtype)
            for tokens, keys in zip(query, support["keys"], strict=True)
        ]
        scores = [
            matching.compute_ridge_scores(query[layer], classifiers)
            for layer, classifiers in zip(self.ridge_layers, support["ridges"], strict=True)
        ]
        scores.append(matching.compute_whitened_similarity(query[-1], prototypes[-1, :class_count], self._solver))
        class_cues = [2 * jnp.stack(scores, axis=-1), matching.compute_prototype_cosines(query, prototypes)]

        feature_cues = jnp.concatenate([*(match.token_cues for match in matches), *class_cues], axis=-1)
        token_color_cues = pool_2x2(pool_2x2(color_cues)).reshape(class_count, grid_size * grid_size, -1)
        token_cues = jnp.concatenate([feature_cues, matching.standardize_cues(feature_cues), token_color_cues], axis=-1)
        return CorrelationFeatures(
            token_cues=token_cues.reshape(class_count, grid_size, grid_size, -1),
            global_cues=jnp.concatenate([support["overall"], *(match.global_cues for match in matches)], axis=-1),
            pixel_cues=color_cues,
            support_prototypes=prototypes,
            query_tokens=query,
            query_colors=colors,
        )

    def decode(self, features: CorrelationFeatures) -> Prediction:
        """Runs the trainable part of `predict`: the head and the decoder."""
        coarse = self.head(
            features.token_cues, features.global_cues, features.query_tokens, features.support_prototypes
        )
        fine = self.decoder(coarse.hidden, coarse.logits[..., None], features.query_colors, features.pixel_cues)
        # Presence caps the logits instead of scaling the probabilities, so that uncertainty about it does not shrink
        # the mask.
        max_logits = self.presence_slope * (coarse.presence_logits + self.presence_bias)
        uncapped_logits = fine.logits + self.pixel_bias
        intermediates: Intermediates = {
            "deep": coarse.hidden,
            "shallow": fine.fine_guide,
            "first_logits": coarse.first_pass_logits,
            "token_logits": coarse.logits,
            "halfway_logits": fine.middle_logits,
            "fine_logits": fine.logits,
            "uncapped": uncapped_logits,
            "presence": coarse.presence_logits,
        }
        return Prediction(logits=jnp.minimum(uncapped_logits, max_logits[:, None, None]), intermediates=intermediates)

    @nn.nowrap
    def compute_loss(
        self, prediction: Prediction, mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
    ) -> tuple[Float[Array, ""], Metrics]:
        """Computes the weighted sum of the mask loss, its auxiliary versions on coarser logits, and presence BCE."""
        intermediates = prediction.intermediates
        is_present = (mask.max(axis=(1, 2)) > 0).astype(jnp.float32)

        def compute_level_loss(logits: Float[Array, "classes size size"]) -> Float[Array, ""]:
            size = logits.shape[1]
            level_mask, level_valid = _downsample_target(mask, size), _downsample_target(valid, size)
            return self._compute_mask_loss(logits, level_mask, level_valid, is_present)

        coarse_logits = intermediates["first_logits"], intermediates["token_logits"], intermediates["halfway_logits"]
        presence_logits = intermediates["presence"]
        metrics = {
            "outline": compute_level_loss(intermediates["fine_logits"]),
            "coarse": jnp.stack([compute_level_loss(logits) for logits in coarse_logits]).mean(),
            "presence": jnp.mean(jax.nn.softplus(presence_logits) - is_present * presence_logits),
        }
        loss = metrics["outline"] + self.coarse_weight * metrics["coarse"] + self.presence_weight * metrics["presence"]
        return loss, metrics

    @nn.nowrap
    def _compute_mask_loss(
        self, logits: Array, mask: Array, valid: Array, is_present: Float[Array, " classes"]
    ) -> Float[Array, ""]:
        bce_loss = losses.compute_bce_loss(logits, mask, valid)
        return bce_loss + jnp.mean(is_present * losses.compute_dice_loss(logits, mask, valid))
