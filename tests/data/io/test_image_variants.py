"""Image files as microscopes, GIS tools and phones save them."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from pcnet_jax.batch.inputs.discovery import find_input_files
from pcnet_jax.data.io import images
from tests.helpers.annotation_files import SMOOTH_IMAGE
from tests.helpers.common import load_image, make_disc_mask, make_noise_image, make_shapes_scene, run_cli, save_image

DISC_MASK = make_disc_mask(centre=(20, 18))
BINARY_MASK = np.where(DISC_MASK, 255, 0).astype(np.uint8)
FIVE_BAND_IMAGE = np.dstack([SMOOTH_IMAGE, make_noise_image(1)[..., :2]])
MULTIBAND_OPTIONS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (
            SMOOTH_IMAGE.transpose(2, 0, 1) * np.uint16(257),
            {"photometric": "rgb", "planarconfig": "separate"},
            SMOOTH_IMAGE,
        ),
        (SMOOTH_IMAGE / 255, {"photometric": "rgb", "compression": "zlib", "tile": (16, 16)}, SMOOTH_IMAGE),
        (FIVE_BAND_IMAGE[..., :4], {"photometric": "rgb", "extrasamples": ["unassalpha"]}, SMOOTH_IMAGE),
        (
            np.dstack([SMOOTH_IMAGE, BINARY_MASK]),
            {"photometric": "rgb"},
            np.where(DISC_MASK[..., None], SMOOTH_IMAGE, 255),
        ),
        (FIVE_BAND_IMAGE, MULTIBAND_OPTIONS, SMOOTH_IMAGE),
        (SMOOTH_IMAGE[..., :2], MULTIBAND_OPTIONS, SMOOTH_IMAGE[..., [0, 1, 0]]),
        (SMOOTH_IMAGE.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, SMOOTH_IMAGE),
        (255 - SMOOTH_IMAGE[..., 0], {"photometric": "miniswhite"}, SMOOTH_IMAGE[..., [0, 0, 0]]),
        (
            np.where(DISC_MASK, -9999, SMOOTH_IMAGE[..., 0] / 255).astype(np.float32),
            {"extratags": [(42113, "s", 0, "-9999")]},
            np.where(DISC_MASK[..., None], 0, SMOOTH_IMAGE[..., [0, 0, 0]]),
        ),
    ],
)
def test_tiff_layouts_decode_to_the_expected_rgb(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert images.read_image_shape(tmp_path / "a.tif") == (48, 64)
    np.testing.assert_array_equal(images.to_rgb8(images.read_image(tmp_path / "a.tif")), expected)


@pytest.mark.parametrize("subifds", [None, 1])
def test_tiff_pyramid_is_read_at_full_resolution(tmp_path, subifds):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(SMOOTH_IMAGE, subifds=subifds, metadata=None)
        file.write(SMOOTH_IMAGE[::2, ::2], subfiletype=1, metadata=None)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), SMOOTH_IMAGE)


def test_bands_option_applies_to_support_and_query_images(tmp_path, tiny_export, capsys):
    for subdirectory, index in (("examples/images", 0), ("queries", 12)):
        image = make_shapes_scene(index)[0]
        save_image(tmp_path / "plain" / subdirectory / "a.png", image)
        (tmp_path / "bands" / subdirectory).mkdir(parents=True)
        tifffile.imwrite(
            tmp_path / "bands" / subdirectory / "a.tif",
            np.dstack([make_noise_image(3, (60, 80)), image[..., ::-1]]),
            **MULTIBAND_OPTIONS,
        )
    for root, band_options in ((tmp_path / "plain", []), (tmp_path / "bands", ["--bands=6,5,4"])):
        save_image(root / "examples" / "masks" / "a.png", make_shapes_scene(0)[1])
        command = (
            "segment",
            f"--model={tiny_export}",
            f"--support={root}/examples",
            f"--out={root}/out",
            root / "queries",
        )
        assert run_cli(*command, *band_options) == 0
    assert load_image(tmp_path / "plain/out/masks/a.png").any()
    np.testing.assert_array_equal(*(load_image(tmp_path / name / "out/masks/a.png") for name in ("plain", "bands")))
    assert run_cli(*command, "--bands=7") == 1
    assert "has no band 7" in capsys.readouterr().err


def test_avif_and_jfif_are_read_regardless_of_suffix(tmp_path):
    (tmp_path / "a.jpg").write_bytes(imagecodecs.avif_encode(SMOOTH_IMAGE, 95))
    save_image(tmp_path / "b.jfif", SMOOTH_IMAGE, format="JPEG", quality=95)
    save_image(tmp_path / "c.AVIF", SMOOTH_IMAGE, quality=95)
    paths = find_input_files([tmp_path], ())
    assert [np.abs(images.read_image(path) - SMOOTH_IMAGE.astype(int)).mean() < 5 for path in paths] == [True] * 3


def test_query_outside_the_support_intensity_scale_uses_its_native_range():
    image_16_bit = SMOOTH_IMAGE * np.uint16(257)
    for query, support in (
        (image_16_bit, SMOOTH_IMAGE / 255),
        (SMOOTH_IMAGE / 255, image_16_bit),
        (image_16_bit, SMOOTH_IMAGE * np.uint16(16)),
    ):
        np.testing.assert_array_equal(images.to_rgb8(query, images.compute_intensity_window([support])), SMOOTH_IMAGE)
