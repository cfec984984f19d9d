"""The `surfaces` dataset: defects on procedural textures, as in industrial inspection and medical images."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFilter

from pcnet_jax.data.synthetic.canvas import SyntheticScene, apply_lighting, sample_smooth_noise
from pcnet_jax.data.synthetic.sprites import build_radial_polygon

_SCENE_SIZE = 384
_DEFECT_KINDS = ("stain", "scratch", "patch", "crack", "spots", "growth")
CLASS_NAMES = {
    index + 1: f"{_DEFECT_KINDS[index % len(_DEFECT_KINDS)]}_{index // len(_DEFECT_KINDS) + 1}" for index in range(60)
}


def _sample_texture(class_rng: np.random.Generator, rng: np.random.Generator) -> Float[np.ndarray, "h w"]:
    """Sums three noise layers. `class_rng` fixes their frequencies and amplitudes, and `rng` samples the noise."""
    log_grid_shapes = class_rng.uniform(1.5, 5.3, (3, 1)) + class_rng.normal(0, 0.7, (3, 2))
    layers = [
        class_rng.uniform(1, 11) * sample_smooth_noise(rng, (_SCENE_SIZE, _SCENE_SIZE), tuple(grid_shape))
        for grid_shape in np.exp(log_grid_shapes).clip(2, _SCENE_SIZE).astype(int)
    ]
    return np.sum(layers, axis=0)


def _draw_defect_mask(kind: str, scale: float, rng: np.random.Generator) -> Image.Image:
    """Returns an antialiased 8-bit mask. `scale`, from 0 to 1, sets the defects' width or radius."""
    image = Image.new("L", (2 * _SCENE_SIZE, 2 * _SCENE_SIZE))
    draw = ImageDraw.Draw(image)
    defect_count = rng.integers(3, 9) if kind == "spots" else rng.choice([1, 1, 2])
    for _ in range(defect_count):
        center = rng.uniform(0.2, 0.8, 2) * image.width
        if kind in ("scratch", "crack"):
            headings = rng.uniform(0, 6.3) + np.cumsum(rng.normal(0, 0.4 if kind == "crack" else 0.03, 24))
            path = np.cumsum(np.stack([np.cos(headings), np.sin(headings)], axis=1), axis=0) * rng.uniform(8, 26)
            draw.line((path - path[12] + center).ravel().tolist(), 255, round(7 + 16 * scale), joint="curve")
        else:
            radius = (12 + 20 * scale if kind == "spots" else 35 + 170 * scale) * rng.uniform(0.6, 1.3)
            radius_factors = np.exp(0.18 * sample_smooth_noise(rng, (1, 64), (1, 9))[0])
            vertices = build_radial_polygon(64, radius * radius_factors, rng.uniform(0, 6.3)) + center
            draw.polygon(vertices.ravel().tolist(), 255)
    return image.reduce(2)


def generate_surface_scene(index: int) -> SyntheticScene:
    """Draws a target class, chosen round-robin. Three classes share each background, and half the scenes show two."""
    rng = np.random.default_rng([38, index])
    target = index % len(CLASS_NAMES)
    background_rng = np.random.default_rng([39, target // 3])
    saturation = background_rng.choice([0, 0, 12, 35])
    base_color = background_rng.uniform(70, 180) + background_rng.normal(0, saturation, 3)
    pixels = base_color + _sample_texture(background_rng, rng)[..., None]
    labels = np.zeros((_SCENE_SIZE, _SCENE_SIZE), np.uint16)
    siblings = [target // 3 * 3 + (target + int(rng.integers(1, 3))) % 3] if rng.random() < 0.5 else []
    for class_index in [*siblings, target]:
        class_rng, kind = np.random.default_rng([40, class_index]), _DEFECT_KINDS[class_index % len(_DEFECT_KINDS)]
        mask = _draw_defect_mask(kind, class_rng.random(), rng)
        blur_radius = class_rng.uniform(1, 7) if kind in ("stain", "growth") else 0.7
        alpha = np.asarray(mask.filter(ImageFilter.GaussianBlur(blur_radius)))[..., None] / 255
        contrast = class_rng.choice([-1, -1, 1]) * class_rng.uniform(18, 70) * (0.3 if kind == "patch" else 1)
        color_offset = contrast * rng.uniform(0.7, 1.3) + class_rng.normal(0, saturation * 0.6, 3)
        texture = _sample_texture(class_rng, rng)[..., None] * (1.8 if kind in ("patch", "growth") else 0.4)
        pixels = pixels + alpha * (color_offset + texture)
        labels[np.asarray(mask) > 127] = class_index + 1
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return SyntheticScene(apply_lighting(image, rng, strength=0.6), labels)
