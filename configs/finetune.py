"""Fine-tunes the default model on your classes. Three images per class are enough.

    pcnet train --config=finetune --workdir=runs/mine --config.data.path=DATA

It prints the scores on held-out images before and after training. A model whose score falls is not exported.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config, load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("default_model")
    config.update(init_from="default", grow_from="", feature_cache_gb=10.0, data=base_config().data)
    config.data.update(views=(3,), absent_share=0.25, negative_share=0.35)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=10)
    config.train.update(steps=300, batch_size=4, accumulate=1, shots=(1,), log_every=25, checkpoint_every=100)
    config.validation.update(hold_out="images", share=0.2, every=300, episodes=100, shots=5, group_variants=True)
    return config
