"""Embeddings and the feature cache, with the tiny PCNet."""

import shutil

import numpy as np
import pytest
from PIL import Image

from pcnet_jax import Segmenter
from pcnet_jax.data.io import images
from pcnet_jax.inference import network
from tests.helpers.common import make_disc_mask, make_shapes_scene, save_image

IMAGE, LABEL_MAP = make_shapes_scene(0)
QUERY, _ = make_shapes_scene(4)


def to_uint16(image):
    return image[..., 0].astype(np.uint16) * 9 + 1000


@pytest.mark.parametrize(
    ("support_image", "mask", "query"),
    [
        pytest.param(IMAGE, LABEL_MAP, QUERY, id="8-bit"),
        pytest.param(to_uint16(IMAGE), LABEL_MAP, to_uint16(QUERY) // 2, id="16-bit with different ranges"),
        pytest.param(
            np.tile(IMAGE, (4, 3, 1)), make_disc_mask((240, 240), radius=5), np.tile(QUERY, (3, 3, 1)), id="tiled"
        ),
        pytest.param(IMAGE, LABEL_MAP, np.tile(QUERY, (1, 5, 1)), id="wide"),
    ],
)
@pytest.mark.parametrize("cache_gb", [None, 0, 1])
def test_embedding_gives_the_same_result_as_its_image(tiny_export, tmp_path, support_image, mask, query, cache_gb):
    uncached = Segmenter.load(tiny_export, zoom=True, feature_cache_gb=0)
    expected = uncached.segment(query, uncached.encode(support_image, mask)).probability

    segmenter = Segmenter.load(tiny_export, zoom=True, feature_cache_gb=cache_gb)
    buffer, query_path = support_image.copy(), save_image(tmp_path / "query.png", query)
    support_embedding, query_embedding = segmenter.embed(buffer), segmenter.embed(query_path)
    buffer[:] = 0
    query_path.unlink()
    for _ in range(2):
        result = segmenter.segment(query_embedding, segmenter.encode(support_embedding, mask))
        np.testing.assert_array_equal(result.probability, expected)


def test_embedding_is_reused_without_a_cache_and_recomputed_for_another_image_size(tiny_export, backbone_inputs):
    segmenter, larger = (Segmenter.load(tiny_export, image_size=size, feature_cache_gb=0) for size in (64, 96))
    example, query = segmenter.embed(IMAGE), segmenter.embed(Image.fromarray(QUERY))
    list(segmenter.segment_all([query, example], segmenter.encode([example], [LABEL_MAP])))
    assert len(backbone_inputs) == 2

    support = larger.encode(IMAGE, LABEL_MAP)
    expected = larger.segment(QUERY, support).probability
    np.testing.assert_array_equal(larger.segment(query, support).probability, expected)


@pytest.mark.slow
def test_growing_support_set_embeds_images_once_and_compiles_four_times(tiny_export, backbone_inputs):
    segmenter = Segmenter.load(tiny_export, image_size=32)
    query = segmenter.embed(make_shapes_scene(99)[0])
    programs = [network.encode_packed_shot, network.aggregate, network.predict_crop]
    initial_counts = np.array([program._cache_size() for program in programs])
    support_images, masks = [], []
    for image, label_map in map(make_shapes_scene, range(30)):
        support_images.append(image)
        masks.append(label_map == 1)
        segmenter.segment(query, segmenter.encode(support_images, masks))
        assert len(backbone_inputs) == 1 + len(support_images)
    final_counts = np.array([program._cache_size() for program in programs])
    assert (final_counts - initial_counts).tolist() == [1, 4, 4]


def test_disk_cache_hits_by_content_without_decoding(tiny_export, tmp_path, backbone_inputs, monkeypatch):
    example_path, query_path = save_image(tmp_path / "example.png", IMAGE), save_image(tmp_path / "query.png", QUERY)

    def compute_probability(path):
        segmenter = Segmenter.load(tiny_export, feature_cache_gb=1)
        return segmenter.segment(path, segmenter.encode(example_path, LABEL_MAP)).probability

    expected = compute_probability(query_path)
    with monkeypatch.context() as patch:
        patch.setattr(images, "read_image", lambda *_: pytest.fail("An image was decoded."))
        np.testing.assert_array_equal(compute_probability(shutil.copy(query_path, tmp_path / "copy.png")), expected)
    assert len(backbone_inputs) == 2

    save_image(query_path, QUERY[::-1])
    assert not np.array_equal(compute_probability(query_path), expected)


def test_python_api_writes_no_features_to_disk_by_default(tiny_export, tmp_path, backbone_inputs):
    segmenter = Segmenter.load(tiny_export)
    segmenter.segment(segmenter.embed(QUERY), segmenter.encode(IMAGE, LABEL_MAP))
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["backbones"]
