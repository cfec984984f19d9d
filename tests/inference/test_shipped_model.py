"""The default model on synthetic scenes of novel classes."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import pcnet_jax
from pcnet_jax import Segmenter
from pcnet_jax.data import class_names
from pcnet_jax.data.synthetic import cabin
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.inference import exports
from pcnet_jax.models.ops.activations import l2_normalize
from pcnet_jax.recipes import load_recipe
from pcnet_jax.training import run
from pcnet_jax.training.resuming import flatten_config
from tests.helpers.common import compute_iou, load_image, run_cli
from tools import ridge_baseline, small_objects

OTHER_CLASS, BOLT, LOCKER = 1, 4, 8

pytestmark = pytest.mark.usefixtures("xla_optimizations")


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter.load()


@pytest.fixture(scope="module")
def locker_support(segmenter):
    image, label_map = draw_scene(0, LOCKER, OTHER_CLASS)
    return segmenter.encode(image, label_map == LOCKER)


def draw_scene(seed, *labels):
    return cabin.draw_scene(cabin.CABIN_DESIGNS, labels, np.random.default_rng([9, seed]))


def test_shipped_models_total_less_than_5_mb():
    directory = Path(pcnet_jax.__file__).with_name("shipped")
    assert sum(path.stat().st_size for path in directory.rglob("*")) < 5e6


def test_default_model_matches_its_recipe_and_excludes_the_test_classes():
    export, config = exports.read_export(), load_recipe("default_model").unlock()
    run.resolve_config(config)
    assert flatten_config(export.migrated_config) == flatten_config(config.to_dict())

    novel_names = [*class_names.VOC, *list(cabin.get_class_names(cabin.CABIN_DESIGNS).values())[:9]]
    base_names = set(map(class_names.canonicalize_name, export.trained_classes))
    assert base_names.isdisjoint(map(class_names.canonicalize_name, novel_names))


@pytest.mark.parametrize(("label", "other_label"), [(LOCKER, OTHER_CLASS), (OTHER_CLASS, LOCKER)])
def test_support_mask_selects_the_segmented_class(segmenter, label, other_label):
    image, label_map = draw_scene(0, LOCKER, OTHER_CLASS)
    query, query_label_map = draw_scene(1, LOCKER, OTHER_CLASS)
    mask = segmenter.segment(query, segmenter.encode(image, label_map == label)).mask == 1
    assert compute_iou(mask, query_label_map == label) > 0.7
    assert compute_iou(mask, query_label_map == other_label) < 0.05


@pytest.mark.slow
def test_absent_class_has_a_low_score_and_few_false_positives(segmenter, locker_support):
    # Bolts are hard negatives, because they resemble small lockers.
    negatives = [segmenter.segment(draw_scene(seed, OTHER_CLASS, BOLT)[0], locker_support) for seed in (2, 3, 4)]
    positive = segmenter.segment(draw_scene(1, LOCKER, OTHER_CLASS)[0], locker_support)
    assert max(result.peak_probability[1] for result in negatives) < 0.7 < positive.peak_probability[1]
    assert sum(result.mask.any() for result in negatives) <= 1


@pytest.mark.slow
def test_rail_of_four_pixels_is_segmented(segmenter):
    assert small_objects.measure_rail_iou(segmenter, episode_count=8) > 0.6


@pytest.mark.slow
def test_bundle_and_saved_support_work_offline(segmenter, locker_support, tmp_path, monkeypatch):
    query, _ = draw_scene(1, LOCKER, OTHER_CLASS)
    locker_support.save(tmp_path / "locker.safetensors")
    assert run_cli("export", "--bundle", f"--out={tmp_path / 'bundle'}") == 0
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    offline = Segmenter.load(tmp_path / "bundle")
    result = offline.segment(query, offline.load_support(tmp_path / "locker.safetensors"))
    np.testing.assert_array_equal(result.probability, segmenter.segment(query, locker_support).probability)


@pytest.mark.slow
def test_demo_segments_its_objects_and_prints_an_equivalent_command(tmp_path, capsys):
    output_directory = tmp_path / "a demo"
    assert run_cli("demo", f"--out={output_directory}") == 0
    score_line, *_, command_line = capsys.readouterr().out.splitlines()
    assert float(score_line.split()[-2]) > 60
    assert load_image(output_directory / "demo.jpg").ndim == 3
    assert run_cli(*shlex.split(command_line)[1:]) == 0
    assert "Segmented 0, already done 4" in capsys.readouterr().out


@pytest.mark.slow
def test_ridge_baseline_segments_a_locker():
    baseline = ridge_baseline.build_ridge_segmenter()
    (image, label_map), (query, query_label_map) = draw_scene(0, LOCKER), draw_scene(1, LOCKER)
    mask = baseline.segment(query, baseline.encode(image, label_map == LOCKER)).mask == 1
    assert compute_iou(mask, query_label_map == LOCKER) > 0.5


@pytest.mark.slow
def test_bfloat16_features_are_close_to_float32():
    pixels = resize_image(draw_scene(0, LOCKER)[0], 112)

    def extract_features(precision):
        network, params = pcnet_jax.load_network(image_size=112, precision=precision)
        return l2_normalize(network.embed(params, pixels).maps[-1])

    squared_distances = np.sum((extract_features("float32") - extract_features("bfloat16")) ** 2, axis=-1)
    # The mean is 1.4e-3 if the patch embedding and the keys' bias are computed in bfloat16.
    assert 0 < squared_distances.mean() < 5e-4
