"""Composites objects on a background with exact labels, and simulates lighting."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageFilter

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.structures.label_maps import LabelMap

_LIGHTING_GRID_SIZE = 192


class SyntheticScene(NamedTuple):
    """A generated image and its ground truth."""

    pixels: RgbImage
    labels: LabelMap


def sample_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], grid_shape: tuple[int, int]
) -> Float[np.ndarray, "h w"]:
    """Samples standard normal noise on a grid of `grid_shape`, and upsamples it bicubically to `shape`."""
    coarse = Image.fromarray(rng.standard_normal(grid_shape, np.float32))
    return np.asarray(coarse.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


class SceneCanvas:
    """An RGB image and its label map, which are updated together."""

    def __init__(self, background: Image.Image) -> None:
        self.image = background.convert("RGB")
        self.labels = np.zeros((background.height, background.width), np.uint16)

    def paste_object(
        self, sprite: Image.Image, label: int, rng: np.random.Generator, shadow: float = 0.0, candidate_count: int = 12
    ) -> None:
        """Pastes an object at the random position where it occludes the fewest labelled pixels.

        Args:
            sprite: an RGBA image. It is cropped if it exceeds the canvas.
            label: the label of the pixels whose alpha is over half.
            rng: samples the positions.
            shadow: the opacity of a drop shadow, from 0 to 1.
            candidate_count: the number of positions to compare.
        """
        sprite = sprite.crop(sprite.getbbox())
        sprite = sprite.crop((0, 0, min(sprite.width, self.image.width), min(sprite.height, self.image.height)))
        alpha = sprite.getchannel("A")
        mask = np.asarray(alpha) > 127
        positions = rng.integers(0, np.subtract(self.labels.shape, mask.shape) + 1, (candidate_count, 2)).tolist()
        regions = [self.labels[top : top + sprite.height, left : left + sprite.width] for top, left in positions]
        best = int(np.argmin([np.count_nonzero(region[mask]) for region in regions]))
        top, left = positions[best]
        if shadow:
            offset = max(1, round(mask.sum() ** 0.5 / 14))
            shadow_alpha = alpha.crop((-offset, -offset, alpha.width + offset, alpha.height + offset))
            shadow_alpha = shadow_alpha.filter(ImageFilter.GaussianBlur(offset / 2))
            self.image.paste((0, 0, 0), (left, top), shadow_alpha.point(lambda level: int(level * shadow)))
        self.image.paste(sprite, (left, top), alpha)
        regions[best][mask] = label


def apply_lighting(image: Image.Image, rng: np.random.Generator, strength: float = 1.0) -> RgbImage:
    """Adds uneven exposure, a hard shadow edge and glare, all scaled by `strength`; then a tint and sensor noise."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, _LIGHTING_GRID_SIZE, dtype=np.float32)] * 2, indexing="ij")
    shadow_angle, (glare_y, glare_x) = rng.uniform(0, 2 * np.pi), rng.uniform(-0.8, 0.8, 2)
    shadow = np.tanh(25 * (x * np.cos(shadow_angle) + y * np.sin(shadow_angle) - rng.uniform(0, 1.4))) / 2 + 0.5
    log_gain = rng.uniform(-0.3, 0.15) + 0.17 * sample_smooth_noise(rng, x.shape, (3, 3)) - rng.uniform(0, 0.6) * shadow
    gain = np.exp(strength * log_gain)
    squared_distance = (x - glare_x) ** 2 + (y - glare_y) ** 2
    glare = strength * rng.uniform(0, 110) * np.exp(-squared_distance / rng.uniform(0.02, 0.2))
    gain, glare = (
        np.asarray(Image.fromarray(field.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR))
        for field in (gain, glare)
    )
    pixels = np.asarray(image) * gain[..., None]
    pixels *= np.exp(rng.normal(0, 0.035, 3)).astype(np.float32)
    sensor_noise = np.float32(rng.uniform(0.5, 3)) * rng.standard_normal(gain.shape, np.float32)
    pixels += (glare + sensor_noise)[..., None]
    return pixels.clip(0, 255, out=pixels).astype(np.uint8)
