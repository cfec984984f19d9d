"""The interface that every segmentation model implements.

A few-shot model processes one episode: K support images (shots), any number of classes, and one query. Batches are made
with `jax.vmap`, so no information passes between episodes.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, TypedDict, cast

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pcnet_jax.data.io.images import IntensityWindow
from pcnet_jax.errors import PcnetError
from pcnet_jax.models.backbones.base import Architecture, Backbone
from pcnet_jax.models.ops.precision import PrecisionModule

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 1540

# A Flax parameter tree.
type Params = Any
# The result of `encode_shot`: a pytree whose structure each model defines. It is never saved.
type ShotFeatures = Any
# The result of `aggregate`: a pytree of dictionaries, lists and arrays whose structure each model defines. Saved
# supports store this structure, so its keys and its order must never change.
type SupportFeatures = Any
# Values to log, by name.
type Metrics = dict[str, Array]


@flax.struct.dataclass
class Shots:
    """The K labelled images of a support set.

    Attributes:
        features: the backbone's feature maps.
        images: RGB, at the model's image size.
        masks: for each size in `get_mask_sizes`, the fraction of each cell that each class covers.
        valid: for each size in `get_mask_sizes`, the fraction of each cell that is neither ignored nor padding.
    """

    features: Sequence[Float[Array, "k _h _w _c"]]
    images: UInt8[Array, "k s s 3"]
    masks: Sequence[Float[Array, "k _h _w classes"]]
    valid: Sequence[Float[Array, "k _h _w"]]


class Intermediates(TypedDict, total=False):
    """Intermediate results of a prediction, for losses and diagnosis. Registered losses can read them by key."""

    # All models: the two trainable feature maps to which Model Doctor's losses apply.
    deep: Float[Array, "classes _h _w _c"]
    shallow: Float[Array, "_h _w _c"]

    # PCNet: each PCC block's cross-attention output, and the projected prototypes that RPD distils.
    pixel_cues_0: Float[Array, "classes _h _w _maps"]
    pixel_cues_1: Float[Array, "classes _h _w _maps"]
    pixel_cues_2: Float[Array, "classes _h _w _maps"]
    prototypes: Float[Array, "classes maps _c"]

    # The similarity models, whose patch grid is g × g.
    first_logits: Float[Array, "classes g g"]  # From the head's first pass.
    token_logits: Float[Array, "classes g g"]  # From its second pass.
    halfway_logits: Float[Array, "classes 2*g 2*g"]  # From the decoder's first stage.
    fine_logits: Float[Array, "classes 8*g 8*g"]  # From its second stage.
    uncapped: Float[Array, "classes 8*g 8*g"]  # `fine_logits` + `pixel_bias`, before `presence` caps them.
    presence: Float[Array, " classes"]  # The logit that each class is in the query.


@flax.struct.dataclass
class Prediction:
    """A model's output for one query.

    Attributes:
        logits: on a square grid that spans the image.
        intermediates: values for losses and diagnosis.
    """

    logits: Float[Array, "classes h w"]
    intermediates: Intermediates

    def select_intermediates(self, *names: str) -> "Prediction":
        """Returns a copy with only those of the named intermediates that exist, so that XLA can discard the others."""
        selected = {name: value for name, value in self.intermediates.items() if name in names}
        return Prediction(logits=self.logits, intermediates=cast(Intermediates, selected))


class Model(PrecisionModule):
    """Base class of segmentation models. Every hyperparameter must be a field, so that exports record it.

    Attributes:
        backbone_kind: the `Architecture.kind` that the model requires.
        size_multiple: the image size is rounded to a multiple of this many pixels.
    """

    backbone_kind: ClassVar[str]
    size_multiple: ClassVar[int] = 1

    @nn.nowrap
    def resolve_image_size(self, backbone: Architecture, requested_size: int) -> int:
        """Returns `requested_size`, in pixels, rounded to the nearest multiple of `size_multiple`.

        Raises:
            PcnetError: if `backbone` is of the wrong kind, or `requested_size` is out of range.
        """
        if backbone.kind != self.backbone_kind:
            raise PcnetError(
                f"{type(self).__name__} cannot use {type(backbone).__name__}: it needs a backbone of the kind "
                f"{self.backbone_kind!r}, got {backbone.kind!r}."
            )

        def round_size(size: int) -> int:
            return self.size_multiple * round(size / self.size_multiple)

        # `MIN_IMAGE_SIZE` may be rounded down, and an export trained at that size then requests the rounded value.
        min_size = min(MIN_IMAGE_SIZE, round_size(MIN_IMAGE_SIZE))
        if not min_size <= requested_size <= MAX_IMAGE_SIZE:
            raise PcnetError(f"image_size is {requested_size}; it must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.")
        return round_size(requested_size)

    @nn.nowrap
    def get_frozen_backbone(self, backbone: Backbone) -> Backbone:
        """Returns the part of `backbone` that stays frozen and supplies the model's input features."""
        return backbone

    @nn.nowrap
    def init_from_backbone(self, params: Params, backbone_params: Params) -> Params:
        """Returns the newly initialized `params`, with pretrained values for any layers taken from the backbone."""
        return params

    @nn.nowrap
    def get_output_size(self, image_size: int) -> int:
        """Returns the height and width of the logits for an `image_size` × `image_size` input."""
        raise NotImplementedError

    def predict(
        self, features: Sequence[Float[Array, "_h _w _c"]], image: UInt8[Array, "s s 3"], support: SupportFeatures
    ) -> Prediction:
        """Segments one query.

        Args:
            features: the frozen backbone's feature maps of `image`.
            image: RGB, at the model's image size.
            support: the result of `aggregate`, or class indices for a `SupervisedModel`.
        """
        raise NotImplementedError

    @nn.nowrap
    def compute_loss(
        self, prediction: Prediction, mask: Float[Array, "classes h w"], valid: Float[Array, "h w"]
    ) -> tuple[Float[Array, ""], Metrics]:
        """Computes the loss of one query.

        Args:
            prediction: the result of calling the model.
            mask: the fraction of each cell of the logits' grid that each class covers.
            valid: the fraction of each cell that is not ignored.

        Returns:
            The loss, and the metrics to log.
        """
        raise NotImplementedError


class SupervisedModel(Model):
    """A model that segments only the classes that it was trained on. Training sets its three fields from the dataset.

    The `support` argument of `predict` holds the requested classes' indices in `labels`.

    Attributes:
        labels: each class's label value.
        names: each class's name.
        window: the intensity window of high-bit-depth images.
    """

    labels: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    window: IntensityWindow | None = None

    @nn.nowrap
    def init_from_backbone(self, params: Params, backbone_params: Params) -> Params:
        """Copies the pretrained weights of each layer that has the same name in `params` and in `backbone_params`."""
        pretrained = {name: backbone_params[name] for name in params.keys() & backbone_params.keys()}
        return params | jax.tree.map(lambda x: jnp.array(x, jnp.float32), pretrained)


class FewShotModel(Model):
    """A model that segments the classes of a support set, by `encode_shot`, `aggregate` and then `predict`."""

    @nn.nowrap
    def get_mask_sizes(self, image_size: int) -> tuple[int, ...]:
        """Returns the sizes of the square grids on which `encode_shot` takes `Shots.masks` and `Shots.valid`."""
        raise NotImplementedError

    def encode_shot(self, shots: Shots) -> ShotFeatures:
        """Computes the features that depend on no other shot. Inference passes one shot at a time, to limit memory.

        A result of all zeros is padding: it must not change a prediction, and should cost `predict` no time.
        """
        raise NotImplementedError

    def aggregate(self, encoded: Sequence[ShotFeatures]) -> SupportFeatures:
        """Combines results of `encode_shot`, and does all remaining work that does not depend on the query."""
        raise NotImplementedError

    def __call__(
        self, shots: Shots, features: Sequence[Float[Array, "_h _w _c"]], image: UInt8[Array, "s s 3"]
    ) -> Prediction:
        """Runs a whole episode: encodes `shots`, and segments the query `image` from its `features`."""
        return self.predict(features, image, self.aggregate([self.encode_shot(shots)]))
