"""Draws label maps over images, and arranges images as thumbnails and contact sheets."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, UInt
from PIL import Image, ImageColor, ImageDraw

from pcnet_jax.data.io.image_encoding import encode_image
from pcnet_jax.data.io.images import RgbImage, shrink_to_fit
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.visualization import fonts

# A label map of uint8 or uint16.
Mask = UInt[np.ndarray, "h w"]

_DEFAULT_COLORS = (
    (255, 48, 48),
    (0, 200, 83),
    (41, 121, 255),
    (255, 214, 0),
    (213, 0, 249),
    (0, 229, 255),
    (255, 109, 0),
    (174, 234, 0),
    (255, 128, 171),
    (101, 31, 255),
    (0, 137, 123),
)
_IGNORE_COLOR = (128, 128, 128)
_PALETTE = tuple(map(bytes, (*_DEFAULT_COLORS, _IGNORE_COLOR)))
_MAX_PALETTE_SIZE = 256
# Labels from 1 cycle through the default colors, and the ignore index has the palette's last entry.
_PALETTE_INDEX_BY_LABEL = ((np.arange(IGNORE_INDEX + 1) - 1) % len(_DEFAULT_COLORS)).astype(np.uint8)
_PALETTE_INDEX_BY_LABEL[IGNORE_INDEX] = len(_DEFAULT_COLORS)
_FILL_ALPHA = np.uint8(56)
_OUTLINE_ALPHA = np.uint8(255)

# Sizes are in pixels.
_MAX_OVERLAY_SIDE = 4096
_MAX_THUMBNAIL_SIDE = 360
_CELL_WIDTH = 360
_CELL_HEIGHT = 270
_CELL_MARGIN = 3
_CAPTION_HEIGHT = 24
_CAPTION_FONT_SIZE = 15


def find_boundaries(labels: np.ndarray, thickness: int = 1) -> Bool[np.ndarray, "h w"]:
    """Returns a mask of `thickness` pixels on both sides of each change of label. The image border is no boundary."""
    is_boundary = np.zeros(labels.shape, bool)
    for oriented_labels, oriented_boundary in ((labels, is_boundary), (labels.T, is_boundary.T)):
        differs = oriented_labels[thickness:] != oriented_labels[:-thickness]
        oriented_boundary[thickness:] |= differs
        oriented_boundary[:-thickness] |= differs
    return is_boundary


def get_default_color(label: int) -> str:
    """Returns a label's default color as #rrggbb."""
    return "#" + _PALETTE[_PALETTE_INDEX_BY_LABEL[label]].hex()


def get_color(label: int, colours: Mapping[int, str]) -> str:
    """Returns the label's #rrggbb in `colours`, or its default color."""
    return colours.get(label) or get_default_color(label)


def draw_overlay(pixels: RgbImage, label_map: Mask, colours: Mapping[int, str] | None = None) -> Image.Image:
    """Tints and outlines each class. Outlines lie outside the objects, so that even a tiny object stays visible.

    Args:
        pixels: the image, (h, w, 3).
        label_map: its labels, (h, w). The ignore index is drawn in gray.
        colors: #rrggbb by label, for the classes that do not have their default color.

    Returns:
        An RGB image, reduced by an integer factor if a side exceeds 4096 pixels.
    """
    overlay = Image.fromarray(pixels)
    factor = math.ceil(max(label_map.shape) / _MAX_OVERLAY_SIDE)
    if factor > 1:
        overlay = overlay.reduce(factor)
        label_map = _dilate_labels(label_map, range(-factor + 1, 0))[::factor, ::factor]  # max pooling
    if not label_map.any():
        return overlay

    thickness = max(2, max(label_map.shape) // 500)
    box = Box.from_mask(label_map > 0, thickness)
    labels = label_map[box.slices]
    is_foreground = labels > 0
    outlined_labels = np.where(is_foreground, labels, _dilate_labels(labels, range(-thickness, thickness + 1)))
    alpha = np.where(outlined_labels != labels, _OUTLINE_ALPHA, is_foreground * _FILL_ALPHA)
    is_between_classes = find_boundaries(labels) & find_boundaries(outlined_labels) & is_foreground
    alpha[is_between_classes] = _OUTLINE_ALPHA
    overlay.paste(_colorize_labels(outlined_labels, colours or {}), box.xyxy, Image.fromarray(alpha))
    return overlay


def _colorize_labels(label_map: Mask, colours: Mapping[int, str]) -> Image.Image:
    """Returns a palette image. Entries of `colours` that do not fit in the palette are ignored."""
    palette, palette_index_by_label = list(_PALETTE), _PALETTE_INDEX_BY_LABEL.copy()
    for label, colour in itertools.islice(colours.items(), _MAX_PALETTE_SIZE - len(palette)):
        palette_index_by_label[label] = len(palette)
        palette.append(bytes(ImageColor.getrgb(colour)[:3]))
    image = Image.fromarray(palette_index_by_label.take(label_map))
    image.putpalette(b"".join(palette))
    return image


def _dilate_labels(label_map: Mask, shifts: range) -> Mask:
    """Returns the maximum of `label_map` and its copies shifted by `shifts` pixels, along each axis in turn."""
    for _ in range(2):
        dilated = label_map.copy(order="K")
        for shift in filter(None, shifts):
            target, source = (np.s_[shift:], np.s_[:-shift]) if shift > 0 else (np.s_[:shift], np.s_[-shift:])
            np.maximum(dilated[target], label_map[source], out=dilated[target])
        label_map = dilated.T
    return label_map


def encode_thumbnail(image: Image.Image) -> bytes:
    """Returns a JPEG of `image`, reduced so that no side exceeds 360 pixels."""
    return encode_image(shrink_to_fit(image, (_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE)), "JPEG", quality=80)


def fit_to_cell(image: Image.Image) -> Image.Image:
    """Resizes `image` to fit a contact sheet's cell, and centers it on a white background."""
    scale = min(_CELL_WIDTH / image.width, _CELL_HEIGHT / image.height)
    width, height = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    cell = Image.new("RGB", (_CELL_WIDTH, _CELL_HEIGHT), "white")
    cell.paste(image.resize((width, height)), ((_CELL_WIDTH - width) // 2, (_CELL_HEIGHT - height) // 2))
    return cell


def draw_contact_sheet(cells: Sequence[tuple[str, Image.Image]], column_count: int) -> Image.Image:
    """Arranges (caption, image) pairs in rows of `column_count`. Each image comes from `fit_to_cell`."""
    column_width = _CELL_WIDTH + 2 * _CELL_MARGIN
    row_height = _CELL_HEIGHT + _CAPTION_HEIGHT + 2 * _CELL_MARGIN
    row_count = math.ceil(len(cells) / column_count)
    sheet = Image.new("RGB", (min(column_count, len(cells)) * column_width, row_count * row_height), "white")
    for index, (caption, image) in enumerate(cells):
        row, column = divmod(index, column_count)
        corner = column * column_width + _CELL_MARGIN, row * row_height + _CELL_MARGIN
        sheet.paste(_add_caption(image, caption), corner)
    return sheet


def _add_caption(image: Image.Image, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_CELL_WIDTH, _CELL_HEIGHT + _CAPTION_HEIGHT), "white")
    text = " ".join(caption.split())
    font = fonts.find_font(text, _CAPTION_FONT_SIZE) or fonts.load_default_font(_CAPTION_FONT_SIZE)
    ImageDraw.Draw(cell).text((2, _CAPTION_HEIGHT / 2), text, "black", font, anchor="lm")
    cell.paste(image, (0, _CAPTION_HEIGHT))
    return cell
