"""Decoding of image formats, EXIF orientations and high bit depths."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from pcnet_jax import PcnetError
from pcnet_jax.data.io import images
from pcnet_jax.data.loading import load_dataset
from tests.helpers.common import make_disc_mask, make_noise_image, save_image

IMAGE = np.asarray(Image.fromarray(make_noise_image(0, (6, 8))).resize((64, 48), Image.Resampling.BICUBIC))
# The transform from the upright image to the pixels that a camera stores with each EXIF orientation.
TRANSPOSE_BY_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def read_rgb(source, window=None):
    return images.to_rgb8(images.read_image(source), window).astype(int)


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.JPG", "RGB", 6),
        ("a.jpg", "CMYK", 6),
        ("é 写真.png", "RGBA", 0),
        ("a.png", "P", 20),
        ("a.tif", "RGB", 0),
        ("a.webp", "RGB", 8),
        ("a.bmp", "RGB", 0),
    ],
)
def test_formats_and_modes_decode_to_rgb(tmp_path, name, mode, tolerance):
    assert np.abs(read_rgb(save_image(tmp_path / name, IMAGE, mode)) - IMAGE).mean() <= tolerance


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
def test_exif_orientation_keeps_image_and_mask_aligned(tmp_path, orientation, suffix):
    exif, transpose = Image.Exif(), Image.Transpose[TRANSPOSE_BY_ORIENTATION[orientation]]
    exif[ExifTags.Base.Orientation] = orientation
    mask = Image.fromarray(make_disc_mask(centre=(14, 20)))
    for name in ("upright", "tagged", "stored")[: 3 if orientation > 4 else 2]:
        path = save_image(
            tmp_path / "images" / f"{name}{suffix}", Image.fromarray(IMAGE).transpose(transpose), exif=exif
        )
        save_image(
            tmp_path / "masks" / f"{name}.png",
            mask if name == "upright" else mask.transpose(transpose),
            **{"exif": exif} if name == "tagged" else {},
        )
    assert images.read_image_shape(path) == (48, 64)
    for sample in load_dataset(tmp_path).samples:
        np.testing.assert_equal(sample.read(), (IMAGE, np.asarray(mask)))


def test_high_bit_depth_images_match_8_bit_image(tmp_path):
    twelve_bit = np.round(IMAGE * (4095 / 255)).astype(np.uint16)
    (tmp_path / "rgb.png").write_bytes(imagecodecs.png_encode(twelve_bit))
    (tmp_path / "rgb.tif").write_bytes(imagecodecs.tiff_encode(twelve_bit))
    for source in (
        tmp_path / "rgb.png",
        tmp_path / "rgb.tif",
        IMAGE / 255,
        IMAGE.astype(np.int64),
        IMAGE.astype(np.uint16) * 257,
    ):
        np.testing.assert_array_equal(read_rgb(source), IMAGE)
    for path in (
        save_image(tmp_path / "grey.png", twelve_bit[..., 0]),
        save_image(tmp_path / "f.tif", np.float32(IMAGE[..., 0] / 255)),
    ):
        np.testing.assert_array_equal(read_rgb(path), IMAGE[..., [0, 0, 0]])


def test_support_intensity_window_applies_to_query():
    support = np.linspace(30000, 31000, 10000).reshape(100, 100, 1).astype(np.uint16)
    window = images.compute_intensity_window([support])
    assert read_rgb(np.array([[29000, 30200, 40000]], np.uint16), window)[0, :, 0].tolist() == [0, 51, 255]


def test_unreadable_file_error_names_file_and_cause(tmp_path):
    (tmp_path / "text.jpg").write_text("not an image")
    (tmp_path / "truncated.jpg").write_bytes(
        save_image(tmp_path / "complete.jpg", make_noise_image(0, (200, 200))).read_bytes()[:3000]
    )
    save_image(tmp_path / "pages.tif", IMAGE, save_all=True, append_images=[Image.fromarray(IMAGE)])
    for name, cause in [
        ("text.jpg", "not a whole"),
        ("truncated.jpg", "not a whole"),
        ("pages.tif", "several pages"),
        ("missing.png", "does not exist"),
    ]:
        with pytest.raises(PcnetError, match=f"{name}.*{cause}"):
            images.read_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    content = save_image(tmp_path / "huge.png", IMAGE).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(PcnetError, match=r"huge\.png.*160 megapixels"):
        images.read_image(tmp_path / "huge.png")
