"""Sprites of low-texture equipment. A class is a family, a variant of its details, and two colors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

Color = tuple[int, ...]
_SPRITE_SIZE = 384


@dataclasses.dataclass(frozen=True)
class SpriteDesign:
    """The appearance of one class. `family` is a key of `FAMILIES`."""

    family: str
    variant: int
    body_color: Color
    accent_color: Color


class _SpritePainter:
    """Draws on a transparent square whose coordinates run from -1 to 1."""

    def __init__(self, design: SpriteDesign) -> None:
        self.image = Image.new("RGBA", (_SPRITE_SIZE, _SPRITE_SIZE), (*design.body_color, 0))
        self._draw = ImageDraw.Draw(self.image)
        self.body_color, self.accent_color = design.body_color, design.accent_color
        self.shadow_color = tuple(int(0.55 * level) for level in design.body_color)

    def _to_pixel_coordinates(self, points: object) -> list[float]:
        return ((np.ravel(np.asarray(points)) + 1) * _SPRITE_SIZE / 2).tolist()

    def draw_box(
        self, x: float, y: float, half_width: float, half_height: float, color: Color, rounding: float = 0.1
    ) -> None:
        """Draws a rectangle centered on (x, y), whose corner radius is `rounding` times its shorter half side."""
        xyxy = self._to_pixel_coordinates([x - half_width, y - half_height, x + half_width, y + half_height])
        corner_radius = int(rounding * min(half_width, half_height) * _SPRITE_SIZE / 2)
        self._draw.rounded_rectangle([round(coordinate) for coordinate in xyxy], corner_radius, color)

    def draw_disc(self, x: float, y: float, radius: float, color: Color) -> None:
        self._draw.ellipse(self._to_pixel_coordinates([x - radius, y - radius, x + radius, y + radius]), color)

    def draw_line(self, points: object, width: float, color: Color) -> None:
        pixel_width = max(1, round(width * _SPRITE_SIZE / 2))
        self._draw.line(self._to_pixel_coordinates(points), color, pixel_width, joint="curve")

    def draw_polygon(self, points: object, color: Color) -> None:
        self._draw.polygon(self._to_pixel_coordinates(points), color)


def build_radial_polygon(vertex_count: int, radius: float | np.ndarray, start_angle: float = 0.0) -> np.ndarray:
    """Returns (vertex_count, 2) points at equal angles around the origin. `radius` may differ for each vertex."""
    angles = start_angle + np.arange(vertex_count) * 2 * np.pi / vertex_count
    return np.stack([np.cos(angles) * radius, np.sin(angles) * radius], axis=1)


def _sample_sine_path(rng: np.random.Generator, amplitude: float) -> np.ndarray:
    x = np.linspace(-0.88, 0.88, 60)
    return np.stack([x, amplitude * np.sin(x * rng.uniform(1.5, 4) + rng.uniform(0, 6))], axis=1)


def _draw_handrail(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.98, 0.045, painter.body_color, 0.9)
    for x in np.linspace(-0.85, 0.85, (2, 3, 2)[variant % 3]):
        if variant % 3 == 2:
            painter.draw_disc(x, 0, 0.11, painter.body_color)
        else:
            painter.draw_box(x, 0.08, 0.04, 0.11, painter.body_color)


def _draw_bolt(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    if variant % 3 == 0:
        painter.draw_polygon(build_radial_polygon(6, 0.95), painter.body_color)
        painter.draw_disc(0, 0, 0.4, painter.shadow_color)
        return
    painter.draw_disc(0, 0, 0.9, painter.body_color)
    for end in build_radial_polygon(4, 0.65)[: variant % 3]:
        painter.draw_line([end, -end], 0.22, painter.shadow_color)


def _draw_locker(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.9, 0.68, painter.shadow_color)
    painter.draw_box(0, 0, 0.86, 0.64, painter.body_color)
    if variant % 3 == 0:
        painter.draw_box(0, 0.35, 0.35, 0.06, painter.accent_color, 0.9)
    elif variant % 3 == 1:
        painter.draw_disc(0, 0, 0.3, painter.accent_color)
    else:
        painter.draw_line([0, -0.64, 0, 0.64], 0.03, painter.shadow_color)
        for x in (-0.15, 0.15):
            painter.draw_box(x, 0, 0.04, 0.16, painter.accent_color)


def _draw_cable(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    path = _sample_sine_path(class_rng, class_rng.uniform(0, 0.35))
    painter.draw_line(path, class_rng.uniform(0.03, 0.06), painter.body_color)
    for x, y in path[[0, -1]][: variant % 3]:
        painter.draw_box(x, y, 0.09, 0.05, painter.accent_color)


def _draw_knob(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    lobe_count = 3 + 2 * (variant % 4)
    painter.draw_polygon(
        build_radial_polygon(96, 0.8 + class_rng.uniform(0.05, 0.18) * np.cos(np.arange(96) * lobe_count * np.pi / 48)),
        painter.body_color,
    )
    painter.draw_disc(0.4 * (variant % 2), 0, class_rng.uniform(0.15, 0.35), painter.accent_color)


def _draw_keypad(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.9, 0.65, painter.body_color, class_rng.uniform(0, 0.4))
    column_count, row_count = 2 + variant % 4, 1 + variant % 3
    for x in np.linspace(-0.6, 0.6, column_count):
        for y in np.linspace(0.38, -0.38, row_count):
            painter.draw_box(x, y, 0.4 / column_count, 0.11, painter.accent_color, variant % 2)


def _draw_hose(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    path, width = _sample_sine_path(class_rng, 0.3), class_rng.uniform(0.12, 0.22)
    painter.draw_line(path, width, painter.body_color)
    for x, y in path[2 : -2 : (3, 8, 55)[variant % 3]]:
        painter.draw_box(x, y, 0.012, width / 2, painter.shadow_color)


def _draw_gauge(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.9, 0.9, painter.accent_color, (0.99, 0.2, 0.6)[variant % 3])
    painter.draw_disc(0, 0, class_rng.uniform(0.6, 0.8), painter.body_color)
    for tick in build_radial_polygon(4 + 4 * (variant % 4), 0.58):
        painter.draw_line([tick, tick * 0.8], 0.04, painter.shadow_color)
    painter.draw_line([0, 0, 0.35, -0.3], 0.06, painter.shadow_color)


def _draw_bag(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    height = class_rng.uniform(0.5, 0.75)
    painter.draw_box(0, 0, 0.9, height, painter.body_color, 0.55)
    for x in np.linspace(-0.4, 0.4, variant % 3):
        painter.draw_box(x, 0, 0.06, height, painter.accent_color, 0)
    painter.draw_line([-0.7, -0.5 * height, 0.7, -0.5 * height], 0.02, painter.shadow_color)


def _draw_strap(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    width = class_rng.uniform(0.025, 0.11)
    painter.draw_box(0, 0, 0.97, width, painter.body_color)
    for x in np.linspace(-0.3, 0.6, variant % 3):
        painter.draw_box(x, 0, 0.08, width + 0.03, painter.accent_color)


def _draw_vent(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.9, 0.7, painter.body_color, class_rng.uniform(0, 0.6))
    for y in np.linspace(-0.45, 0.45, 4 + variant % 4):
        for x in ([0], [-0.35, 0.35], np.linspace(-0.6, 0.6, 7))[variant % 3]:
            painter.draw_box(x, y, (0.68, 0.28, 0.05)[variant % 3], 0.04, painter.shadow_color, 0.9)


def _draw_tool(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    painter.draw_box(0, 0, 0.85, 0.06, painter.body_color)
    painter.draw_box(-0.55, 0, 0.4, class_rng.uniform(0.07, 0.13), painter.accent_color, 0.8)
    if variant % 3 == 0:
        painter.draw_disc(0.72, 0, 0.23, painter.body_color)
        painter.draw_box(0.85, 0, 0.14, 0.09, (*painter.body_color, 0))
    elif variant % 3 == 1:
        painter.draw_box(0.78, 0, 0.12, 0.32, painter.body_color)


def _draw_part(painter: _SpritePainter, variant: int, class_rng: np.random.Generator) -> None:
    """Draws generic equipment: a random outline with random fittings."""
    vertex_count = int(class_rng.integers(4, 12))
    painter.draw_polygon(
        build_radial_polygon(vertex_count, class_rng.uniform(0.5, 0.95, vertex_count)) * (1, class_rng.uniform(0.4, 1)),
        painter.body_color,
    )
    for _ in range(variant % 5):
        x, y = class_rng.uniform(-0.4, 0.4, 2)
        painter.draw_box(
            x,
            y,
            class_rng.uniform(0.05, 0.5),
            class_rng.uniform(0.05, 0.3),
            painter.accent_color if class_rng.random() < 0.5 else painter.shadow_color,
            class_rng.random(),
        )


class SpriteFamily(NamedTuple):
    """A kind of equipment. `relative_length` is its usual length as a fraction of the scene's width."""

    draw: Callable[[_SpritePainter, int, np.random.Generator], None]
    relative_length: float


FAMILIES = {
    "handrail": SpriteFamily(_draw_handrail, 0.5),
    "bolt": SpriteFamily(_draw_bolt, 0.09),
    "locker": SpriteFamily(_draw_locker, 0.26),
    "cable": SpriteFamily(_draw_cable, 0.5),
    "knob": SpriteFamily(_draw_knob, 0.1),
    "keypad": SpriteFamily(_draw_keypad, 0.22),
    "hose": SpriteFamily(_draw_hose, 0.42),
    "gauge": SpriteFamily(_draw_gauge, 0.14),
    "bag": SpriteFamily(_draw_bag, 0.26),
    "strap": SpriteFamily(_draw_strap, 0.45),
    "vent": SpriteFamily(_draw_vent, 0.22),
    "tool": SpriteFamily(_draw_tool, 0.3),
    "part": SpriteFamily(_draw_part, 0.22),
}


@functools.lru_cache(maxsize=256)
def render_sprite(design: SpriteDesign) -> Image.Image:
    """Returns a square RGBA image. It is cached, so callers must not modify it."""
    painter = _SpritePainter(design)
    class_rng = np.random.default_rng([design.variant, *design.family.encode()])
    FAMILIES[design.family].draw(painter, design.variant, class_rng)
    return painter.image
