import pytest

from pcnet_jax import Segmenter
from pcnet_jax.inference.feature_extractor import FeatureExtractor
from tests.helpers.common import make_shapes_scene


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [1, 2])
def test_support_images_are_mirrored_only_for_a_single_class(monkeypatch, class_count):
    mirrored_flags = []
    extract_batched = FeatureExtractor.extract_batched

    def record_requests(feature_extractor, requests, *arguments, **keywords):
        mirrored_flags.extend(request.mirrored for request in requests)
        return extract_batched(feature_extractor, requests, *arguments, **keywords)

    monkeypatch.setattr(FeatureExtractor, "extract_batched", record_requests)
    image, labels = make_shapes_scene(0)
    Segmenter.load(image_size=56).encode(image, labels * (labels <= class_count), mask_values="labels")
    assert any(mirrored_flags) == (class_count == 1)
