"""Trains the head of `default-1` from scratch on synthetic cabin scenes. It downloads only the backbone.

    pcnet train --config=cabin_quickstart --workdir=runs/cabin

Fold 0 is held out for `pcnet evaluate --data=cabin --fold=0`. docs/results.md has the time and the score.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config, load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("default_model_1")
    config.update(image_size=280, inference_size=0, feature_cache_gb=2.0, data=base_config().data)
    config.data.update(path="cabin", fold=0, absent_share=0.1)
    config.train.update(steps=300, batch_size=4, accumulate=1, shots=(1,), log_every=25, checkpoint_every=100)
    config.validation.update(every=100, episodes=30)
    return config
