r"""PCNet on PASCAL-5i, from VOC 2012 with SBD's masks and HSNet's lists.

    pcnet train --config=pascal5i --workdir=runs/pascal0 --config.data.fold=0 \
        --config.data.path=VOCdevkit/VOC2012 --config.data.list=splits/pascal/trn

docs/evaluation.md has the command that scores it, and the published scores to expect.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config().lock()
    # Without the list, training would include the benchmark's test images.
    config.data.update(fold=0, folds="consecutive", list="splits/pascal/trn", left_out_pixels="background")
    return config
