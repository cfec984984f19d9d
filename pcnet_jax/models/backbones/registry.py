"""Backbones by name: the built-in ones, and those that recipes register."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from pcnet_jax.errors import PcnetError
from pcnet_jax.models.backbones.base import Architecture, convert_lists_to_tuples
from pcnet_jax.models.backbones.dinov2 import DinoV2
from pcnet_jax.models.backbones.resnet import ResNet
from pcnet_jax.storage.fingerprints import hash_file

# Increment this when a built-in architecture's output or its `convert` changes, to invalidate the cached weights and
# features.
_BUILT_IN_VERSION = "2"


class PretrainedConfig(NamedTuple):
    """An architecture and the source of its weights.

    Attributes:
        architecture: the Flax module, with its default fields.
        weights: a `source` of `loading.fetch_weights`, or "" if the recipe must set `backbone.weights`.
        version: part of the cache keys of the converted weights and the features.
    """

    architecture: Architecture
    weights: str
    version: str = _BUILT_IN_VERSION


BACKBONES = {
    "resnet50": PretrainedConfig(ResNet(), "timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef"),
    "dinov2_small": PretrainedConfig(DinoV2(), "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "dinov2_base": PretrainedConfig(DinoV2(width=768), "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "dinov2_small_registers": PretrainedConfig(
        DinoV2(registers=4), "facebook/dinov2-with-registers-small@0d9846e56b43a21fa46d7f3f5070f0506a5795a9"
    ),
    "dinov2_base_registers": PretrainedConfig(
        DinoV2(width=768, registers=4), "facebook/dinov2-with-registers-base@a1d738ccfa7ae170945f210395d99dde8adb1805"
    ),
}


def register_backbone(name: str, architecture: Architecture, weights: str = "") -> None:
    """Registers a backbone, which a recipe selects with `backbone.name`.

    Editing the file that defines `architecture` invalidates its cached weights and features.

    Args:
        name: the value for `backbone.name`. It must not be a built-in backbone's name.
        architecture: the Flax module.
        weights: a safetensors file or a Hugging Face repository. If it is empty, set `backbone.weights`.
    """
    if name in BACKBONES and BACKBONES[name].version == _BUILT_IN_VERSION:
        raise PcnetError(f"register_backbone got name={name!r}, which is a built-in backbone; choose another name.")
    # A user's architecture has no version constant, so the hash of its file serves as one.
    source_path = Path(inspect.getfile(inspect.unwrap(type(architecture).__call__)))
    BACKBONES[name] = PretrainedConfig(architecture, weights, version=hash_file(source_path))


def build_architecture(name: str, options: Mapping[str, Any], dtype: DTypeLike) -> Architecture:
    """Returns the module of the backbone `name`, with `dtype` and with its fields overridden by `options`."""
    if name not in BACKBONES:
        raise PcnetError(
            f"backbone.name must be one of {', '.join(BACKBONES)}, got {name!r}. If a recipe registers this backbone, "
            "pass it with --recipe=FILE."
        )
    return BACKBONES[name].architecture.clone(dtype=dtype, **convert_lists_to_tuples(options))
