"""Models by name. An export stores only one of these names, so loading an export never runs code from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.models.backbones.base import convert_lists_to_tuples
from pcnet_jax.models.base import Model
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.models.pspnet import PSPNet
from pcnet_jax.models.similarity.contrast import ContrastNet
from pcnet_jax.models.similarity.model import SimilarityNet

MODELS: dict[str, type[Model]] = {
    "pcnet": PCNet,
    "similarity": SimilarityNet,
    "contrast": ContrastNet,
    "pspnet": PSPNet,
}


def build_model(name: str, options: Mapping[str, Any], dtype: DTypeLike) -> Model:
    """Returns the module of the model `name`, with `dtype` and with its fields set from `options`."""
    if name not in MODELS:
        raise PcnetError(
            f"model.name must be one of {', '.join(MODELS)}, got {name!r}. If a newer release wrote this model, "
            "upgrade pcnet-jax."
        )
    field_names = {field.name for field in dataclasses.fields(MODELS[name])}
    if unknown_names := sorted(options.keys() - field_names):
        raise PcnetError(
            f"The {name} model has no option {format_truncated_list(unknown_names)}; remove these keys from "
            "model.options, or start from a recipe for that model."
        )
    return MODELS[name](dtype=dtype, **convert_lists_to_tuples(options))


def get_model_options(model: Model) -> dict[str, Any]:
    """Returns every field of `model` that a stored config records."""
    names = [field.name for field in dataclasses.fields(model) if field.name not in ("dtype", "parent", "name")]
    return {name: getattr(model, name) for name in names}
