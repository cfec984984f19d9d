"""The interface that every backbone implements: images in, and a list of feature maps out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models.ops.precision import PrecisionModule

Tensors = Mapping[str, np.ndarray]

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalise(pixels: UInt8[Array, "*n 3"]) -> Float[Array, "*n 3"]:
    """Standardizes RGB values from 0 to 255 with ImageNet's mean and standard deviation, and returns float32."""
    return (pixels.astype(jnp.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD


def convert_lists_to_tuples(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts options read from JSON to Flax module fields, which must be hashable."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}


class Architecture(PrecisionModule):
    """A backbone's layers, and the mapping of pretrained tensors to their parameters.

    Attributes:
        kind: the layout of the feature maps. "pyramid" is one map at stride 4, then one or more at each of the strides
            8, 16 and 32, with sizes rounded up. "patches" is two or more maps with equal channels at stride 14. Both
            are ordered from shallow to deep.
    """

    kind: ClassVar[Literal["pyramid", "patches"]]

    def __call__(self, pixels: UInt8[Array, "b h w 3"]) -> list[Float[Array, "b _h _w _c"]]:
        """Returns the feature maps of RGB images. They must be in `dtype`, so that a cached map equals a new one."""
        raise NotImplementedError

    @nn.nowrap
    def standard_name(self, name: str) -> str | None:
        """Returns the key in `tensor_shapes` of the checkpoint's tensor `name`, or None to ignore that tensor."""
        raise NotImplementedError

    @nn.nowrap
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor that a checkpoint must contain, by standard name."""
        raise NotImplementedError

    @nn.nowrap
    def convert(self, tensors: Tensors) -> Tensors:
        """Converts float32 tensors, by standard name, to Flax parameters, by "/"-joined path."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Backbone:
    """An architecture with its pretrained parameters.

    Attributes:
        name: the name under which it is registered.
        architecture: the Flax module.
        params: the module's parameter tree.
        checksum: the SHA-256 of the pretrained tensors, which exports store.
        version: changes when the architecture or its conversion does, which invalidates cached features.
        source: the path or Hugging Face repository of the weights.
    """

    name: str
    architecture: Architecture
    params: Any
    checksum: str
    version: str
    source: str
