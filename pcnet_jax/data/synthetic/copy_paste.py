"""Pastes one dataset's objects on another's images, so that every target has distractors beside it."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.io import images
from pcnet_jax.data.synthetic.canvas import SceneCanvas, SyntheticScene, apply_lighting
from pcnet_jax.structures.label_maps import IGNORE_INDEX


def _extract_sprite(objects: Dataset, sample_index: int, label: int) -> Image.Image:
    """Returns the pixels of class `label` in one sample, as a tightly cropped RGBA image with soft edges."""
    image, labels = objects.samples[sample_index].read()
    sprite = Image.fromarray(images.to_rgb8(image))
    sprite.putalpha(Image.fromarray((labels == label).astype(np.uint8) * 255).filter(ImageFilter.GaussianBlur(0.7)))
    return sprite.crop(sprite.getbbox())


def generate_copy_paste_scene(objects: Dataset, backgrounds: Dataset, index: int) -> SyntheticScene:
    """Pastes a target class, chosen round-robin, and one to three random classes on a random background."""
    rng = np.random.default_rng([41, index])
    samples_by_class = objects.group_samples_by_class(min_area_fraction=0.02)
    classes = list(samples_by_class)
    target = classes[index % len(classes)]
    pasted_labels = [target, *rng.choice(classes, rng.integers(1, 4)).tolist()]
    if rng.random() < 0.25:
        pasted_labels.append(target)

    background, background_labels = backgrounds.samples[int(rng.integers(len(backgrounds.samples)))].read()
    canvas = SceneCanvas(Image.fromarray(images.to_rgb8(background)))
    relative_sizes = np.sort(np.exp(rng.uniform(np.log(0.16), np.log(0.75), len(pasted_labels))))[::-1]
    for label, relative_size in zip(rng.permutation(pasted_labels).tolist(), relative_sizes, strict=True):
        sprite = _extract_sprite(objects, int(rng.choice(samples_by_class[label])), label)
        area_ratio = background_labels.size / (sprite.width * sprite.height)
        sprite = ImageOps.scale(sprite, relative_size * area_ratio**0.5 * 0.8)
        sprite = ImageOps.mirror(sprite) if rng.random() < 0.5 else sprite
        sprite = sprite.rotate(rng.normal(0, 12), Image.Resampling.BILINEAR, expand=True)
        canvas.paste_object(sprite, label, rng, candidate_count=3)
    # The background's objects of a class that can be pasted must not count as negatives for that class.
    shared_labels = [label for label, name in backgrounds.classes.items() if objects.find_labels(name)]
    canvas.labels[np.isin(background_labels, shared_labels) & (canvas.labels == 0)] = IGNORE_INDEX
    return SyntheticScene(apply_lighting(canvas.image, rng, strength=0.4), canvas.labels)
