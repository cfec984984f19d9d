"""TIFF files as scientific instruments and GIS tools write them."""

import numpy as np
import pytest
import tifffile

from pcnet_jax import PcnetError
from pcnet_jax.data.io import images, mask_files
from tests.helpers.common import make_disc_mask, make_noise_image

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_white_is_zero_mask_keeps_raw_values(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", make_disc_mask().astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(mask_files.read_raw_mask(tmp_path / "a.tif").values, make_disc_mask())


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bit_count", [1, 2, 4, 8, 16])
def test_gray_tiff_of_any_bit_depth_spans_black_to_white(tmp_path, photometric, bit_count):
    levels = (RAMP * (max_level := 2**bit_count - 1)).round()
    stored = (max_level - levels if photometric == "miniswhite" else levels).astype(np.min_scalar_type(max_level))
    tifffile.imwrite(
        tmp_path / "a.tif", stored > 0 if bit_count == 1 else stored, photometric=photometric, bitspersample=bit_count
    )
    np.testing.assert_allclose(
        images.to_rgb8(images.read_image(tmp_path / "a.tif"))[..., 0], 255 * levels / max_level, atol=1
    )


@pytest.mark.parametrize("subfiletype", [0, 1])
def test_leading_thumbnail_page_is_skipped(tmp_path, subfiletype):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(make_noise_image(1, (12, 16)), subfiletype=subfiletype, metadata=None)
        writer.write(make_noise_image(0), metadata=None)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), make_noise_image(0))


@pytest.mark.parametrize("tag", ["-3.4028235e+38", "-3.4028234663852886e+38", "-9999", None])
def test_no_data_pixels_do_not_set_the_intensity_window(tmp_path, tag):
    elevation = (100 + 20 * RAMP).astype(np.float32)
    elevation[:5] = -9999 if tag == "-9999" else np.finfo(np.float32).min
    tifffile.imwrite(tmp_path / "a.tif", elevation, extratags=[(42113, "s", 0, tag)] if tag else [])
    np.testing.assert_allclose(images.to_rgb8(images.read_image(tmp_path / "a.tif"))[5:, :, 0], 255 * RAMP[5:], atol=1)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"compression": "zlib", "tile": (16, 16)}])
def test_truncated_tiff_is_rejected(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", make_noise_image(0), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(PcnetError, match="is truncated"):
        images.read_image(path)


def test_oversized_tiff_is_rejected_from_header(tmp_path, tiny_segmenter, monkeypatch):
    tifffile.imwrite(path := tmp_path / "a.tif", shape=(12_000, 12_000, 3), dtype=np.float64)  # a sparse file
    monkeypatch.setattr("pathlib.Path.read_bytes", None)
    with pytest.raises(PcnetError, match="over 2 GB"):
        tiny_segmenter.embed(path)
    path.unlink()
