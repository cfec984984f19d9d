"""Tiling, upscaling and refinement, with a stub network that segments red pixels so that the ground truth is known."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from pcnet_jax import PcnetError, Segmenter
from pcnet_jax.config import TilingConfig
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.inference import feature_extractor, network
from pcnet_jax.inference.cache import ArrayCache
from pcnet_jax.inference.tiling import planning
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.base import Prediction
from pcnet_jax.models.mask_pyramid import build_mask_pyramid
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.recipes import load_recipe
from tests.helpers.common import compute_iou, make_disc_mask, make_shapes_scene

IMAGE_SIZE = 448
TILING = TilingConfig(**load_recipe("default_model").tiling)


@dataclasses.dataclass
class StubNetwork:
    """Replaces the compiled functions, and records each support crop, its foreground fraction and each query's size."""

    support_crops: list = dataclasses.field(default_factory=list)
    foreground_fractions: list = dataclasses.field(default_factory=list)
    query_sizes: list = dataclasses.field(default_factory=list)

    def encode_packed_shot(self, model, params, features, mask):
        (resized_mask,), _ = build_mask_pyramid(mask, [56])
        self.support_crops.append(features.image)
        self.foreground_fractions.append(float(resized_mask.mean()))
        return ()

    def predict_crop(self, model, params, features, support):
        self.query_sizes.append(len(features.image))
        logits = (features.image[None, ..., 0].astype(np.float32) - 127.5) / 8
        return Prediction(logits=logits, intermediates={"deep": logits[..., None]})


@pytest.fixture
def stub_network(monkeypatch):
    def resize_crops(crops, size, batch_size):
        return [[resize_image(crop, size)] for crop in crops]

    stub = StubNetwork()
    monkeypatch.setattr(network, "encode_packed_shot", stub.encode_packed_shot)
    monkeypatch.setattr(network, "aggregate", lambda *_: ())
    monkeypatch.setattr(network, "predict_crop", stub.predict_crop)
    monkeypatch.setattr(feature_extractor, "CropExtractor", lambda _: resize_crops)
    return stub


@pytest.fixture
def predict_mask(stub_network):
    """A function from a support mask and a query's red channel, from 0 to 1, to the predicted mask."""
    backbone = SimpleNamespace(architecture=PCNet(), version="", checksum="")
    segmenter = Segmenter.from_model(
        TrainedModel(module=PCNet(), params={}, fingerprint="", tiling=TILING),
        feature_extractor.FeatureExtractor(backbone, IMAGE_SIZE, ArrayCache(0)),
        threshold=0.5,
    )

    def to_red_image(red_channel):
        return (red_channel[..., None] * np.uint8([255, 0, 0])).astype(np.uint8)

    def predict(support_mask, query, threshold=0.5):
        support = segmenter.encode(to_red_image(support_mask), support_mask)
        return segmenter.segment(to_red_image(query), support, threshold=threshold).mask == 1

    return predict


def make_ring_mask(centre, radius, thickness, shape=(900, 1200)):
    return make_disc_mask(shape, centre, radius) & ~make_disc_mask(shape, centre, radius - thickness)


def test_large_object_uses_one_query_crop_and_a_mirrored_close_up(predict_mask, stub_network):
    disc_with_flat_right_side = make_disc_mask((600, 800), (300, 400), 120) & (np.arange(800) < 440)
    expected = make_disc_mask((600, 800), (100, 100), 60)
    mask = predict_mask(disc_with_flat_right_side, expected)
    assert stub_network.query_sizes == [IMAGE_SIZE]
    assert compute_iou(mask, expected) > 0.97

    whole, close_up = (crop[..., 0] > 127 for crop in stub_network.support_crops)
    assert close_up.mean() == pytest.approx(stub_network.foreground_fractions[1], rel=0.02)
    assert close_up.mean() > 3 * whole.mean()
    whole_heights, close_up_heights = (crop.sum(axis=0)[crop.any(axis=0)] for crop in (whole, close_up))
    assert whole_heights[0] < whole_heights[-1]
    assert close_up_heights[0] > close_up_heights[-1], "The flat side must be on the left."


def test_thin_compact_object_gets_one_refinement_crop(predict_mask, stub_network):
    expected = make_ring_mask((600, 200), 90, 3)
    mask = predict_mask(make_ring_mask((400, 500), 100, 12), expected)
    assert stub_network.query_sizes == [IMAGE_SIZE, IMAGE_SIZE]
    assert compute_iou(mask, expected) > 0.85


def test_refinement_is_skipped_without_proposals(predict_mask, stub_network):
    mask = predict_mask(make_ring_mask((400, 500), 100, 12), np.zeros((900, 1200)))
    assert stub_network.query_sizes == [IMAGE_SIZE]
    assert not mask.any()


def test_thin_object_that_spans_the_image_gets_one_upscaled_input(predict_mask, stub_network):
    expected = make_ring_mask((400, 500), 380, 10)
    mask = predict_mask(make_ring_mask((450, 600), 440, 8), expected)
    assert stub_network.query_sizes == [len(stub_network.support_crops[0])] == [IMAGE_SIZE * TILING.upscale_factor]
    assert compute_iou(mask, expected) > 0.9


def test_small_objects_are_segmented_across_tile_borders(predict_mask, stub_network):
    shape, rng = (1100, 1700), np.random.default_rng(0)
    centres = [(0, 0), (1099, 1699), *rng.integers(0, shape, (40, 2))]
    expected = np.any([make_disc_mask(shape, centre, 7) for centre in centres], axis=0)
    mask = predict_mask(make_disc_mask(shape, (1090, 700), 7), expected)
    input_object_size = np.sum(stub_network.support_crops[0][..., 0] > 127) ** 0.5
    assert input_object_size == pytest.approx(TILING.target_object_size, rel=0.1)
    assert len(stub_network.query_sizes) > 12
    assert compute_iou(mask, expected) > 0.9


@pytest.mark.parametrize("radius", [4, 8, 15])
def test_query_tiles_include_the_whole_image(radius):
    scale = planning.plan_scale(make_disc_mask((1500, 2000), (700, 700), radius), IMAGE_SIZE, TILING)
    finest_grid, *_, coarsest_grid = planning.plan_query_tiles((1500, 2000), scale, TILING)
    assert len(finest_grid) > 1
    assert coarsest_grid == [(0, 0, 1500, 2000)]


def test_low_confidence_detection_in_a_tile_depends_on_the_threshold(predict_mask):
    support_mask = make_disc_mask((1100, 1700), (500, 700), 7)
    query = 0.52 * make_disc_mask((1100, 1700), (200, 200), 7)  # Its logit of 0.6 is below the tile penalty.
    assert [predict_mask(support_mask, query, threshold).any() for threshold in (0.2, 0.5)] == [True, False]


def test_thin_line_is_magnified_to_the_target_thickness():
    mask = np.zeros((2000, 3000), bool)
    mask[1000:1004] = True
    input_thickness = 4 * IMAGE_SIZE / planning.plan_scale(mask, IMAGE_SIZE, TILING).tile_size
    assert input_thickness == pytest.approx(TILING.target_object_thickness, rel=0.25)


@pytest.mark.parametrize("transform", [np.asarray, np.transpose], ids=["wide", "tall"])
def test_extreme_aspect_ratio_is_tiled(predict_mask, stub_network, transform):
    support_mask = transform(make_disc_mask((200, 6000), (100, 4000), 30))
    expected = transform(make_disc_mask((200, 6000), (90, 1234), 40))
    mask = predict_mask(support_mask, expected)
    assert stub_network.foreground_fractions[0] == pytest.approx(support_mask.sum() / (200 * 400), rel=0.01)
    assert compute_iou(mask, expected) > 0.97


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_within_max_tiles(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(np.exp(rng.uniform(0, 8.5, 2)).astype(int).tolist())
    scale = planning.ScalePlan(tile_size=int(rng.integers(96, 900)), tile_fraction=rng.uniform(0.02, 0.6))
    for tiles in planning.plan_query_tiles(shape, scale, TILING):
        covered = np.zeros(shape, bool)
        for tile in tiles:
            assert covered[tile.slices].shape == tile.shape
            covered[tile.slices] = True
        assert covered.all()
        assert len(tiles) <= TILING.max_tiles


@pytest.mark.parametrize(("shape", "radius"), [((400, 400), 3), ((100, 900), 40)])
def test_cropped_support_is_rejected_without_zoom(tiny_export, tmp_path, shape, radius):
    with_zoom, without_zoom = (Segmenter.load(tiny_export, zoom=zoom) for zoom in (True, False))
    cropped_path, whole_path = tmp_path / "cropped.safetensors", tmp_path / "whole.safetensors"
    with_zoom.encode(np.zeros(shape, np.uint8), make_disc_mask(shape, (50, 50), radius)).save(cropped_path)
    with pytest.raises(PcnetError, match="pass --zoom"):
        without_zoom.load_support(cropped_path)
    with_zoom.encode(*make_shapes_scene(0)).save(whole_path)
    assert list(without_zoom.load_support(whole_path).classes) == [1, 2]
