"""A model as pure functions of its parameters. `Segmenter` calls the same compiled functions on crops and tiles."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from pcnet_jax.errors import PcnetError
from pcnet_jax.inference import exports
from pcnet_jax.models.backbones.base import Architecture
from pcnet_jax.models.backbones.features import FeatureMaps, extract_features
from pcnet_jax.models.base import FewShotModel, Model, Params, Prediction, ShotFeatures, Shots, SupportFeatures
from pcnet_jax.models.mask_pyramid import PackedMask, build_mask_pyramid
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.storage import files

ArrayLike = Array | np.ndarray


class Features(NamedTuple):
    """The network's input for one square crop.

    Attributes:
        image: the resized crop, (size, size, 3), RGB from 0 to 255.
        maps: the backbone's feature maps of `image`.
    """

    image: Any
    maps: FeatureMaps


jax.export.register_namedtuple_serialization(Features, serialized_name="pcnet_jax.Features")


def require_few_shot_model(model: Model) -> FewShotModel:
    """Returns `model`, or raises `PcnetError` if it is supervised."""
    if not isinstance(model, FewShotModel):
        raise PcnetError(
            "This model is supervised: it has fixed classes and takes no examples. Omit --support, or call `recall` "
            "instead of `encode`."
        )
    return model


@functools.partial(jax.jit, static_argnums=0)
def encode_shot(
    model: FewShotModel, params: Params, features: Features, masks: Sequence[Any], valid: Sequence[Any]
) -> ShotFeatures:
    """Encodes one support crop. `masks` and `valid` are as in `Shots`, with k = 1."""
    feature_maps = [feature_map[None] for feature_map in features.maps]
    shot = Shots(features=feature_maps, images=features.image[None], masks=masks, valid=valid)
    return model.apply({"params": params}, shot, method="encode_shot")


@functools.partial(jax.jit, static_argnums=0)
def encode_packed_shot(model: FewShotModel, params: Params, features: Features, mask: PackedMask) -> ShotFeatures:
    """Builds the mask pyramid on the device, and calls `encode_shot`."""
    pyramid = build_mask_pyramid(mask, model.get_mask_sizes(len(features.image)))
    masks, valid = jax.tree.map(lambda level: level[None], pyramid)
    return encode_shot(model, params, features, masks, valid)


@jax.jit
def _create_padding_shot(shot: ShotFeatures) -> ShotFeatures:
    return jax.tree.map(jnp.zeros_like, shot)


def pad_shots(shots: list[ShotFeatures]) -> list[ShotFeatures]:
    """Appends all-zero shots up to a count of 1, 5, 15, 30, 60 and so on.

    A few compiled programs then serve every count, and the papers' 1-shot and 5-shot settings need no padding.
    """
    padded_count = 1
    while padded_count < len(shots):
        padded_count = {1: 5, 5: 15}.get(padded_count, 2 * padded_count)
    if padded_count == len(shots):
        return shots
    return shots + [_create_padding_shot(shots[0])] * (padded_count - len(shots))


@functools.partial(jax.jit, static_argnums=0)
def aggregate(model: FewShotModel, params: Params, shots: Sequence[ShotFeatures]) -> SupportFeatures:
    """Combines encoded shots into the support features that `predict_crop` takes."""
    return model.apply({"params": params}, shots, method="aggregate")


@functools.partial(jax.jit, static_argnums=0)
def predict_crop(model: Model, params: Params, features: Features, support: SupportFeatures) -> Prediction:
    """Predicts one query crop. It returns only two intermediates, so that XLA need not materialise the others."""
    prediction: Any = model.apply({"params": params}, features.maps, features.image, support, method="predict")
    return prediction.select_intermediates("deep", "uncapped")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    """A backbone and a head without arrays. Its methods work under `jit`, `vmap`, `grad` and `jax.export`.

    Each method takes the `params` from `load_network`. An image is (H, W, 3), RGB from 0 to 255, of any numeric dtype
    and already upright. It is resized whole to a square of `image_size`, without preserving its aspect ratio.
    """

    model: Model
    backbone: Architecture
    image_size: int

    def embed(self, params: Params, image: Shaped[ArrayLike, "h w 3"] | Features) -> Features:
        """Returns the backbone's features, which `encode` and `predict` accept instead of the image."""
        if isinstance(image, Features):
            return image
        if jnp.ndim(image) != 3 or image.shape[-1] != 3:
            raise PcnetError(f"image must have the shape (H, W, 3), got {jnp.shape(image)}; use vmap for a batch.")
        image = _resize_to_square(image, self.image_size)
        return Features(image, extract_features(self.backbone, params["backbone"], image))

    def encode(
        self,
        params: Params,
        images: Shaped[ArrayLike, "k h w 3"] | Sequence[Any],
        masks: Shaped[ArrayLike, "k h w *classes"] | Sequence[Any],
        valid: Shaped[ArrayLike, "k h w"] | Sequence[Any] | None = None,
    ) -> SupportFeatures:
        """Encodes a support set of K images.

        Args:
            params: from `load_network`.
            images: (K, H, W, 3), or a sequence of images or of results of `embed`.
            masks: (K, H, W) or (K, H, W, classes), from 0 to 1.
            valid: (K, H, W), 0 for pixels to ignore and 1 elsewhere. By default no pixel is ignored.

        Returns:
            A tree of arrays for `predict`.
        """
        model = require_few_shot_model(self.model)
        if not 0 < len(images) == len(masks):
            raise PcnetError(f"images and masks must have the same length >= 1, got {len(images)} and {len(masks)}.")
        mask_sizes, shots = model.get_mask_sizes(self.image_size), []
        for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
            valid_pixels = jnp.ones(mask.shape[:2]) if valid is None else valid[index]
            foreground = jnp.atleast_3d(mask) * valid_pixels[..., None]
            mask_pyramid = [_resize_to_square(foreground, size)[None] for size in mask_sizes]
            valid_pyramid = [_resize_to_square(valid_pixels, size)[None] for size in mask_sizes]
            shots.append(encode_shot(model, params["head"], self.embed(params, image), mask_pyramid, valid_pyramid))
        return aggregate(model, params["head"], shots)

    def predict(
        self, params: Params, image: Shaped[ArrayLike, "h w 3"] | Features, support: SupportFeatures
    ) -> Float[Array, "classes _g _g"]:
        """Returns each class's logits, on a square grid that spans the image."""
        return predict_crop(self.model, params["head"], self.embed(params, image), support).logits


def _resize_to_square(array: Shaped[ArrayLike, "h w *c"], size: int) -> Float[Array, "size size *c"]:
    return jax.image.resize(jnp.asarray(array, jnp.float32), (size, size, *array.shape[2:]), "linear")


def load_network(
    model: files.PathLike | None = None,
    *,
    image_size: int | None = None,
    precision: str = "auto",
    backbone_weights: files.PathLike = "",
) -> tuple[Network, dict[str, Params]]:
    """Loads the default model or an exported one as pure functions. The arguments are those of `Segmenter.load`.

    Returns:
        The network, and its parameters as {"backbone": ..., "head": ...}.
    """
    export = exports.read_export(model or exports.DEFAULT_MODEL_NAME)
    backbone = export.load_backbone(resolve_compute_dtype(precision), backbone_weights)
    head, frozen_backbone, input_size = export.build_model(backbone, image_size)
    network = Network(model=head, backbone=frozen_backbone.architecture, image_size=input_size)
    return network, {"backbone": frozen_backbone.params, "head": jax.device_put(export.params)}
