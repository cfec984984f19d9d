"""The types of a training example at each stage, from the loader to the loss.

A view is one augmented copy of an image. A few-shot example has 1 + K views: the query, and then its K support images.
A supervised example has one view.
"""

from typing import Any, NotRequired, TypedDict

import numpy as np
from jaxtyping import Array, Float, UInt8, UInt32


class RawExample(TypedDict):
    """One example as a loader returns it, before augmentation on the device.

    Attributes:
        images: the RGB views, at the network's input size.
        labels: for an episode, a `PackedMask` with a leading view axis. For a supervised example, (1, s, s) class
            indices: 0 is the background, and the dtype's maximum is ignored.
        seed: the seed of the random key that registered losses receive.
        augmentation: the fields of each view's `Augmentation`. It is present only with fresh augmentation.
        features: the backbone's feature maps. They are present only with a feature cache.
    """

    images: UInt8[Array, "views s s 3"]
    labels: Any
    seed: NotRequired[UInt32[Array, ""]]
    augmentation: NotRequired[Float[Array, "views fields"]]
    features: NotRequired[list[Float[Array, "views _h _w _c"]]]


class RawBatch(TypedDict):
    """`RawExample`s on the host, stacked along a leading axis."""

    images: UInt8[np.ndarray, "examples views s s 3"]
    labels: Any
    seed: UInt32[np.ndarray, " examples"]
    augmentation: NotRequired[Float[np.ndarray, "examples views fields"]]
    features: NotRequired[list[Float[np.ndarray, "examples views _h _w _c"]]]


class PreparedExample(RawExample):
    """An example with augmented `images`, and its target at the resolution of the logits.

    Attributes:
        target: the fraction of each cell that belongs to each class.
        target_valid: the fraction of each cell that is not ignored.
    """

    target: Float[Array, "classes h w"]
    target_valid: Float[Array, "h w"]


class PreparedEpisode(PreparedExample):
    """A prepared few-shot example. `masks` and `valid` are the mask pyramid of its support images, as in `Shots`."""

    masks: list[Float[Array, "k _h _w classes"]]
    valid: list[Float[Array, "k _h _w"]]
