"""The inputs that the JAX and PyTorch workloads share."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pcnet_jax.data.io import images
from pcnet_jax.data.synthetic.cabin import generate_cabin_scene
from pcnet_jax.data.transforms import resize_image

PRECISION_VARIABLE = "PCNET_BENCHMARK_PRECISION"
PCNET_IMAGE_SIZE = 400
# The side of the square image that SAM is prompted on, and the (x, y) of the prompts in it.
PROMPT_IMAGE_SIZE = 1000
PROMPT_POINTS = [[500.0, 500.0], [540.0, 520.0]]

_LOCKER_LABEL = 7
_CABIN_CLASS_COUNT = 36


class SyntheticEpisode(NamedTuple):
    """RGB images of shape (384, 512, 3), and boolean masks of shape (384, 512)."""

    query: np.ndarray
    support_images: list[np.ndarray]
    support_masks: list[np.ndarray]


def get_precision() -> str:
    """Returns the benchmark's --precision, which the workloads' processes inherit through the environment."""
    return os.environ.get(PRECISION_VARIABLE, "auto")


def generate_episode(shots: int) -> SyntheticEpisode:
    """Generates an episode of cabin scenes that contain the same locker class."""
    scene_indices = [_LOCKER_LABEL - 1 + _CABIN_CLASS_COUNT * index for index in range(1 + shots)]
    (query, _), *support_scenes = map(generate_cabin_scene, scene_indices)
    return SyntheticEpisode(
        query=query,
        support_images=[image for image, _ in support_scenes],
        support_masks=[labels == _LOCKER_LABEL for _, labels in support_scenes],
    )


def generate_square_image(size: int) -> np.ndarray:
    """Generates a cabin scene of shape (size, size, 3)."""
    return resize_image(generate_episode(shots=0).query, size)


def write_jpegs(source_paths: Sequence[Path], directory: Path, megapixels: Sequence[float]) -> list[Path]:
    """Writes one JPEG for each size in `megapixels`, cycling through the source images, and returns their paths.

    Noise is added, because an upscaled image would otherwise have less detail than a real one of its size.
    """
    directory.mkdir(parents=True)
    rng, paths = np.random.default_rng(0), []
    for index, (size, source_path) in enumerate(zip(megapixels, itertools.cycle(source_paths))):
        image = Image.fromarray(images.to_rgb8(images.read_image(source_path)))
        scale = (size * 1e6 / (image.width * image.height)) ** 0.5
        pixels = np.asarray(image.resize((round(image.width * scale), round(image.height * scale))))
        noise = rng.integers(8, size=(*pixels.shape[:2], 1), dtype=np.uint8)
        path = directory / f"{index:03}.jpg"
        Image.fromarray(np.minimum(pixels, 247) + noise).save(path, quality=90)
        paths.append(path)
    return paths
