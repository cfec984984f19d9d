"""Reads files, Pillow images and NumPy arrays as upright arrays, and converts high bit depths to 8-bit RGB.

"Upright" means that the EXIF orientation has been applied.
"""

import contextlib
import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pillow_heif
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image, ImageOps

from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.data.io.tiff import TiffImage

ImageSource = str | os.PathLike[str] | bytes | io.IOBase | Image.Image | np.ndarray
RgbImage = UInt8[np.ndarray, "h w 3"]
# The values that map to black and to white. It is a plain tuple, because it is stored in support files.
IntensityWindow = tuple[float, float]

# Part of cache keys. Increment it when a change here, in `tiff` or in `data.transforms` alters any pixel.
DECODER_VERSION = 1

MAX_PIXELS = 160_000_000
SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .tif .tiff .webp .bmp .heic .heif .avif".split())
FORMAT_NAMES = "JPEG, PNG, TIFF, WebP, BMP, HEIC or AVIF"
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "AVIF", "HEIF")
_FORMATS_WITH_AUXILIARY_IMAGES = ("MPO", "HEIF")  # phones store previews and the like beside the primary image
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_STANDARD_MAX_VALUES = (1.0, 255.0, 4095.0, 65535.0)  # of floats, and of 8-bit, 12-bit and 16-bit integers
_SCALE_MISMATCH_RATIO = 15  # between two windows' maxima, above which their value scales may differ
_MIN_NO_DATA_MAGNITUDE = 1e30  # GIS tools mark missing floats with values such as -3.4e38, often without a tag

pillow_heif.register_heif_opener(thumbnails=False)


def describe_source(source: Any, default: str = "the image") -> str:
    """Returns the path of `source` for an error message, or `default` if it is not a path."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else default


def check_size(height: int, width: int, name: str) -> None:
    """Raises a `PcnetError` that names `name` unless the image has from 1 to `MAX_PIXELS` pixels."""
    if not 0 < height * width <= MAX_PIXELS or height < 0:
        max_megapixels = MAX_PIXELS // 10**6
        raise PcnetError(f"{name} is {width} × {height}; it must have from 1 pixel to {max_megapixels} megapixels.")


def read_if_stream(source: Any) -> Any:
    """Returns the bytes of a file object, so that they can be decoded repeatedly. Other sources are unchanged."""
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    return source.read() if isinstance(source, io.IOBase) else source


def _open_file(source: Any, name: str, stack: contextlib.ExitStack) -> "Image.Image | TiffImage":
    """Opens a path or encoded bytes. Pillow handles every format except TIFFs with numeric samples."""

    def get_file() -> Any:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    with contextlib.suppress(Image.UnidentifiedImageError):
        image = stack.enter_context(Image.open(get_file(), formats=_PILLOW_FORMATS))
        if getattr(image, "n_frames", 1) > 1 and image.format not in _FORMATS_WITH_AUXILIARY_IMAGES:
            raise PcnetError(f"{name} has several pages or frames; save each one as a separate file.")
        return image
    import tifffile  # noqa: PLC0415 - slow to import, and most images are not TIFFs

    from pcnet_jax.data.io.tiff import TiffImage  # noqa: PLC0415

    try:
        tiff = TiffImage(stack.enter_context(tifffile.TiffFile(get_file())), name)
    except tifffile.TiffFileError as error:
        raise ValueError("its format is unknown, or its header is corrupt") from error
    if tiff.has_numeric_samples:
        return tiff
    image = stack.enter_context(Image.open(get_file(), formats=("TIFF",)))
    image.seek(tiff.page_index)
    return image


@contextlib.contextmanager
def open_image(source: Any, name: str = "the image") -> Iterator["Image.Image | TiffImage"]:
    """Opens an image without decoding it. Decoding errors inside the block are raised as `PcnetError`.

    Args:
        source: a path, encoded bytes or a Pillow image.
        name: identifies the image in errors, if `source` is not a path.
    """
    name = describe_source(source, name)
    try:
        with contextlib.ExitStack() as stack:
            image = source if isinstance(source, Image.Image) else _open_file(source, name, stack)
            check_size(image.height, image.width, name)
            yield image
    except PcnetError:
        raise
    except Image.DecompressionBombError as error:
        raise PcnetError(f"{name} has over {MAX_PIXELS // 10**6} megapixels; split it into tiles.") from error
    except FileNotFoundError as error:
        raise PcnetError(f"{name} does not exist.") from error
    except IsADirectoryError as error:
        raise PcnetError(f"{name} is a directory, not an image; pass one of its files.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError) as error:
        raise PcnetError(f"{name} is not a whole {FORMAT_NAMES} image ({error}); replace or remove it.") from error


def get_exif_orientation(image: "Image.Image | TiffImage") -> int:
    """Returns the EXIF orientation, from 1 to 8, where 1 means that the stored pixels are upright."""
    if not isinstance(image, Image.Image):
        return image.orientation
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def load_upright(image: Image.Image) -> Image.Image:
    """Decodes a Pillow image and applies its EXIF orientation."""
    image.load()  # Pillow orients a TIFF while loading it, and then drops the tag
    return image if get_exif_orientation(image) == 1 else ImageOps.exif_transpose(image)


def apply_exif_orientation(array: np.ndarray, exif_orientation: int) -> np.ndarray:
    """Rotates and flips an (H, W, ...) array from its stored layout to upright."""
    if exif_orientation in _TRANSPOSING_ORIENTATIONS:
        array = array.swapaxes(0, 1)
    if exif_orientation in (3, 4, 7, 8):
        array = array[::-1]
    if exif_orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    return np.ascontiguousarray(array)


def undo_exif_orientation(array: np.ndarray, exif_orientation: int) -> np.ndarray:
    """Rotates and flips an upright (H, W, ...) array back to its stored layout."""
    inverse_orientation = {6: 8, 8: 6}.get(exif_orientation, exif_orientation)
    return apply_exif_orientation(array, inverse_orientation)


def _is_16_bit_color_png(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and image.format == "PNG" and any(";16" in str(tile.args) for tile in tiles)


def _read_16_bit_color_png(source: Any, image: Image.Image) -> Shaped[np.ndarray, "h w _c"]:
    """Decodes all 16 bits. Pillow keeps only the high byte, which reduces 12-bit data to 16 levels."""
    import imagecodecs  # noqa: PLC0415 - few images need it

    array = imagecodecs.png_decode(source if isinstance(source, bytes) else Path(source).read_bytes())
    channel_count = 1 if array.shape[-1] == 2 else 3  # without alpha
    return apply_exif_orientation(array[..., :channel_count], get_exif_orientation(image))


def read_image_shape(source: Any) -> tuple[int, int]:
    """Returns the (height, width) that `read_image` would give, from the file's header."""
    with open_image(source) as image:
        # Pillow reports a TIFF's upright size. A PNG's EXIF may follow its pixels, so reading it decodes them.
        is_size_upright = getattr(image, "format", "") == "TIFF"
        is_transposed = not is_size_upright and get_exif_orientation(image) in _TRANSPOSING_ORIENTATIONS
        return (image.width, image.height) if is_transposed else (image.height, image.width)


def validate_bands(bands: Iterable[int]) -> tuple[int, ...]:
    """Returns `bands` as a tuple, or raises a `PcnetError` unless they are at most three positive integers."""
    bands = tuple(bands)
    if len(bands) > 3 or not all(isinstance(band, int) and band > 0 for band in bands):
        raise PcnetError(f"bands must be one to three integers >= 1 (the first band is 1), got {bands}.")
    return bands


def read_image(source: ImageSource, name: str = "the image", bands: Sequence[int] = ()) -> Shaped[np.ndarray, "h w _c"]:
    """Reads an upright image at its native bit depth. Transparent 8-bit pixels are composited on white.

    Args:
        source: a path, encoded bytes, a file object, a Pillow image or an array.
        name: identifies the image in errors, if `source` is not a path.
        bands: the bands to read from a TIFF file, counted from 1. Other formats ignore them.

    Returns:
        An (H, W, 1) or (H, W, 3) array, which `to_rgb8` converts to a model's input.
    """
    source = read_if_stream(source)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        return _from_array(np.asarray(source))
    with open_image(source, name) as image_file:
        if not isinstance(image_file, Image.Image):
            array = apply_exif_orientation(image_file.read_bands(bands), image_file.orientation)
            return to_rgb8(array) if array.dtype == np.uint8 else array
        if image_file is not source and _is_16_bit_color_png(image_file):
            return _read_16_bit_color_png(source, image_file)
        image = load_upright(image_file)
        if image.mode.startswith(("I", "F")):
            return np.asarray(image)[..., None]
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_thumbnail(path: Path, max_side: int, bands: Sequence[int] = ()) -> RgbImage:
    """Reads an image with at most `max_side` pixels on its longer side. A JPEG is decoded at reduced resolution."""
    with open_image(path) as image_file:
        source: ImageSource = path
        if isinstance(image_file, Image.Image) and image_file.format in ("JPEG", "MPO"):
            scale = max_side / max(image_file.size)
            image_file.draft("RGB", (math.ceil(scale * image_file.width), math.ceil(scale * image_file.height)))
            source = image_file
        image = Image.fromarray(to_rgb8(read_image(source, bands=bands)))
    return np.asarray(shrink_to_fit(image, (max_side, max_side)))


def shrink_to_fit(image: Image.Image, max_size: tuple[int, int]) -> Image.Image:
    """Downscales `image` to fit `max_size` (width, height), keeping its aspect ratio and at least one pixel a side."""
    scale = min(1, max_size[0] / image.width, max_size[1] / image.height)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)


def _from_array(array: np.ndarray) -> Shaped[np.ndarray, "h w _c"]:
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[-1] not in (1, 3, 4) or array.dtype.kind not in "buif":
        raise PcnetError(
            f"An image must be a numeric array of shape (H, W) or (H, W, 3), got {array.dtype} {array.shape}."
        )
    check_size(array.shape[0], array.shape[1], "The image")
    if array.shape[-1] == 4 and array.dtype == np.uint8:
        return read_image(Image.fromarray(array))
    return array[..., :3]


def compute_intensity_range(image: np.ndarray) -> IntensityWindow | None:
    """Returns the darkest and brightest values of `image`, or None if it is 8-bit or has no valid pixel."""
    if image.dtype == np.uint8:
        return None
    stride = max(1, round((image.size / 1e6) ** 0.5))  # samples about a million values
    values = image[::stride, ::stride].astype(np.float32)
    values = values[np.abs(values) < _MIN_NO_DATA_MAGNITUDE]
    if not values.size:
        return None
    low, high = np.percentile(values, (0.01, 99.99))  # not the extremes, which a hot pixel would set
    return float(low), float(high)


def compute_intensity_window(images: Iterable[np.ndarray]) -> IntensityWindow | None:
    """Returns one window for all high-bit-depth `images`, or None if all are 8-bit."""
    return merge_intensity_ranges(map(compute_intensity_range, images))


def merge_intensity_ranges(ranges: Iterable[IntensityWindow | None]) -> IntensityWindow | None:
    """Returns the window that spans results of `compute_intensity_range`, or None if all are None."""
    valid_ranges = list(filter(None, ranges))
    if not valid_ranges:
        return None
    low, high = min(low for low, _ in valid_ranges), max(high for _, high in valid_ranges)
    # Data that fills most of a standard range is an ordinary image in another dtype, and must give the same result.
    for max_value in _STANDARD_MAX_VALUES:
        if low >= 0 and high <= max_value and high - low > max_value / 2:
            return 0.0, max_value
    return low, high if high > low else low + 1


def _has_different_scale(image_window: IntensityWindow, window: IntensityWindow, dtype: np.dtype) -> bool:
    """Returns True for, say, floats up to 1 under a 16-bit window, but not for a merely darker or brighter image."""
    image_max, window_max = image_window[1], window[1]
    if image_max <= 1:
        return dtype.kind == "f" and window_max > _SCALE_MISMATCH_RATIO
    is_full_integer_range = image_window in ((0, 4095), (0, 65535))
    return image_max > _SCALE_MISMATCH_RATIO * abs(window_max) and (window_max <= 1 or is_full_integer_range)


def to_rgb8(image: Shaped[np.ndarray, "h w _c"], window: IntensityWindow | None = None) -> RgbImage:
    """Converts a result of `read_image` to (H, W, 3) uint8.

    Args:
        image: (H, W, 1) or (H, W, 3), of any numeric dtype. NaN becomes black.
        window: the values that map to 0 and 255, unless `image` is 8-bit. If it is None or on a different value
            scale, the window is computed from `image`.
    """
    if image.dtype != np.uint8:
        image_window = compute_intensity_window([image]) or (0.0, 1.0)
        if window is None or _has_different_scale(image_window, window, image.dtype):
            window = image_window
        low, high = window
        with np.errstate(over="ignore"):
            scaled = (image.astype(np.float32) - low) * np.float32(255 / (high - low))
        image = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
    return image if image.shape[-1] == 3 else np.repeat(image, 3, axis=-1)
