"""PCNet for a CPU and a small dataset: 192 px, cached features, frozen attention, AdamW and a soft IoU.

    pcnet train --config=pcnet_cpu --workdir=runs/pcnet --config.data.path=DATA

The feature cache takes 6 MB of disk per image in bfloat16, and 12 MB in float32.
pcnet_cpu_public has the time and the scores.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config() -> ConfigDict:
    config = base_config().lock()
    config.update(image_size=192, inference_size=288, feature_cache_gb=20.0)
    # Selected on held-out classes, which the paper's loss alone under-segments.
    config.model.options.update(jaccard_weight=1.0, bce_weight=0.25)
    config.optimizer.update(name="adamw", learning_rate=1e-3, weight_decay=0.05, schedule="cosine", warmup_steps=50)
    # Trainable attention overfits a small dataset's classes, and its gradient takes half of a step's time.
    config.optimizer.update(clip_norm=1.0, slow_layers=("attention",), slow_rate=0.0)
    config.train.update(steps=1200, batch_size=4, accumulate=1, checkpoint_every=250)
    config.validation.update(every=600, episodes=100)
    return config
