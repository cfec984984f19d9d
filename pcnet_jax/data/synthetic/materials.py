"""Textures for `texture_targets`: homogeneous patches of real images, and procedural noise."""

import functools

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy import ndimage

from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.io import images
from pcnet_jax.data.synthetic.canvas import sample_smooth_noise

SCENE_SIZE = 336
FloatImage = Float[np.ndarray, "h w 3"]  # RGB from about 0 to 255
FloatMap = Float[np.ndarray, "h w"]


def sample_noise(rng: np.random.Generator, cell_count: float, anisotropy: float = 1.0) -> FloatMap:
    """Samples smooth noise with `cell_count / anisotropy` cells down and `cell_count * anisotropy` across a scene."""
    grid_shape = np.clip([cell_count / anisotropy, cell_count * anisotropy], 2, SCENE_SIZE)
    row_count, column_count = grid_shape.astype(int).tolist()
    return sample_smooth_noise(rng, (SCENE_SIZE, SCENE_SIZE), (row_count, column_count))


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def warp_image(pixels: FloatImage, coordinates: Float[np.ndarray, "2 h w"]) -> FloatImage:
    """Samples `pixels` bilinearly at (y, x) `coordinates`, with mirrored padding."""
    channels = [ndimage.map_coordinates(pixels[..., index], coordinates, order=1, mode="mirror") for index in range(3)]
    return np.stack(channels, axis=-1)


class MaterialSampler:
    """Samples backgrounds and textures of `SCENE_SIZE` × `SCENE_SIZE` pixels from the images of a dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._get_patch = functools.cache(self._find_homogeneous_patch)

    def sample_image_crop(self, rng: np.random.Generator) -> FloatImage:
        """Returns a random square crop of a random image."""
        pixels, _ = self._read_sample(int(rng.integers(len(self._dataset.samples))))
        image = Image.fromarray(pixels)
        side = min(image.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, length - side) for length in image.size)
        return np.asarray(image.resize((SCENE_SIZE, SCENE_SIZE), box=(left, top, left + side, top + side)), np.float32)

    def sample_texture(self, class_rng: np.random.Generator, rng: np.random.Generator) -> FloatImage:
        """Returns a random instance, drawn from `rng`, of the material that `class_rng` selects."""
        sample_index, is_real = int(class_rng.integers(len(self._dataset.samples))), class_rng.random() < 0.7
        magnification, has_random_rotation = sample_log_uniform(class_rng, 0.6, 2.5), class_rng.random() < 0.5
        noise_layers = [
            (sample_log_uniform(class_rng, 4, 250), sample_log_uniform(class_rng, 0.3, 3), class_rng.uniform(1, 9))
            for _ in range(3)
        ]
        base_color = class_rng.uniform(60, 190) + class_rng.normal(0, class_rng.choice([0, 10, 35]), 3)
        patch = self._get_patch(sample_index) if is_real else None
        if patch is not None:
            angle = rng.uniform(0, 2 * np.pi) if has_random_rotation else rng.normal(0, 0.1)
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            coordinates = np.einsum("ij,jyx->iyx", rotation, np.indices((SCENE_SIZE, SCENE_SIZE))) / magnification
            # The elastic distortion hides the patch's mirrored repeats.
            coordinates = coordinates * np.exp(rng.normal(0, 0.2)) + [9 * sample_noise(rng, 5) for _ in range(2)]
            pixels = warp_image(patch, coordinates + rng.uniform(0, 300, (2, 1, 1)))
        else:
            layers = [gain * sample_noise(rng, cell_count, anisotropy) for cell_count, anisotropy, gain in noise_layers]
            pixels = base_color + np.sum(layers, axis=0)[..., None]
        mean_color = pixels.mean(axis=(0, 1))
        channel_gains = np.exp(rng.normal(0, 0.18) + rng.normal(0, 0.03, 3))
        contrast = np.exp(rng.normal(0, 0.25))
        return (mean_color + (pixels - mean_color) * contrast) * channel_gains

    def _read_sample(self, index: int) -> tuple[images.RgbImage, np.ndarray]:
        image, labels = self._dataset.samples[index].read()
        return images.to_rgb8(image), labels

    def _find_homogeneous_patch(self, index: int) -> FloatImage | None:
        """Returns the random square with the most fine texture relative to its large-scale structure.

        Only unlabelled squares are candidates, so no excluded class can leak in. The result is None if there are none.
        """
        pixels, labels = self._read_sample(index)
        rng, side = np.random.default_rng([42, index]), min(128, *labels.shape) // 4 * 4
        corners = rng.integers(0, np.subtract(labels.shape, side) + 1, (60, 2)).tolist()
        windows = (np.s_[top : top + side, left : left + side] for top, left in corners)

        def score_homogeneity(patch: FloatImage) -> float:
            block_means = patch.reshape(4, side // 4, 4, side // 4, 3).mean(axis=(1, 3))
            return float(np.abs(np.diff(patch, axis=0)).mean() / (block_means.std(axis=(0, 1)).mean() + 4))

        patches = [pixels[window].astype(np.float32) for window in windows if side > 4 and not labels[window].any()]
        return max(patches, key=score_homogeneity, default=None)
