"""Samples the parameters of data augmentation, and applies them on the host.

A run with a feature cache uses a fixed set of views of each image, which this module renders. A run with fresh
augmentation samples new parameters in every step, and `device_augmentation` applies them.
"""

from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from PIL import Image, ImageEnhance

from pcnet_jax.data.dataset import count_class_areas
from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.data.transforms import LabeledView, resize_image
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap


class Augmentation(NamedTuple):
    """The parameters of one image's transform, in the order of their application. The defaults are the identity.

    The fields are Python scalars on the host, and scalar arrays on the device.

    Attributes:
        flip_sign: -1 mirrors the image horizontally.
        angle: a counter-clockwise rotation in degrees. The corners that it adds are ignored in the loss.
        aspect_ratio: the original width / height, at which the image is rotated.
        saturation: a factor; 0 gives grayscale.
        gamma: the exponent for intensities from 0 to 1.
        brightness: a factor for intensities.
        contrast: a factor for differences from the mean luma.
    """

    flip_sign: Any = 1
    angle: Any = 0.0
    aspect_ratio: Any = 1.0
    saturation: Any = 1.0
    gamma: Any = 1.0
    brightness: Any = 1.0
    contrast: Any = 1.0


def has_fresh_augmentation(config: ConfigDict) -> bool:
    """Returns whether each step samples new augmentations, instead of using a fixed set of views."""
    return config.data.fresh_augmentation and max(config.data.views) > 1


def sample_crop(labels: LabelMap, rng: np.random.Generator) -> Box:
    """Returns a box around a random pixel of a random class, or the whole image if it contains no class.

    The box's side is 2 to 7 times the square root of the class's area, and at least a fifth of the image's longer side.
    """
    height, width = labels.shape
    present_labels = sorted(count_class_areas(labels))
    if not present_labels:
        return Box(0, 0, height, width)
    pixel_indices = np.flatnonzero(labels == rng.choice(present_labels))
    side = max(np.sqrt(len(pixel_indices)) * rng.uniform(2, 7), max(height, width) / 5)
    stretch = np.exp(rng.uniform(-0.15, 0.15))
    box_height, box_width = min(height, round(side * stretch + 1)), min(width, round(side / stretch + 1))
    row, column = divmod(pixel_indices[rng.integers(len(pixel_indices))], width)
    top = np.clip(row - box_height * rng.uniform(0.25, 0.75), 0, height - box_height)
    left = np.clip(column - box_width * rng.uniform(0.25, 0.75), 0, width - box_width)
    return Box(int(top), int(left), box_height, box_width)


def sample_crop_augmentation(flip_sign: int, rng: np.random.Generator) -> Augmentation:
    """Samples the color jitter of `data.augmentation="crops"`."""
    return Augmentation(
        flip_sign=flip_sign,
        saturation=0.0 if rng.random() < 0.1 else rng.uniform(0.6, 1.4),
        brightness=rng.uniform(0.65, 1.3),
        contrast=rng.uniform(0.7, 1.25),
    )


def sample_paper_augmentation(image_shape: tuple[int, ...], rng: np.random.Generator) -> Augmentation:
    """Samples the PCNet paper's rotation, flip, saturation, exposure and brightness. The paper gives no ranges."""
    return Augmentation(
        angle=rng.uniform(-30, 30),
        flip_sign=rng.choice([-1, 1]),
        aspect_ratio=image_shape[1] / image_shape[0],
        saturation=rng.uniform(0.7, 1.3),
        gamma=np.exp(rng.uniform(-0.3, 0.3)),
        brightness=rng.uniform(0.75, 1.25),
    )


def render_crop_view(pixels: RgbImage, labels: LabelMap, image_size: int, augmentation: Augmentation) -> LabeledView:
    """Applies the parameters from `sample_crop_augmentation` to a crop. The labels keep their resolution."""
    columns = slice(None, None, augmentation.flip_sign)
    image = Image.fromarray(resize_image(pixels[:, columns], image_size))
    image = ImageEnhance.Color(image).enhance(augmentation.saturation)
    image = ImageEnhance.Brightness(image).enhance(augmentation.brightness)
    image = ImageEnhance.Contrast(image).enhance(augmentation.contrast)
    return LabeledView(np.asarray(image), labels[:, columns].copy())


def render_paper_view(pixels: RgbImage, labels: LabelMap, image_size: int, augmentation: Augmentation) -> LabeledView:
    """Applies the parameters from `sample_paper_augmentation` to an image. The labels keep their resolution."""
    columns = slice(None, None, augmentation.flip_sign)
    label_image = Image.fromarray(labels[:, columns].astype(np.int32))
    label_image = label_image.rotate(augmentation.angle, fillcolor=IGNORE_INDEX)
    image = Image.fromarray(pixels[:, columns]).rotate(augmentation.angle, Image.Resampling.BILINEAR)
    image = Image.fromarray(resize_image(np.asarray(image), image_size))
    image = ImageEnhance.Color(image).enhance(augmentation.saturation)
    intensities = 255 * (np.asarray(image) / 255) ** augmentation.gamma * augmentation.brightness
    return LabeledView(intensities.clip(0, 255).astype(np.uint8), np.asarray(label_image).astype(np.uint16))


def render_fixed_view(
    pixels: RgbImage, labels: LabelMap, image_size: int, sample_index: int, view_index: int, augmentation_name: str
) -> LabeledView:
    """Returns an augmented view whose parameters depend only on `sample_index` and `view_index`.

    View 0 is the whole image without augmentation. `augmentation_name` is "paper" or "crops"; with "crops", the views
    with odd indices are mirrored.
    """
    if view_index == 0:
        return LabeledView(resize_image(pixels, image_size), labels)
    rng = np.random.default_rng([sample_index, view_index])
    if augmentation_name == "paper":
        return render_paper_view(pixels, labels, image_size, sample_paper_augmentation(labels.shape, rng))
    crop = sample_crop(labels, rng).slices
    augmentation = sample_crop_augmentation(-1 if view_index % 2 else 1, rng)
    return render_crop_view(pixels[crop], labels[crop], image_size, augmentation)
