"""Reads and summarizes the raw values of one mask. `data.label_mapping` infers their meaning for a whole dataset."""

import dataclasses
import enum
import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8
from PIL import Image
from scipy import ndimage

from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files
from pcnet_jax.structures.components import label_components

_MAX_STRAY_PIXELS = 16
_JPEG_BLOCK_SIZE = 8
_MAX_IGNORE_BORDER_WIDTH = 7  # in pixels; wider than the border around PASCAL VOC's objects
MIN_INSTANCE_ID_COUNT = 10
_MAX_CLASS_COLOR_COUNT = 32
_MIN_BLENDED_COLOR_COUNT = 3
_MAX_BLEND_DISTANCE = 24  # in RGB space, from the line segment between two class colors
_MIN_GRAY_LEVEL_GAP = 30


@dataclasses.dataclass(frozen=True)
class RawMask:
    """An upright mask's values, before they are mapped to labels.

    Attributes:
        values: gray levels or palette indices, or 0xRRGGBB if `is_color`.
        is_color: whether `values` are packed colors.
        is_lossy: whether the file is a JPEG, whose edges are always blended.
    """

    values: Int[np.ndarray, "h w"]
    is_color: bool = False
    is_lossy: bool = False


class MaskKind(enum.Enum):
    """Whether a mask's values are exact, or show one class with antialiased edges."""

    HARD = "exact values"
    SOFT = "one object with blended edges"


@dataclasses.dataclass(frozen=True)
class MaskSummary:
    """The statistics of one mask, from which a dataset's label mapping is inferred.

    Attributes:
        name: identifies the mask in errors.
        kind: whether its values are exact.
        counts: the pixel count of each nonzero value. A soft mask has one entry, its foreground's level or color.
        is_color: whether the keys of `counts` are 0xRRGGBB.
        pixel_count: height × width.
        has_white_regions: whether 255 fills regions, and is not just a thin border around other values.
        has_instance_ids: whether the values are 1 to N for a large N, and each covers one connected component.
    """

    name: str
    kind: MaskKind
    counts: dict[int, int]
    is_color: bool
    pixel_count: int
    has_white_regions: bool = False
    has_instance_ids: bool = False


def pack_rgb(rgb: UInt8[np.ndarray, "*n 3"]) -> Int[np.ndarray, "*n"]:
    """Packs the last axis into 0xRRGGBB integers."""
    return (rgb[..., 0].astype(np.int32) << 16) | (rgb[..., 1].astype(np.int32) << 8) | rgb[..., 2]


def unpack_rgb(colors: Any) -> Int[np.ndarray, "*n 3"]:
    """Unpacks 0xRRGGBB integers into a new last axis."""
    return (np.asarray(colors)[..., None] >> np.array([16, 8, 0], np.int32)) & 255


def read_raw_mask(source: images.ImageSource) -> RawMask:
    """Reads a mask from an image file, an SBD `.mat` file, encoded bytes, a Pillow image or an array."""
    name = images.describe_source(source, "A mask")
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        return _from_array(np.asarray(source), name, is_lossy=False)
    if name.lower().endswith(".mat"):
        return _from_array(_read_sbd_mask(name), name, is_lossy=False)
    with images.open_image(source) as image_file:
        if not isinstance(image_file, Image.Image):
            values = images.apply_exif_orientation(image_file.read_raw_values(), image_file.orientation)
            return _from_array(values, name, is_lossy=False)
        is_lossy = image_file.format in ("JPEG", "MPO")
        image = images.load_upright(image_file)
        if image.mode == "P" and _has_label_indices(image):
            return RawMask(np.asarray(image))
        if image.mode in ("P", "PA", "LA", "CMYK", "YCbCr"):
            image = image.convert("RGBA")
        return _from_array(np.asarray(image), name, is_lossy)


def _read_sbd_mask(path: str) -> np.ndarray:
    from scipy import io  # noqa: PLC0415 - slow to import

    try:
        return np.asarray(io.loadmat(path, variable_names=["GTcls"])["GTcls"]["Segmentation"][0, 0])
    except (*files.MALFORMED_DATA_ERRORS, OSError, NotImplementedError, io.matlab.MatReadError) as error:
        raise PcnetError(f"{path} is not an SBD class mask ({error!r}); save it as a PNG.") from error


def _has_label_indices(image: Image.Image) -> bool:
    """Returns False if an editor or PNG optimizer quantized the image, which makes its palette indices arbitrary."""
    used_indices = np.flatnonzero(image.histogram())
    palette = np.zeros((256, 3), np.uint8)
    entries = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(entries)] = entries
    colors = palette[used_indices]
    uses_black = not colors.any(axis=1).all()
    if uses_black and palette[0].any():  # the background is not index 0
        return False
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if not alpha.all() and alpha[np.asarray(image) == 0].any():  # the transparent background is not index 0
            return False
    is_gray = (colors == colors[:, :1]).all()
    return not (is_gray and len(used_indices) > 2 and is_soft_mask(np.asarray(image.convert("L"))))


def _from_array(array: np.ndarray, name: str, is_lossy: bool) -> RawMask:
    array = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))
    if not has_valid_shape or array.dtype.kind not in "buif":
        raise PcnetError(f"{name} must be a numeric array of shape (H, W), got {array.dtype} {array.shape}.")
    images.check_size(array.shape[0], array.shape[1], name)
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise PcnetError(f"{name} has NaN or infinite values; use 255 for pixels without a label.")
        if (array != array.round()).any():
            if array.min() < 0 or array.max() > 255:
                raise PcnetError(
                    f"{name} has non-integer values from {array.min():g} to {array.max():g}, but probabilities must "
                    "be from 0 to 1; threshold it first."
                )
            if array.max() <= 1:
                return _from_array(array >= 0.5, name, is_lossy)
        array = array.round().astype(np.int64)
    if array.dtype == bool:
        array = array.astype(np.uint8)
    if array.ndim == 2:
        return RawMask(array, is_lossy=is_lossy)
    if array.shape[-1] == 4 and array[..., 3].min() != array[..., 3].max():
        return _from_rgba(array, name)
    return _from_rgb(array[..., :3], is_lossy)


def _from_rgba(rgba: np.ndarray, name: str) -> RawMask:
    """Reads flat colors on a transparent background as labels. For black or photographic content, reads alpha."""
    alpha = rgba[..., 3]
    is_visible = alpha > alpha.max() // 2
    colors = np.unique(pack_rgb(rgba[alpha == alpha.max(), :3]))
    if len(colors) > _MAX_CLASS_COLOR_COUNT or not colors.any():
        return _from_array(is_visible, name, is_lossy=False)
    if len(colors) == 1:
        return _from_rgb(is_visible[..., None] * unpack_rgb(colors[0]), is_lossy=False)
    return _from_rgb(rgba[..., :3] * is_visible[..., None], is_lossy=False)


def _from_rgb(rgb: np.ndarray, is_lossy: bool) -> RawMask:
    """Returns packed colors, or gray levels if at most a few stray pixels are not gray."""
    red, green, blue = (rgb[..., channel] for channel in range(3))
    levels = np.maximum(np.maximum(red, green), blue)
    is_chromatic = levels - np.minimum(np.minimum(red, green), blue) > (32 if is_lossy else 0)
    max_stray_count = min(_MAX_STRAY_PIXELS, int(np.count_nonzero(levels)) // 10)
    if np.count_nonzero(is_chromatic) > max_stray_count:
        colors = pack_rgb(rgb) if is_lossy else _snap_blended_colors(pack_rgb(rgb))
        return RawMask(colors, is_color=True, is_lossy=is_lossy)
    for y, x in np.argwhere(is_chromatic):  # a stray pixel takes the median of its gray neighbors
        window = np.s_[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        neighbors = np.sort(levels[window][~is_chromatic[window]])
        levels[y, x] = neighbors[len(neighbors) // 2] if len(neighbors) else 0
    return RawMask(levels, is_lossy=is_lossy)


def _find_flat_pixels(values: Int[np.ndarray, "h w"]) -> Bool[np.ndarray, "h w"]:
    """Returns where the 3 × 3 neighborhood has a single value."""
    return ndimage.maximum_filter(values, 3) == ndimage.minimum_filter(values, 3)


def _snap_blended_colors(colors: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    """Replaces each color that a resize has interpolated between class colors with the nearest class color."""
    present_colors = np.array([0, *count_values(colors)])
    if len(present_colors) < 3 + _MIN_BLENDED_COLOR_COUNT:
        return colors
    is_flat = _find_flat_pixels(colors)
    class_colors = np.union1d(colors[is_flat], [0])
    edge_colors = np.setdiff1d(present_colors, class_colors)
    if not 3 <= len(class_colors) <= _MAX_CLASS_COLOR_COUNT or len(edge_colors) > 10_000 or is_flat.mean() < 0.5:
        return colors

    class_rgb, edge_rgb = unpack_rgb(class_colors).astype(np.float32), unpack_rgb(edge_colors).astype(np.float32)
    distances = np.full(len(edge_colors), np.inf)  # to the nearest line segment between two class colors
    for start, end in itertools.combinations(class_rgb, 2):
        fractions = np.clip((edge_rgb - start) @ (end - start) / np.sum((end - start) ** 2), 0, 1)
        projections = start + fractions[:, None] * (end - start)
        distances = np.minimum(distances, np.linalg.norm(projections - edge_rgb, axis=1))
    if np.sum(distances < _MAX_BLEND_DISTANCE) < _MIN_BLENDED_COLOR_COUNT:
        return colors

    palette, palette_indices, counts = np.unique(colors, return_inverse=True, return_counts=True)
    edge_indices = np.searchsorted(palette, edge_colors)
    # Where three classes meet, a few pixels lie on no segment.
    is_blend = (distances < _MAX_BLEND_DISTANCE) | (counts[edge_indices] <= _MAX_STRAY_PIXELS)
    nearest_classes = np.linalg.norm(edge_rgb[is_blend, None] - class_rgb, axis=-1).argmin(axis=1)
    palette[edge_indices[is_blend]] = class_colors[nearest_classes]
    return palette[palette_indices].reshape(colors.shape)


def compute_brightness(mask: RawMask) -> Int[np.ndarray, "h w"]:
    """Returns each pixel's gray level, or its largest channel in a color mask."""
    return unpack_rgb(mask.values).max(axis=-1) if mask.is_color else mask.values


def threshold_soft_mask(levels: Int[np.ndarray, "h w"]) -> Bool[np.ndarray, "h w"]:
    """Returns where `levels` exceed half of their maximum."""
    return levels > levels.max() // 2


def count_values(values: np.ndarray) -> dict[int, int]:
    """Returns the pixel count of each nonzero value."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        is_8_bit_image = values.itemsize == 1 and values.ndim == 2  # Pillow counts these without an int64 copy
        histogram = Image.fromarray(values).histogram() if is_8_bit_image else np.bincount(values[values > 0])
        return {int(value): int(histogram[value]) for value in np.flatnonzero(histogram) if value}
    unique_values, counts = np.unique(values[values != 0], return_counts=True)
    return dict(zip(unique_values.tolist(), counts.tolist(), strict=True))


def is_soft_mask(levels: Int[np.ndarray, "h w"]) -> bool:
    """Returns whether the values between 0 and the maximum are an antialiased edge. Labels would fill regions."""
    peak = int(levels.max())
    white_level = 255 if peak <= 255 else 65535
    if peak <= white_level // 2 or levels.min() < 0:
        return False
    is_intermediate = (levels > 0) & (levels < peak)
    intermediate_levels = np.unique(levels[is_intermediate])
    level_count = len(intermediate_levels)
    if not level_count or intermediate_levels[-1] < white_level // 8 or (peak < 0.9 * white_level and level_count < 8):
        return False
    if levels.dtype == np.uint16 and white_level == 255 and level_count < 8:  # thin objects with high labels
        return False
    has_many_levels = level_count > _MAX_CLASS_COLOR_COUNT
    # JPEG compression leaves whole blocks a level or two from black and white.
    is_informative = is_intermediate & (levels > 3) & (levels < peak - 3) if has_many_levels else is_intermediate
    if _find_flat_pixels(levels)[is_informative].mean() > 0.25:
        return False
    is_near_foreground = ndimage.maximum_filter(threshold_soft_mask(levels), 2 * _JPEG_BLOCK_SIZE + 1)
    return has_many_levels or is_near_foreground[is_intermediate].mean() > 0.9


def is_distinct_gray_scale(values: Iterable[int]) -> bool:
    """Returns whether `values` are visibly different 8-bit grays, as an annotator would choose for viewing masks."""
    return bool(np.diff(sorted({0, *values, 255})).min() >= _MIN_GRAY_LEVEL_GAP) and max(values) <= 255


def summarize_exact_values(mask: RawMask, name: str) -> MaskSummary:
    """Counts the values of `mask`, without detecting antialiased edges, instance ids or ignore borders."""
    return MaskSummary(name, MaskKind.HARD, count_values(mask.values), mask.is_color, mask.values.size)


def _add_spatial_statistics(summary: MaskSummary, values: Int[np.ndarray, "h w"]) -> MaskSummary:
    """Returns `summary` with `has_instance_ids` and `has_white_regions` computed from `values`."""
    value_count = len(summary.counts)
    if value_count >= MIN_INSTANCE_ID_COUNT and sorted(summary.counts) == list(range(1, value_count + 1)):
        component_counts = [
            label_components(values[slices] == value)[1]
            for value, slices in enumerate(ndimage.find_objects(values), start=1)
        ]
        return dataclasses.replace(summary, has_instance_ids=component_counts.count(1) >= 0.9 * value_count)
    if not is_distinct_gray_scale(summary.counts) or 255 not in summary.counts:
        return summary
    is_white = values == 255
    is_thick = ndimage.minimum_filter(is_white, _MAX_IGNORE_BORDER_WIDTH)[is_white].mean() > 0.15
    is_near_label = ndimage.maximum_filter((values > 0) & ~is_white, 2 * _MAX_IGNORE_BORDER_WIDTH + 1)
    is_border = is_near_label[is_white].mean() > 0.7
    return dataclasses.replace(summary, has_white_regions=bool(is_thick or not is_border))


def _estimate_foreground_color(colors: Int[np.ndarray, " n"], brightness: int) -> int | None:
    """Returns the median of 0xRRGGBB `colors` at `brightness`, or None if they have several hues."""
    rgb = unpack_rgb(colors).astype(np.float32)
    median = np.median(rgb * (brightness / rgb.max(axis=1, keepdims=True)), axis=0)
    cosines = rgb @ median / (np.linalg.norm(rgb, axis=1) * np.linalg.norm(median) + 1e-6)
    if np.mean(cosines > 0.8) < 0.95:
        return None
    return int(pack_rgb(median.round().astype(np.uint8)))


def summarize_mask(mask: RawMask, name: str) -> MaskSummary:
    """Classifies `mask` as hard or soft, and counts its values.

    Raises:
        PcnetError: naming `name`, if blending or JPEG compression has made several classes inseparable.
    """
    exact_summary = summarize_exact_values(mask, name)
    if len(exact_summary.counts) < 2:
        return exact_summary
    levels = compute_brightness(mask)
    if not (mask.is_lossy or is_soft_mask(levels)):
        return exact_summary if mask.is_color else _add_spatial_statistics(exact_summary, mask.values)
    foreground, peak = threshold_soft_mask(levels), int(levels.max())
    foreground_value = _estimate_foreground_color(mask.values[foreground], peak) if mask.is_color else peak
    if foreground_value is None:
        if mask.is_lossy or len(exact_summary.counts) > _MAX_CLASS_COLOR_COUNT:
            raise PcnetError(
                f"{name} blends several colours, so its classes are ambiguous; save it as a PNG without antialiasing."
            )
        return exact_summary
    is_midtone = (levels > 0.2 * peak) & (levels < 0.7 * peak)
    if mask.is_lossy and ndimage.minimum_filter(is_midtone, 2 * _JPEG_BLOCK_SIZE).any():
        raise PcnetError(f"{name} is a JPEG with several levels, so its classes are ambiguous; save it as a PNG.")
    return MaskSummary(name, MaskKind.SOFT, {foreground_value: int(foreground.sum())}, mask.is_color, mask.values.size)
