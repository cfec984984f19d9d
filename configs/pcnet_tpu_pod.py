"""PCNet on a TPU slice of up to 64 devices. Run it on every host:

    pcnet train --config=pcnet_tpu_pod --multihost --workdir=gs://BUCKET/pcnet --config.data.path=DATA

It trains on as many episodes as the paper's recipe, but with eight times the batch size and learning rate, so it does
not reproduce the paper's run. docs/accelerators.md says how to launch it, and what has been tested.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("pcnet_resnet50")
    config.optimizer.update(learning_rate=0.008, warmup_steps=500)
    config.train.update(steps=12_500, batch_size=64, checkpoint_every=250)
    config.validation.every = 500
    return config
