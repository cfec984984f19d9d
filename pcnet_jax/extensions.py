"""The public API with which a recipe registers a custom backbone or loss. examples/own_backbone.py uses all of it."""

from pcnet_jax.models.backbones.base import Architecture, Tensors, normalise
from pcnet_jax.models.backbones.registry import register_backbone
from pcnet_jax.models.base import Prediction
from pcnet_jax.models.losses import register_loss

__all__ = ["Architecture", "Prediction", "Tensors", "normalise", "register_backbone", "register_loss"]
