"""A supervised PSPNet on ResNet50, at a size that a CPU can train. It segments only its training classes.

    pcnet train --config=pspnet --workdir=runs/pspnet --config.data.path=DATA
    pcnet evaluate --data=DATA --model=EXPORT --out=scores

It reserves a third of the images for that test. docs/results.md has the time and the scores.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = ConfigDict({"name": "pspnet", "options": {"width": 256}})
    config.lock()
    config.image_size = 192
    config.data.update(images="train", views=(8,))
    config.optimizer.update(name="adamw", learning_rate=2e-3, weight_decay=0.05, schedule="cosine", warmup_steps=30)
    # Batch norm is folded into the pretrained stages, so nothing would rescale them after a large step.
    config.optimizer.update(clip_norm=1.0, slow_layers=("layer",), slow_rate=0.02)
    config.train.update(steps=800, batch_size=4, checkpoint_every=200)
    config.validation.update(hold_out="images", every=400, episodes=100, group_variants=True)
    return config
