r"""PCNet on FSS-1000's 520 training classes.

    pcnet train --config=fss1000 --workdir=runs/fss --config.data.path=fewshot_data \
        --config.data.list=splits/fss/trn.txt

docs/evaluation.md has the command that scores it, and the published scores to expect.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config().lock()
    config.data.update(mask_values="binary", list="splits/fss/trn.txt", left_out_pixels="background")
    return config
