"""The supervised baseline of the PCNet paper's Table 5, at its 350 px and with its augmentations.

    pcnet train --config=pspnet_ss9i --workdir=runs/pspnet --config.data.path=DATA

It needs a GPU. docs/experiments.md has the table that it serves.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("pspnet")
    config.image_size = 350
    config.data.update(augmentation="paper", views=(7,))
    config.optimizer.update(learning_rate=1e-3, warmup_steps=500)
    config.train.update(steps=30_000, batch_size=8, checkpoint_every=1000)
    config.validation.every = 1000
    return config
