"""The `marks:` datasets: procedural cords, cracks, stains, bumps, particles and regions on real images' textures.

A class is a random seed, which fixes its appearance and how much that varies. Each group of three classes shares a
background, and its classes may appear in one scene.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw
from scipy import ndimage

from pcnet_jax.data.synthetic.canvas import SyntheticScene, apply_lighting, sample_smooth_noise
from pcnet_jax.data.synthetic.materials import (
    SCENE_SIZE,
    FloatImage,
    FloatMap,
    MaterialSampler,
    sample_log_uniform,
    sample_noise,
    warp_image,
)
from pcnet_jax.data.synthetic.sprites import build_radial_polygon

_Rng = np.random.Generator
_SUPERSAMPLING = 3  # shapes are drawn at this scale and then downsampled, which antialiases them
_CLASS_COUNT = 432


class _PaintedTarget(NamedTuple):
    """The scene with one more class painted on it, and that class's mask."""

    pixels: FloatImage
    mask: Bool[np.ndarray, "h w"]


def _create_supersampled_mask() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("L", (_SUPERSAMPLING * SCENE_SIZE, _SUPERSAMPLING * SCENE_SIZE))
    return image, ImageDraw.Draw(image)


def _to_alpha(supersampled_mask: Image.Image) -> FloatMap:
    return np.asarray(supersampled_mask.reduce(_SUPERSAMPLING), np.float32) / 255


def _sample_path(
    rng: _Rng, midpoint: np.ndarray, heading: float, length: float, curvature: float, jitter: float
) -> np.ndarray:
    """Returns the (N, 2) points of a random walk in steps of 5 pixels. Angles are in radians."""
    step_count = max(4, int(length / 5))
    heading_changes = curvature * sample_smooth_noise(rng, (1, step_count), (1, 2 + step_count // 20))[0]
    headings = np.cumsum(heading_changes) + rng.normal(0, jitter, step_count)
    headings += heading - headings.mean()
    path = 5 * np.cumsum(np.stack([np.cos(headings), np.sin(headings)], axis=1), axis=0)
    return path - path[step_count // 2] + midpoint


def _draw_lines(
    class_rng: _Rng, rng: _Rng, count: int, width: float, curvature: float, jitter: float, max_branch_count: int = 0
) -> FloatMap:
    """Returns the alpha of `count` random curves that are about `width` pixels wide."""
    mean_heading, heading_std = class_rng.choice([0, np.pi / 2]), class_rng.choice([0.05, 3, 3])
    length = sample_log_uniform(class_rng, 0.35, 2) * SCENE_SIZE
    image, draw = _create_supersampled_mask()
    for _ in range(count):
        heading, line_width = mean_heading + rng.normal(0, heading_std), width * sample_log_uniform(rng, 0.7, 1.4)
        midpoint = rng.uniform(0.1, 0.9, 2) * SCENE_SIZE
        trunk = _sample_path(rng, midpoint, heading, length * rng.uniform(0.5, 1.3), curvature, jitter)
        paths = [trunk]
        for _ in range(rng.integers(max_branch_count + 1)):
            branch_heading, branch_length = rng.uniform(0, 6.3), length * rng.uniform(0.1, 0.5)
            branch = _sample_path(rng, np.zeros(2), branch_heading, branch_length, curvature, jitter)
            paths.append(branch - branch[0] + rng.choice(trunk))
        stroke_width = max(2, round(_SUPERSAMPLING * line_width))
        for path in paths:
            draw.line((_SUPERSAMPLING * path).ravel().tolist(), 255, stroke_width, joint="curve")
    return _to_alpha(image)


def _draw_blobs(
    rng: _Rng, count: int, radius: float, aspect_ratio: float, irregularity: float, heading: float | None = None
) -> FloatMap:
    """Returns the alpha of `count` distorted ellipses. Without a `heading` in radians, their rotation is random."""
    image, draw = _create_supersampled_mask()
    for _ in range(count):
        radius_factors = np.exp(irregularity * sample_smooth_noise(rng, (1, 48), (1, 7))[0])
        vertices = build_radial_polygon(48, radius_factors, rng.uniform(0, 6.3))
        vertices *= radius * sample_log_uniform(rng, 0.65, 1.5) * np.array([aspect_ratio**0.5, aspect_ratio**-0.5])
        angle = rng.uniform(0, 6.3) if heading is None else heading + rng.normal(0, 0.06)
        vertices = vertices @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        center = rng.uniform(0.08, 0.92, 2) * SCENE_SIZE
        draw.polygon((_SUPERSAMPLING * (vertices + center)).ravel().tolist(), 255)
    return _to_alpha(image)


def _blend(background: FloatImage, foreground: FloatImage, alpha: FloatMap) -> FloatImage:
    return background + alpha[..., None] * (foreground - background)


def _match_mean_color(pixels: FloatImage, reference: FloatImage) -> FloatImage:
    return pixels - pixels.mean(axis=(0, 1)) + reference.mean(axis=(0, 1))


def _blend_with_shading(
    background: FloatImage, foreground: FloatImage, alpha: FloatMap, radius: float, class_rng: _Rng, rng: _Rng
) -> FloatImage:
    """Composites `foreground` as a rounded solid under a directional light, with a cast shadow."""
    height, light_direction = ndimage.gaussian_filter(alpha, radius / 2), rng.normal(0, 1, 2)
    slope = radius * np.tensordot(light_direction, np.gradient(height), 1)
    shadow_gain = 1 - class_rng.uniform(0, 0.5) * ndimage.shift(height, light_direction * min(radius, 5), order=0)
    shading = np.exp(class_rng.uniform(0.1, 1.1) * slope + class_rng.uniform(-0.2, 0.7) * (height - 0.7))
    return _blend(background * shadow_gain[..., None], foreground * shading[..., None], alpha)


def _paint_cord(pixels: FloatImage, _materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints cables, rails or poles. In some classes the color varies widely between instances."""
    width, curvature = sample_log_uniform(class_rng, 2, 11), class_rng.choice([0, 0.04, 0.12])
    max_count = class_rng.integers(1, 5)
    mean_color = class_rng.uniform(20, 230) + class_rng.normal(0, class_rng.choice([5, 60]), 3)
    color_std, shape_seed = class_rng.choice([12, 30, 90]), class_rng.integers(2**32)
    mask = np.zeros((SCENE_SIZE, SCENE_SIZE), bool)
    for _ in range(rng.integers(max_count) + 1):
        shape_rng = np.random.default_rng(shape_seed)
        alpha = _draw_lines(shape_rng, rng, 1, width, curvature, 0)
        color = (mean_color + rng.normal(0, color_std) + rng.normal(0, color_std / 2, 3)).clip(10, 245)
        pixels = _blend_with_shading(pixels, color, alpha, width / 2, shape_rng, rng)
        mask |= alpha > 0.5
    return _PaintedTarget(pixels, mask)


def _paint_fissure(pixels: FloatImage, _materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints cracks, scratches or vessels: faint, intermittent, and often labelled wider than they are."""
    jitter, width = class_rng.choice([0, 0.25, 0.55]), sample_log_uniform(class_rng, 1.2, 6)
    count, max_branch_count = int(rng.integers(class_rng.integers(1, 4))) + 1, int(class_rng.choice([0, 2, 5]))
    alpha = _draw_lines(class_rng, rng, count, width, jitter / 6 + 0.01, jitter, max_branch_count if jitter else 0)
    visibility = (1 + class_rng.uniform(0.1, 0.5) * (sample_noise(rng, 12) + sample_noise(rng, 110))).clip(0, 2)
    log_gain = class_rng.choice([-1, -1, 1]) * class_rng.uniform(0.2, 0.7)
    log_gains = log_gain + class_rng.normal(0, class_rng.choice([0, 0.1]), 3)
    soft_alpha = ndimage.gaussian_filter(alpha * visibility, class_rng.uniform(0.3, 1))
    mask = ndimage.gaussian_filter(alpha, 1) > class_rng.uniform(0.15, 0.35)
    strength = sample_log_uniform(rng, 0.65, 1.4)
    return _PaintedTarget(pixels * np.exp(soft_alpha[..., None] * log_gains * strength), mask)


def _paint_stain(pixels: FloatImage, materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints a change of tone or texture with a ragged edge and an imprecise label."""
    radius = sample_log_uniform(class_rng, 12, 70) * sample_log_uniform(rng, 0.7, 1.4)
    aspect_ratio = class_rng.choice([1.2, 2, 5, 14])
    heading = class_rng.choice([0, np.pi / 2]) if class_rng.random() < 0.5 else None
    count = int(rng.integers(class_rng.integers(1, 6))) + 1
    alpha = _draw_blobs(rng, count, radius, aspect_ratio, class_rng.uniform(0.1, 0.35), heading)
    soft_alpha = ndimage.gaussian_filter(alpha, class_rng.uniform(0.05, 0.22) * radius / aspect_ratio**0.5)
    mottling = (1 + class_rng.uniform(0, 0.6) * sample_noise(rng, sample_log_uniform(class_rng, 12, 90))).clip(0, 2)
    log_gain = class_rng.choice([-1, -1, 1]) * sample_log_uniform(class_rng, 0.1, 0.6)
    log_gains = log_gain + class_rng.normal(0, class_rng.choice([0, 0.12]), 3)
    texture_weight, texture = class_rng.choice([0, 0.4, 1.0]), materials.sample_texture(class_rng, rng)
    pixels = _blend(pixels, _match_mean_color(texture, pixels), texture_weight * soft_alpha)
    strength = sample_log_uniform(rng, 0.55, 1.6)
    pixels = pixels * np.exp((soft_alpha * mottling)[..., None] * log_gains * strength)
    return _PaintedTarget(pixels, soft_alpha > class_rng.uniform(0.2, 0.5))


def _paint_bump(pixels: FloatImage, materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints a bulge in the surface itself, of any size, which is recognizable mostly by its shading."""
    radius = sample_log_uniform(class_rng, 28, 75) * sample_log_uniform(rng, 0.55, 1.7)
    count = int(rng.choice([1, 1, 1, 2]))
    alpha = _draw_blobs(rng, count, radius, class_rng.uniform(1, 1.8), class_rng.uniform(0.05, 0.2))
    height = ndimage.gaussian_filter(alpha, radius / 3)
    warped = warp_image(pixels, np.indices(alpha.shape) + radius**2 / 3 * np.array(np.gradient(height)))
    texture = materials.sample_texture(class_rng, rng)
    foreground = warped + class_rng.uniform(0, 0.9) * (texture - texture.mean(axis=(0, 1)))
    foreground = foreground * np.exp(class_rng.normal(0, 0.12, 3) + rng.normal(0, 0.06, 3) + rng.normal(0, 0.1))
    is_edge_blurred = sample_noise(rng, 3) > 0.5  # one side often fades into the surface
    soft_alpha = np.where(is_edge_blurred, ndimage.gaussian_filter(alpha, 5), ndimage.gaussian_filter(alpha, 0.8))
    return _PaintedTarget(_blend_with_shading(pixels, foreground, soft_alpha, radius / 2, class_rng, rng), alpha > 0.5)


def _paint_scatter(pixels: FloatImage, materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints many small particles, like cells, seeds or screws."""
    radius = sample_log_uniform(class_rng, 4, 20) * sample_log_uniform(rng, 0.75, 1.3)
    max_count = int(1 + sample_log_uniform(class_rng, 0.08, 1) * 250 / radius)
    count = int(rng.integers(max_count)) + 1
    alpha = _draw_blobs(rng, count, radius, class_rng.choice([1, 1.3, 2, 4]), class_rng.choice([0.02, 0.1, 0.3]))
    texture = materials.sample_texture(class_rng, rng)
    foreground = _blend(pixels, texture, np.full_like(alpha, class_rng.uniform(0.5, 1)))
    soft_alpha = ndimage.gaussian_filter(alpha, 0.6)
    return _PaintedTarget(_blend_with_shading(pixels, foreground, soft_alpha, radius / 2, class_rng, rng), alpha > 0.5)


def _draw_region_alpha(class_rng: _Rng, rng: _Rng) -> FloatMap:
    """Returns the alpha of irregular patches, of plots on a rotated grid, or of wide bands."""
    layout, cell_count = ("patches", "plots", "bands")[class_rng.integers(3)], sample_log_uniform(class_rng, 3, 9)
    if layout == "patches":
        field = sample_noise(rng, cell_count) + class_rng.uniform(0, 0.4) * sample_noise(rng, 25)
        return (field > rng.uniform(0, 1.2)).astype(np.float32)
    if layout == "plots":
        plots = Image.fromarray(np.float32(rng.random((int(cell_count) + 2,) * 2) < rng.uniform(0.15, 0.5)))
        rotated = plots.resize((2 * SCENE_SIZE, 2 * SCENE_SIZE), Image.Resampling.NEAREST).rotate(rng.uniform(0, 90))
        return np.asarray(rotated)[SCENE_SIZE // 2 : -SCENE_SIZE // 2, SCENE_SIZE // 2 : -SCENE_SIZE // 2]
    count, width = int(rng.integers(1, 5)), sample_log_uniform(class_rng, 7, 45)
    return _draw_lines(class_rng, rng, count, width, class_rng.choice([0, 0.04]), 0)


def _paint_region(pixels: FloatImage, materials: MaterialSampler, class_rng: _Rng, rng: _Rng) -> _PaintedTarget:
    """Paints land cover, as in aerial images. A class has up to three materials."""
    alpha = _draw_region_alpha(class_rng, rng)
    material_seeds = class_rng.integers(2**32, size=class_rng.integers(1, 4))
    first, second = (
        materials.sample_texture(np.random.default_rng(seed), rng) for seed in rng.choice(material_seeds, 2)
    )
    texture = _blend(first, second, (sample_noise(rng, 3) * 3).clip(0, 1))
    foreground = _blend(texture, _match_mean_color(texture, pixels), alpha * class_rng.uniform(0, 0.8))
    soft_alpha = ndimage.gaussian_filter(alpha, class_rng.uniform(0.5, 2))
    return _PaintedTarget(_blend(pixels, foreground, soft_alpha), alpha > 0.5)


# The keys are part of the class names.
_PAINTERS: dict[str, Callable[[FloatImage, MaterialSampler, _Rng, _Rng], _PaintedTarget]] = {
    "cord": _paint_cord,
    "fissure": _paint_fissure,
    "stain": _paint_stain,
    "bump": _paint_bump,
    "scatter": _paint_scatter,
    "region": _paint_region,
}


class _GroupTemplate(NamedTuple):
    """The kinds of a group's three classes, and the probability that its background is an image, not a texture."""

    kinds: tuple[str, str, str]
    image_background_probability: float


_GROUP_TEMPLATES = (
    _GroupTemplate(("cord", "scatter", "cord"), 0.7),
    _GroupTemplate(("stain", "fissure", "stain"), 0.0),
    _GroupTemplate(("region", "region", "region"), 0.2),
    _GroupTemplate(("fissure", "stain", "scatter"), 0.1),
    _GroupTemplate(("bump", "fissure", "bump"), 0.2),
    _GroupTemplate(("region", "cord", "bump"), 0.5),
)


def _get_group_template(class_index: int) -> _GroupTemplate:
    return _GROUP_TEMPLATES[class_index // 3 % len(_GROUP_TEMPLATES)]


def _get_kind(class_index: int) -> str:
    return _get_group_template(class_index).kinds[class_index % 3]


CLASS_NAMES = {index + 1: f"{_get_kind(index)}_{index + 1}" for index in range(_CLASS_COUNT)}


def generate_texture_scene(materials: MaterialSampler, index: int) -> SyntheticScene:
    """Paints a target class, chosen round-robin, and each other class of its group with probability 0.3."""
    rng, target = np.random.default_rng([43, index]), index % _CLASS_COUNT
    group_index = target // 3
    group_rng = np.random.default_rng([44, group_index])
    has_image_background = group_rng.random() < _get_group_template(target).image_background_probability
    is_gray, blur_sigma = group_rng.random() < 0.3, group_rng.choice([0, 0, 0.6, 1.2])
    material_seeds = group_rng.integers(2**32, size=group_rng.choice([1, 1, 4]))
    if has_image_background:
        pixels = materials.sample_image_crop(rng)
    else:
        pixels = materials.sample_texture(np.random.default_rng(rng.choice(material_seeds)), rng)
    # Creases and uneven light, which belong to no class.
    log_shading = group_rng.uniform(0, 0.25) * np.tanh(2 * sample_noise(rng, sample_log_uniform(group_rng, 2, 7)))
    pixels = pixels * np.exp(log_shading)[..., None]

    labels = np.zeros((SCENE_SIZE, SCENE_SIZE), np.uint16)
    group = range(3 * group_index, 3 * group_index + 3)
    siblings = [class_index for class_index in group if class_index != target and rng.random() < 0.3]
    for class_index in [*siblings, target]:
        paint = _PAINTERS[_get_kind(class_index)]
        pixels, mask = paint(pixels, materials, np.random.default_rng([45, class_index]), rng)
        labels[mask] = class_index + 1
    pixels = pixels.mean(axis=-1, keepdims=True).repeat(3, axis=-1) if is_gray else pixels
    pixels = ndimage.gaussian_filter(pixels, (blur_sigma, blur_sigma, 0)).clip(0, 255).astype(np.uint8)
    pixels = apply_lighting(Image.fromarray(pixels), rng, strength=0.4)
    return SyntheticScene(pixels[..., 1:2].repeat(3, axis=-1) if is_gray else pixels, labels)
