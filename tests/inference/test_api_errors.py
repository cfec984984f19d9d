"""The errors of the Python API name the argument and its value."""

import pytest

from pcnet_jax import PcnetError, Segmenter
from pcnet_jax.inference import support as support_module
from tests.helpers.common import make_shapes_scene

IMAGE, LABELS = make_shapes_scene(0)


@pytest.fixture(scope="module")
def support(tiny_segmenter):
    return tiny_segmenter.encode(IMAGE, LABELS)


@pytest.mark.parametrize(
    ("images", "message"), [(IMAGE, r"images is an array of shape \(60, 80, 3\)"), (None, "images is None")]
)
def test_segment_all_names_invalid_images(tiny_segmenter, support, images, message):
    with pytest.raises(PcnetError, match=message):
        tiny_segmenter.segment_all(images, support)


def test_segment_names_an_invalid_threshold(tiny_segmenter, support):
    with pytest.raises(PcnetError, match=r"threshold is '0\.5'"):
        tiny_segmenter.segment(IMAGE, support, threshold="0.5")


@pytest.mark.parametrize(("images", "masks"), [(LABELS, IMAGE), ([LABELS == 1], [IMAGE[..., 0] + 1])])
def test_encode_detects_swapped_images_and_masks(tiny_segmenter, images, masks):
    with pytest.raises(PcnetError, match=r"call encode\(images, masks\)"):
        tiny_segmenter.encode(images, masks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["bolt"]}, r"classes is \['bolt'\]"),
        ({"classes": {"1": "bolt"}}, "classes is {'1': 'bolt'}"),
        ({"negatives": None}, "negatives must be one or more images, got None"),
    ],
)
def test_encode_names_an_invalid_option(tiny_segmenter, options, message):
    with pytest.raises(PcnetError, match=message):
        tiny_segmenter.encode(IMAGE, LABELS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": "0.5"}, "threshold is '0.5'"),
        ({"min_area": "9"}, "min_area is '9'"),
        ({"image_size": "448"}, "image_size is '448'"),
    ],
)
def test_load_names_an_invalid_option(options, message):
    with pytest.raises(PcnetError, match=message):
        Segmenter.load(**options)


def test_load_support_names_mismatched_image_sizes(tiny_segmenter, tiny_export, support, tmp_path):
    path = tmp_path / "support.safetensors"
    support.save(path)
    with pytest.raises(
        PcnetError, match=f"image_size={tiny_segmenter.image_size}, but this Segmenter has image_size=96"
    ):
        Segmenter.load(tiny_export, image_size=96).load_support(path)


def test_load_support_names_a_newer_format_version(tiny_segmenter, support, tmp_path, monkeypatch):
    path = tmp_path / "support.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(support_module, "FORMAT_VERSION", 99)
        support.save(path)
    with pytest.raises(PcnetError, match=r"format version 99.*upgrade pcnet-jax\.$"):
        tiny_segmenter.load_support(path)
