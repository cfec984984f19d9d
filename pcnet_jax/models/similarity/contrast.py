"""`ContrastNet`, the default model: `SimilarityNet` with cues for how an object differs from the rest of its image.

Lighting, camera and material shift all of an image's features, and in industrial or microscopy images they shift them
more than the object does. The added cues remove that shift, and resolve structures smaller than a patch.
"""

from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models import losses
from pcnet_jax.models.backbones.dinov2 import PATCH_SIZE
from pcnet_jax.models.base import Shots
from pcnet_jax.models.layers import pool_2x2
from pcnet_jax.models.ops.activations import l2_normalize
from pcnet_jax.models.similarity import color, matching, texture
from pcnet_jax.models.similarity.model import CorrelationFeatures, SimilarityNet, SimilarityShot, SimilaritySupport

_TEXTURE_FACTOR = 4  # The ratio of the texture cues' resolution to the patch grid's.


class ContrastSupport(SimilaritySupport):
    """The support features of `ContrastNet`. Saved supports store these keys."""

    textures: Float[Array, "classes 2 f"]  # The classifiers from `texture.fit_classifiers`.
    # For each of `centred_layers`: the ridge classifiers, (classes, c + 1), and the prototypes, (classes, c).
    centred: list[list[Array]]
    contrast: Float[Array, "classes _d"]  # Global cues, which follow those of `SimilarityNet`.


def _subtract_mean_token(tokens: Float[Array, "*k n c"]) -> tuple[Float[Array, "*k n c"], Float[Array, "*k n"]]:
    """Subtracts each image's mean token.

    Returns:
        Each token's unit direction from the mean, and its saliency: the log-ratio of its squared distance from the mean
        to the image's average, times 2.
    """
    offsets = tokens - tokens.mean(axis=-2, keepdims=True)
    distances = jnp.sum(offsets**2, axis=-1)
    return l2_normalize(offsets), 2 * jnp.log((distances + 1e-6) / (distances.mean(axis=-1, keepdims=True) + 1e-6))


def _pool_texture_scores(texture_cues: Float[Array, "classes 4*g 4*g 6"]) -> Float[Array, "classes g*g 4"]:
    """Returns the mean and the maximum of the two texture classifiers' scores within each patch."""
    class_count, grid_size = len(texture_cues), texture_cues.shape[1] // _TEXTURE_FACTOR
    patches = texture_cues[..., :2].reshape(class_count, grid_size, _TEXTURE_FACTOR, grid_size, _TEXTURE_FACTOR, 2)
    return jnp.concatenate([patches.mean(axis=(2, 4)), patches.max(axis=(2, 4))], axis=-1).reshape(class_count, -1, 4)


class ContrastNet(SimilarityNet):
    """Its pixel logits locate a class on the assumption that it is present, and its presence logit decides if it is.

    Every added cue follows `SimilarityNet`'s in the channel order, so that training can warm-start from its weights.

    Attributes:
        centred_layers: the layers that are also compared after each image's mean token is subtracted.
        absent_weight: the weight of the pixel loss for a class that is absent from the query.
        jaccard_weight: the weight of the Jaccard loss in the pixel loss. The Dice loss has 1 − `jaccard_weight`.
    """

    centred_layers: tuple[int, ...] = (0, -1)
    absent_weight: float = 0.3
    jaccard_weight: float = 0.5

    use_extent_features = True
    fine_depth = 2

    @nn.nowrap
    def get_mask_sizes(self, image_size: int) -> tuple[int, ...]:
        return *super().get_mask_sizes(image_size), _TEXTURE_FACTOR * (image_size // PATCH_SIZE)

    def encode_shot(self, shots: Shots) -> SimilarityShot:
        masks, color_masks, texture_masks = shots.masks
        valid, color_valid, texture_valid = shots.valid
        colors = pool_2x2(color.to_opponent_colors(shots.images, 2 * texture_masks.shape[1]))
        responses = jax.vmap(texture.apply_filter_bank)(colors)
        moments = jax.vmap(texture.compute_moments)(responses, texture_masks, texture_valid)
        tokens = [l2_normalize(feature_map) for feature_map in shots.features]
        return SimilarityShot(tokens, pool_2x2(colors), masks, valid, color_masks, color_valid, moments)

    def aggregate(self, encoded: Sequence[SimilarityShot]) -> ContrastSupport:
        """Adds the texture classifiers, and the classifiers and prototypes of the mean-centered tokens."""
        support = super().aggregate(encoded)
        masks, valid = support["masks"].reshape(-1, support["masks"].shape[-1]), support["valid"].reshape(-1)
        foreground, _ = matching.compute_foreground_background_weights(masks, valid)
        pooling_weights = foreground.T
        pooling_weights /= pooling_weights.sum(axis=1, keepdims=True) + 1e-6

        moments = jnp.concatenate([cast(Array, shot.texture_moments) for shot in encoded]).sum(axis=0)
        texture_classifiers, goodness_of_fit = texture.fit_classifiers(moments, self._solver)

        centered_layers, global_cues = [], [2 * goodness_of_fit - 1]
        for layer in self.centred_layers:
            directions, saliency = _subtract_mean_token(support["keys"][layer].astype(jnp.float32))
            directions = directions.reshape(len(masks), -1)
            mean_direction = pooling_weights @ directions
            classifiers = matching.fit_ridge(directions, masks, valid, self._solver)
            centered_layers.append([classifiers, l2_normalize(mean_direction)])
            mean_saliency = pooling_weights @ saliency.reshape(-1, 1)
            coherence = jnp.sum(mean_direction**2, axis=1, keepdims=True)
            global_cues += [mean_saliency, 3 * coherence - 1]
        return {
            **support,
            "textures": texture_classifiers,
            "centred": centered_layers,
            "contrast": jnp.concatenate(global_cues, axis=-1),
        }

    def compute_correlation_features(
        self, features: Sequence[Float[Array, "g g c"]], image: UInt8[Array, "s s 3"], support: SimilaritySupport
    ) -> CorrelationFeatures:
        """Appends the texture cues and the mean-centered cues to those of `SimilarityNet`."""
        support = cast(ContrastSupport, support)
        base = super().compute_correlation_features(features, image, support)
        responses = texture.apply_filter_bank(pool_2x2(base.query_colors)[0])
        texture_cues = texture.compute_texture_cues(responses, support["textures"])

        cue_groups = [_pool_texture_scores(texture_cues)]
        for layer, (classifiers, prototypes) in zip(self.centred_layers, support["centred"], strict=True):
            directions, saliency = _subtract_mean_token(base.query_tokens[layer])
            ridge_cue = 2 * matching.compute_ridge_scores(directions, classifiers)
            prototype_cue = 3 * prototypes @ directions.T
            saliency_cue = jnp.broadcast_to(saliency, ridge_cue.shape)
            cue_groups.append(jnp.stack([ridge_cue, prototype_cue, saliency_cue], axis=-1))
        token_cues = jnp.concatenate(cue_groups, axis=-1)
        token_cues = jnp.concatenate([token_cues, matching.standardize_cues(token_cues)], axis=-1)
        token_cues = token_cues.reshape(*base.token_cues.shape[:3], -1)
        return base._replace(
            token_cues=jnp.concatenate([base.token_cues, token_cues], axis=-1),
            global_cues=jnp.concatenate([base.global_cues, support["contrast"]], axis=-1),
            pixel_cues=jnp.concatenate([base.pixel_cues, texture_cues], axis=-1),
        )

    @nn.nowrap
    def _compute_mask_loss(
        self, logits: Array, mask: Array, valid: Array, is_present: Float[Array, " classes"]
    ) -> Float[Array, ""]:
        bce_losses = jax.vmap(losses.compute_bce_loss, (0, 0, None))(logits[:, None], mask[:, None], valid)
        dice_losses = losses.compute_dice_loss(logits, mask, valid)
        jaccard_losses = losses.compute_jaccard_loss(logits, mask, valid)
        overlap_losses = (1 - self.jaccard_weight) * dice_losses + self.jaccard_weight * jaccard_losses
        return jnp.mean(jnp.where(is_present, bce_losses + overlap_losses, self.absent_weight * bce_losses))
