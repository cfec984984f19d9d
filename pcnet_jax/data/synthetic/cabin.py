"""The `cabin` dataset, a synthetic substitute for the paper's private SS-36, and the larger `workshop` for training."""

import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from pcnet_jax.data.synthetic.canvas import SceneCanvas, SyntheticScene, apply_lighting
from pcnet_jax.data.synthetic.sprites import FAMILIES, Color, SpriteDesign, render_sprite

_SCENE_SIZE_WH = (512, 384)
_BODY_COLORS = ((198, 200, 204), (188, 182, 166), (156, 168, 184))
_ACCENT_COLORS = ((92, 98, 112), (128, 112, 84), (84, 108, 140))


def _build_cabin_designs() -> dict[int, SpriteDesign]:
    """Returns twelve families of three similar classes. A fold is nine consecutive classes, or three whole families."""
    designs = {}
    for family_index, family in enumerate(list(FAMILIES)[:12]):
        for variant in range(3):
            color_index = (family_index + variant) % 3
            label = 3 * family_index + variant + 1
            designs[label] = SpriteDesign(family, variant, _BODY_COLORS[color_index], _ACCENT_COLORS[color_index])
    return designs


def _build_workshop_designs() -> dict[int, SpriteDesign]:
    """Returns 117 other classes. None is from a family of the cabin's first fold, so that those stay novel."""
    rng = np.random.default_rng(0)
    families = [*list(FAMILIES)[3:], "part", "part", "cable"]

    def sample_color() -> Color:
        rgb = rng.uniform(40, 225) + rng.normal(0, rng.choice([8, 45]), 3)
        return tuple(rgb.clip(0, 255).astype(int).tolist())

    return {
        index + 1: SpriteDesign(families[index // 3 % len(families)], 3 + index, sample_color(), sample_color())
        for index in range(117)
    }


CABIN_DESIGNS = _build_cabin_designs()
WORKSHOP_DESIGNS = _build_workshop_designs()


def get_class_names(designs: dict[int, SpriteDesign]) -> dict[int, str]:
    return {label: f"{design.family}_{design.variant + 1}" for label, design in designs.items()}


def draw_wall(rng: np.random.Generator, size: tuple[int, int], panel_width: float = 220) -> Image.Image:
    """Draws a background of `size` (width, height): pale panels of about `panel_width` pixels, with dark seams."""
    base_color = rng.uniform(150, 205) + rng.normal(0, 5, 3)

    def sample_seams(length: int) -> np.ndarray:
        relative_widths = rng.uniform(0.5, 1.5, int(2 * length / panel_width) + 5)
        return np.cumsum(relative_widths) * panel_width - 1.5 * panel_width

    image = Image.new("RGB", size)
    draw = ImageDraw.Draw(image)
    seams_x, seams_y = map(sample_seams, size)
    for left, right in itertools.pairwise(seams_x):
        for top, bottom in itertools.pairwise(seams_y):
            fill = base_color + rng.normal(0, 9)
            draw.rectangle((left, top, right, bottom), tuple(fill.astype(int)), tuple((fill * 0.78).astype(int)))
    return image


def draw_posed_sprite(
    design: SpriteDesign, length: float, rng: np.random.Generator, max_tilt: float = 0.25
) -> Image.Image:
    """Returns an RGBA object of `length` pixels: bevelled, foreshortened by up to `max_tilt` (0 to 1), and rotated."""
    sprite = render_sprite(design)
    relief = sprite.getchannel("A").filter(ImageFilter.BoxBlur(4))
    highlight, shadow = (
        ImageChops.subtract(relief, ImageChops.offset(relief, offset, offset), 2.5).convert("RGB") for offset in (4, -4)
    )
    bevelled = ImageChops.subtract(ImageChops.add(sprite.convert("RGB"), highlight), shadow)
    bevelled.putalpha(sprite.getchannel("A"))
    supersampled_size = round(2 * length), round(2 * length * rng.uniform(1 - max_tilt, 1))
    supersampled = bevelled.resize(supersampled_size, Image.Resampling.BILINEAR)
    angle = rng.uniform(-35, 35) + 90 * rng.choice([0, 0, 1])
    return supersampled.rotate(angle, Image.Resampling.BILINEAR, expand=True).reduce(2)


def draw_scene(
    designs: dict[int, SpriteDesign], labels: Sequence[int], rng: np.random.Generator, scale: float = 1.0
) -> SyntheticScene:
    """Draws one object for each of `labels`, at `scale` times its usual size. The first is never occluded."""
    canvas = SceneCanvas(draw_wall(rng, _SCENE_SIZE_WH))
    for label in reversed(labels):
        design = designs[label]
        length = _SCENE_SIZE_WH[0] * scale * FAMILIES[design.family].relative_length * rng.uniform(0.75, 1.3)
        canvas.paste_object(draw_posed_sprite(design, length, rng), label, rng, shadow=0.35)
    return SyntheticScene(apply_lighting(canvas.image, rng), canvas.labels)


def _sample_labels(index: int, class_count: int, distractor_count: int, rng: np.random.Generator) -> list[int]:
    """Returns the target, chosen round-robin; half the time another class of its family; and random distractors."""
    target = index % class_count
    siblings = [target // 3 * 3 + (target + int(rng.integers(1, 3))) % 3] if rng.random() < 0.5 else []
    distractors = rng.integers(class_count, size=distractor_count).tolist()
    return [class_index + 1 for class_index in dict.fromkeys([target, *siblings, *distractors])]


def generate_cabin_scene(index: int) -> SyntheticScene:
    rng = np.random.default_rng([36, index])
    return draw_scene(CABIN_DESIGNS, _sample_labels(index, len(CABIN_DESIGNS), 3, rng), rng)


def generate_workshop_scene(index: int) -> SyntheticScene:
    rng = np.random.default_rng([37, index])
    labels = _sample_labels(index, len(WORKSHOP_DESIGNS), int(rng.integers(1, 6)), rng)
    labels += labels[-1:] * int(rng.integers(3))  # a class may appear several times
    return draw_scene(WORKSHOP_DESIGNS, labels, rng, scale=rng.uniform(0.7, 1.5))
