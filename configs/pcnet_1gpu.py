"""The paper's recipe on one GPU. If its batch of 8 does not fit, raise train.accumulate.

    pcnet train --config=pcnet_1gpu --workdir=runs/pcnet --config.data.path=DATA

docs/accelerators.md says how to launch it, and what has been tested.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("pcnet_resnet50")
