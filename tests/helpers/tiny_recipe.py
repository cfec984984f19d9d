"""A recipe for a PCNet that trains in seconds, on a narrow ResNet with stored random weights."""

from pathlib import Path

from ml_collections import ConfigDict

from pcnet_jax.recipes import base_config


def get_config():
    config = base_config()
    config.backbone.options = ConfigDict({"width": 4, "blocks": (1, 2, 1, 1)})
    config.model.options.update(heads=2, cue_width=8, prototype_width=8, fusion_width=16)
    config.lock()
    config.update(image_size=64, precision="float32", feature_cache_gb=0.1)
    config.backbone.weights = str(Path(__file__).parents[1] / "formats" / "v1" / "export" / "backbone.safetensors")
    config.data.left_out_pixels = "background"  # The runs in tests/formats were trained with this value.
    config.optimizer.update(name="adamw", learning_rate=0.01)
    config.train.update(steps=60, batch_size=4, log_every=10, checkpoint_every=20)
    config.validation.update(every=20, episodes=6, classes=("cyan",))
    return config
