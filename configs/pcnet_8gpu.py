"""The paper's recipe on eight GPUs, with one episode each. It can resume a run of pcnet_1gpu, and the reverse.

    pcnet train --config=pcnet_8gpu --workdir=runs/pcnet --config.data.path=DATA

docs/accelerators.md says how to launch it, and what has been tested.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("pcnet_resnet50")
    config.train.update(log_every=200, checkpoint_every=2000)
    return config
