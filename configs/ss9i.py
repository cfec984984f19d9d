"""The paper's SS-9i scheme on any dataset: one fold of classes and a third of the images are reserved for testing.

    pcnet train --config=ss9i --workdir=runs/fold0 --config.data.fold=0 --config.data.path=DATA
    pcnet evaluate --protocol=pcnet --fold=0 --data=DATA --model=EXPORT --out=scores

It needs a GPU. docs/evaluation.md has the paper's scores.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("pcnet_resnet50")
    config.data.update(fold=0, images="train", left_out_pixels="background")
    return config
