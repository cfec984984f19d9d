"""Converts a decoded video frame to its display form: upright sRGB with square pixels."""

import functools
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8, UInt16

from pcnet_jax.data.io.images import RgbImage

# The code points of ITU-T H.273.
_UNSPECIFIED, _BT2020_PRIMARIES, _PQ, _HLG = 2, 9, 16, 18
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000  # ITU-R BT.2408
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(  # ITU-R BT.2407
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_HIGHLIGHT_KNEE = 0.75  # of white, above which highlights are compressed
_LEVEL_COUNT = 1 << 16


@functools.cache
def _build_linearization_table(transfer: int) -> Float[np.ndarray, " levels"]:
    """Returns BT.2100's linear light for each 16-bit signal: of the display for PQ, and of the scene for HLG."""
    signal = np.linspace(0, 1, _LEVEL_COUNT)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        linear = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return linear.astype(np.float32)


@functools.cache
def _build_encoding_table() -> UInt8[np.ndarray, " levels"]:
    """Returns the 8-bit value of each level of linear light, for BT.1886's gamma of 2.4."""
    return (255 * np.linspace(0, 1, _LEVEL_COUNT) ** (1 / 2.4)).round().astype(np.uint8)


def _apply_tone_mapping(signal: UInt16[np.ndarray, "h w 3"], transfer: int, primaries: int) -> RgbImage:
    """Converts HLG or PQ to BT.709, with HDR's reference white near white."""
    light = _build_linearization_table(transfer)[signal]
    if transfer == _HLG:
        light *= ((light @ _BT2020_LUMINANCE) ** 0.2)[..., None]
    light *= (_PQ_PEAK_NITS if transfer == _PQ else _HLG_PEAK_NITS) / _REFERENCE_WHITE_NITS
    if primaries in (_BT2020_PRIMARIES, _UNSPECIFIED):
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    is_highlight, headroom = light > _HIGHLIGHT_KNEE, 1 - _HIGHLIGHT_KNEE
    excess = light[is_highlight] - _HIGHLIGHT_KNEE
    light[is_highlight] = _HIGHLIGHT_KNEE + headroom * excess / (excess + headroom)
    return _build_encoding_table()[(light * (_LEVEL_COUNT - 1) + 0.5).astype(np.uint16)]


def _apply_display_matrix(pixels: RgbImage, frame: Any) -> RgbImage:
    """Applies the frame's quarter turns and mirroring."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    (a, b), (c, d) = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def needs_conversion(frame: Any, sample_aspect_ratio: Fraction | None) -> bool:
    """Returns whether `to_display_pixels` does more than FFmpeg's default conversion to RGB and a rotation."""
    default_pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    return not np.array_equal(default_pixels, to_display_pixels(frame, sample_aspect_ratio))


def to_display_pixels(frame: Any, sample_aspect_ratio: Fraction | None) -> RgbImage:
    """Returns a PyAV frame as 8-bit RGB. Pixels that are not square are stretched along their longer side."""
    ratio = sample_aspect_ratio or 1
    options: dict[str, Any] = {
        "width": round(frame.width * max(1, ratio)),
        "height": round(frame.height / min(1, ratio)),
    }
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = "ITU709"  # as players assume of HD
    if frame.color_trc in (_PQ, _HLG):
        pixels = _apply_tone_mapping(
            frame.to_ndarray(format="rgb48le", **options), frame.color_trc, frame.color_primaries
        )
    else:
        pixels = frame.to_ndarray(format="rgb24", **options)
    return np.ascontiguousarray(_apply_display_matrix(pixels, frame))
