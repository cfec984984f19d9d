"""Generates random backbone weights, so that parity and speed can be checked without network access."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from pcnet_jax.models.backbones.registry import BACKBONES
from pcnet_jax.models.sam.model import Sam
from pcnet_jax.storage import files, fingerprints

# Increment this when the generated values change.
_RANDOM_WEIGHTS_VERSION = 1


def _sample_tensor(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = rng.standard_normal(shape, np.float32)
    if len(shape) > 1:
        fan_in = noise[0].size
        return noise * fan_in**-0.5
    # Biases and running means are near 0; scales and running variances are near 1.
    return 0.1 * noise + (0 if name.endswith(("bias", "mean")) else 1)


def get_random_weights_path(backbone: str) -> Path:
    """Returns a safetensors file of random weights, with the tensor names and shapes of the published checkpoint.

    The file is generated on first use and cached, so that it is also converted only once.

    Args:
        backbone: a registered backbone's name, or "sam".
    """
    architecture = Sam() if backbone == "sam" else BACKBONES[backbone].architecture
    shapes = architecture.tensor_shapes()
    fingerprint = fingerprints.compute_fingerprint(version=_RANDOM_WEIGHTS_VERSION, shapes=list(shapes.items()))
    path = files.get_cache_directory("random") / f"{backbone}-{fingerprint}.safetensors"
    if not path.exists():
        rng = np.random.default_rng(0)
        tensors = {name: _sample_tensor(rng, name, shape) for name, shape in shapes.items()}
        files.write_bytes(path, safetensors.numpy.save(tensors))
    return path
