"""Reads TIFF files, which may have any bit depth and any number of bands."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import tifffile
from jaxtyping import Shaped

from pcnet_jax.errors import PcnetError

_log = logging.getLogger(__name__)
# `TiffImage._mask_no_data` parses this tag itself.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())

_MAX_DECODED_BYTES = 2e9
_MAX_THUMBNAIL_SIDE = 256
# In other kinds, such as whole-slide images, additional series are expected: the slide's label, for example.
_GENERIC_SERIES_KINDS = ("generic", "uniform", "shaped", "imagej", "ome")


def _count_pixels(series: tifffile.TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


class TiffImage:
    """The full-resolution image of a TIFF file. The constructor validates the header and decodes no pixels."""

    def __init__(self, file: tifffile.TiffFile, name: str) -> None:
        self._name = name
        self._series = max(file.series, key=_count_pixels)
        self._page = self._series.keyframe
        axis_sizes = {axis: size for axis, size in zip(self._series.axes, self._series.shape, strict=True) if size > 1}
        has_extra_axes = bool(axis_sizes.keys() - set("YXSC"))
        if has_extra_axes or self._has_other_images(file):
            raise PcnetError(f"{name} has several pages or frames; save each one as a separate file.")
        if self._series.nbytes > _MAX_DECODED_BYTES:
            raise PcnetError(f"{name} holds over {_MAX_DECODED_BYTES / 1e9:.0f} GB of pixels; split it into tiles.")
        file_size = file.filehandle.size
        for page in self._series.pages:
            if page is None or max(np.add(page.dataoffsets, page.databytecounts), default=0) > file_size:
                raise PcnetError(f"{name} is truncated: its pixel data does not end within its {file_size} bytes.")
        self.height, self.width = axis_sizes.get("Y", 1), axis_sizes.get("X", 1)
        self.orientation = int(self._page.tags.valueof("Orientation", 1))
        self.page_index = self._page.index

    def _has_other_images(self, file: tifffile.TiffFile) -> bool:
        if self._series.kind not in _GENERIC_SERIES_KINDS:
            return False
        return any(series is not self._series and not self._is_preview(series) for series in file.series)

    def _is_preview(self, series: tifffile.TiffPageSeries) -> bool:
        """Returns whether `series` is a mask or a thumbnail. Not every writer flags its thumbnail as reduced."""
        page = series.keyframe
        is_small = max(page.imagelength, page.imagewidth) <= _MAX_THUMBNAIL_SIDE
        is_thumbnail = is_small and 16 * _count_pixels(series) <= _count_pixels(self._series)
        return page.is_reduced or page.is_mask or is_thumbnail

    @property
    def has_numeric_samples(self) -> bool:
        """Whether the samples are intensities. Palette indices, CMYK and the like need Pillow's conversion."""
        photometric, modes = self._page.photometric, tifffile.PHOTOMETRIC
        is_decoded_to_rgb = photometric == modes.YCBCR and self._page.compression == tifffile.COMPRESSION.JPEG
        is_gray_or_rgb = photometric in (modes.MINISBLACK, modes.MINISWHITE, modes.RGB)
        return is_gray_or_rgb or is_decoded_to_rgb or "C" in self._series.axes

    def read_raw_values(self) -> Shaped[np.ndarray, "h w bands"]:
        """Returns the stored values, which in a mask are the labels, regardless of the photometric interpretation."""
        axes = self._series.axes
        array = np.moveaxis(self._series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        if array.dtype.kind not in "buif":
            raise ValueError(f"its dtype is {array.dtype}")
        return array.reshape(self.height, self.width, -1)

    def _read_intensities(self) -> Shaped[np.ndarray, "h w bands"]:
        """Returns values that increase towards white, in at least 8 bits."""
        array, max_value = self.read_raw_values(), 2**self._page.bitspersample - 1
        if max_value < 255:
            array, max_value = (array * np.float32(255 / max_value)).round().astype(np.uint8), 255
        if self._page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            return max_value - array if array.dtype.kind == "u" else -array.astype(np.float32)
        return array

    def read_bands(self, bands: Sequence[int] = ()) -> Shaped[np.ndarray, "h w _c"]:
        """Decodes the image for display, without applying its orientation.

        Args:
            bands: counted from 1; by default, the first three. Two bands are mapped to magenta and green.

        Returns:
            An (H, W, 1) or (H, W, 3) array. Unless it is 8-bit, pixels with the GDAL no-data value are NaN.
        """
        array = self._read_intensities()
        if not bands and self._is_alpha(array[..., -1]):
            array = self._composite_on_white(array)
        band_count = array.shape[-1]
        if bands and band_count > 1:
            if max(bands) > band_count:
                raise PcnetError(
                    f"{self._name} has {band_count} bands, so it has no band {max(bands)}; change --bands."
                )
            array = array[..., np.subtract(bands, 1)]
        elif band_count not in (1, 3):
            _warn_once_of_default_bands(band_count)
        array = array[..., [0, 1, 0]] if array.shape[-1] == 2 else array[..., :3]
        return self._mask_no_data(array)

    def _mask_no_data(self, array: np.ndarray) -> np.ndarray:
        if "GDAL_NODATA" not in self._page.tags or array.dtype == np.uint8:
            return array
        # tifffile's parser gives 0 for a value whose decimal form is just outside the dtype's range.
        no_data = float(self._page.tags["GDAL_NODATA"].value.replace(",", "."))
        with np.errstate(over="ignore"):
            is_missing = array == (array.dtype.type(no_data) if array.dtype.kind == "f" else no_data)
            return np.where(is_missing, np.nan, array).astype(np.float32)

    def _is_alpha(self, last_band: np.ndarray) -> bool:
        """Checks the values too: writers tag any fourth band as alpha, but real alpha is mostly 0 or the maximum."""
        if not any(self._page.extrasamples[-1:]) or last_band.dtype.kind != "u" or not last_band.any():
            return False
        is_extreme = (last_band == 0) | (last_band == np.iinfo(last_band.dtype).max)
        return bool(np.mean(is_extreme) > 0.8)

    def _composite_on_white(self, array: np.ndarray) -> np.ndarray:
        colors, alpha = array[..., :-1], array[..., -1:]
        if alpha.min() == 255 or array.dtype != np.uint8:  # high-bit-depth data has no fixed white level
            return colors
        if self._page.extrasamples[-1] != tifffile.EXTRASAMPLE.ASSOCALPHA:  # not yet premultiplied
            colors = (colors * (alpha / np.float32(255))).round().astype(np.uint8)
        return np.minimum(colors, alpha) + (255 - alpha)


@functools.cache
def _warn_once_of_default_bands(band_count: int) -> None:
    rule = "the first is magenta and the second green" if band_count == 2 else "the first three are red, green and blue"
    _log.warning(
        "In TIFFs of %d bands, %s. --bands chooses others, such as --bands=2 or --bands=3,2,1.", band_count, rule
    )
