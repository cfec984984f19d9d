"""PCNet as published: 400 px, frozen ResNet50, SGD, batches of 8 one-shot episodes.

    pcnet train --config=pcnet_resnet50 --workdir=runs/pcnet --config.data.path=DATA

It is meant for a GPU or TPU. The paper trains "until the model converges", so the number of steps is our choice.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config().lock()
    # The paper's 1,000 images became 7,255 by augmentation, so one view in seven is the original.
    config.data.update(augmentation="paper", views=(7,))
    return config
