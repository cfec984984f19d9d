"""Helpers for the tests of `pcnet_jax.training`."""

import numpy as np

from tests.helpers.common import TINY_RECIPE, save_image

# They make the tiny recipe validate as the `finetune` recipe does.
FINE_TUNING_OVERRIDES = (
    "validation.classes=",
    "validation.hold_out=images",
    "validation.share=0.25",
    "validation.shots=2",
)


def write_sample(directory, name, image, labels):
    """Writes an image and its mask in the layout of `write_shapes_dataset`."""
    save_image(directory / "images" / f"{name}.png", np.ascontiguousarray(image))
    save_image(directory / "masks" / f"{name}.png", np.ascontiguousarray(labels))


def read_relocatable_tiny_recipe():
    """Returns the tiny recipe's source, changed so that a copy in any directory finds the backbone's weights."""
    return TINY_RECIPE.read_text().replace("Path(__file__)", f"Path({str(TINY_RECIPE)!r})")
