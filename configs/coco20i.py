"""PCNet on COCO-20i, from COCO 2014's original files.

    pcnet train --config=coco20i --workdir=runs/coco0 --config.data.fold=0 --config.data.path=coco

docs/evaluation.md has the command that scores it, and the published scores to expect.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config().lock()
    config.data.update(fold=0, folds="interleaved", split="train2014", left_out_pixels="background")
    config.train.steps = 300_000
    config.validation.every = 5000
    return config
