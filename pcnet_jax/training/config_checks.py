"""Checks a config's values before training loads any data or weights."""

import jax
from ml_collections import ConfigDict

from pcnet_jax.config import AdaptationConfig, TilingConfig, check_minimum
from pcnet_jax.errors import PcnetError
from pcnet_jax.training.step import check_batch_size

_CHOICES_BY_KEY = {
    "data.left_out_pixels": ("background", "void"),
    "data.augmentation": ("crops", "paper"),
    "validation.hold_out": ("classes", "images"),
    "optimizer.name": ("sgd", "adamw", "muon"),
    "optimizer.schedule": ("constant", "cosine"),
}
_MINIMUM_BY_KEY = {
    "train.steps": 1,
    "train.batch_size": 1,
    "train.log_every": 1,
    "train.checkpoint_every": 1,
    "train.accumulate": 0,
    "validation.every": 1,
    "validation.episodes": 1,
}


def check_config(config: ConfigDict) -> None:
    """Raises `PcnetError` for the first value that is out of range."""
    for key, choices in _CHOICES_BY_KEY.items():
        if config[key] not in choices:
            raise PcnetError(f"{key} must be {' or '.join(choices)}, got {config[key]!r}.")
    for key, minimum in _MINIMUM_BY_KEY.items():
        check_minimum(key, config[key], minimum)
    if min(config.train.shots, default=0) < 1:
        raise PcnetError(f"train.shots must be one or more numbers >= 1, got {config.train.shots}.")
    if not 0 < config.threshold < 1:
        raise PcnetError(f"threshold must be > 0 and < 1, got {config.threshold}.")
    # These constructors check their fields.
    TilingConfig(**config.tiling)
    AdaptationConfig(**config.adaptation)
    check_batch_size(config.train.batch_size, jax.device_count(), config.train.accumulate)
