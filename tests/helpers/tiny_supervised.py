"""A recipe for a PSPNet that trains in seconds, on the same narrow ResNet as `tiny_recipe`."""

from pathlib import Path

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe


def get_config():
    config = load_recipe("pspnet")
    tiny_config = load_recipe(str(Path(__file__).with_name("tiny_recipe.py")))
    config.unlock()
    config.backbone = tiny_config.backbone
    config.model.options = ConfigDict({"width": 32, "blocks": (1, 1)})
    config.lock()
    config.update(image_size=64, precision="float32")
    config.data.update(images="all", views=(1,))
    config.optimizer.update(learning_rate=0.02, warmup_steps=5)
    config.train.update(steps=150, log_every=50)
    config.validation.every = 150
    return config
