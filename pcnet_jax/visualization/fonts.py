"""Fonts for class and file names in images. Pillow's default font covers little more than ASCII."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from PIL import ImageFont

Font = ImageFont.FreeTypeFont

# Fallbacks for the scripts and accents that Noto Sans CJK lacks. Pillow searches the system's font directories.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "arial.ttf", "Arial Unicode.ttf")
_UNASSIGNED_CHARACTER = "\U0010ffff"


@functools.cache
def load_default_font(size: int) -> Any:
    return ImageFont.load_default(size)


def _iter_unicode_fonts(size: int) -> Iterator[Font]:
    import noto_cjk_sans_jp_regular  # noqa: PLC0415 - ASCII names do not need it

    for path in (str(noto_cjk_sans_jp_regular.FONT_PATH), *_SYSTEM_FONTS):
        with contextlib.suppress(OSError):
            yield ImageFont.truetype(path, size)


def _has_glyphs(font: Font, text: str) -> bool:
    missing_glyph = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return all(bytes(font.getmask(character)) != missing_glyph for character in set(text) - {" "})


@functools.lru_cache(256)
def find_font(text: str, size: int) -> Font | None:
    """Returns a font of `size` pixels with a glyph for every character of `text`, or None."""
    if text.isascii():
        return load_default_font(size)
    return next((font for font in _iter_unicode_fonts(size) if _has_glyphs(font, text)), None)
