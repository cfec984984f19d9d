"""Fine-tuning on the support set and calibration with negatives, with the default model on small synthetic images."""

import json

import numpy as np
import pytest

from pcnet_jax import PcnetError, Segmenter
from pcnet_jax.inference.adaptation import fine_tuning
from tests.helpers.common import (
    compute_iou,
    get_exit_results,
    make_disc_mask,
    make_noise_image,
    read_error_line,
    run_cli,
    save_image,
    start_process,
)

SHAPE = (112, 112)
CLI_OPTIONS = ["--image_size=112", "--no-zoom"]
RED, ORANGE = (230, 30, 30), (230, 110, 30)

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def make_scene(seed, colour=RED):
    """Returns an image of a disc, and a mask that extends 7 pixels beyond it, which only fine-tuning can learn."""
    centre = np.random.default_rng(seed).integers(30, 82, 2)
    image = make_noise_image(seed, SHAPE) // 4
    image[make_disc_mask(SHAPE, centre, 14)] = colour
    return image, make_disc_mask(SHAPE, centre, 14 + 7)


IMAGES, MASKS = zip(*map(make_scene, range(4)), strict=True)
QUERY, _ = make_scene(8)


def load_segmenter(**options):
    return Segmenter.load(image_size=112, zoom=False, **options)


def compute_mean_iou(segmenter, support):
    scenes = map(make_scene, (8, 9, 10))
    return np.mean([compute_iou(segmenter.segment(image, support).mask == 1, mask) for image, mask in scenes])


@pytest.fixture(scope="module")
def segmenter():
    return load_segmenter()


@pytest.fixture(scope="module")
def baseline_segmenter():
    return load_segmenter(adapt=False)


@pytest.fixture(scope="module")
def adapted_support(segmenter):
    return segmenter.encode(IMAGES, MASKS)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Changes to a directory with "examples", "test" and "negatives". Orange discs are hard negatives for red ones."""
    monkeypatch.chdir(tmp_path)
    for directory, seeds, colour in [
        ("examples", range(4), RED),
        ("test", range(20, 23), RED),
        ("test", range(23, 26), ORANGE),
    ]:
        for seed in seeds:
            image, mask = make_scene(seed, colour)
            save_image(tmp_path / directory / "images" / f"{seed}.png", image)
            save_image(tmp_path / directory / "masks" / f"{seed}.png", mask & (colour == RED))
    for seed in range(30, 35):
        image, _ = make_scene(seed, ORANGE)
        save_image(tmp_path / "negatives" / f"{seed}.png", image)


def test_adaptation_improves_iou(segmenter, adapted_support, baseline_segmenter):
    baseline_iou = compute_mean_iou(baseline_segmenter, baseline_segmenter.encode(IMAGES, MASKS))
    assert compute_mean_iou(segmenter, adapted_support) > baseline_iou + 0.05


@pytest.mark.slow
def test_adaptation_is_deterministic_and_independent_of_example_order(adapted_support):
    def get_presence_params(support):
        return [np.asarray(leaf) for leaf in support.scale_supports[0].adapted_params["head"]["presence"].values()]

    reversed_support = load_segmenter().encode(IMAGES[::-1], MASKS[::-1])
    np.testing.assert_equal(get_presence_params(reversed_support), get_presence_params(adapted_support))


@pytest.mark.slow
def test_head_with_a_lower_held_out_iou_is_discarded(baseline_segmenter, monkeypatch):
    train_step = fine_tuning._train_step

    def reverse_train_step(model, params, state, learning_rate, inputs):
        return train_step(model, params, state, -learning_rate, inputs)

    monkeypatch.setattr(fine_tuning, "_train_step", reverse_train_step)
    segmenter = load_segmenter()
    support = segmenter.encode(IMAGES, MASKS)
    assert not support.adapted
    expected = baseline_segmenter.segment(QUERY, baseline_segmenter.encode(IMAGES, MASKS)).probability
    np.testing.assert_array_equal(segmenter.segment(QUERY, support).probability, expected)


def test_duplicates_of_one_example_are_not_adapted_on(segmenter):
    assert not segmenter.encode([IMAGES[0]] * 3, [MASKS[0]] * 3).adapted


def test_saved_support_includes_the_adapted_head(segmenter, adapted_support, baseline_segmenter, tmp_path):
    path, other_segmenter = tmp_path / "support.safetensors", load_segmenter()
    adapted_support.save(path)
    result = other_segmenter.segment(QUERY, other_segmenter.load_support(path))
    np.testing.assert_array_equal(result.probability, segmenter.segment(QUERY, adapted_support).probability)
    with pytest.raises(PcnetError, match="omit --no-adapt"):
        baseline_segmenter.load_support(path)


@pytest.mark.slow
def test_adaptation_needs_no_training_packages_and_is_cached_between_runs(datasets, monkeypatch, tmp_path):
    command = ["segment", "--support=examples", *CLI_OPTIONS, "test/images"]
    process = start_process(
        [*command, "--out=first", "--save_support=support.safetensors"],
        cwd=tmp_path,
        TEST_UNIMPORTABLE="array_record tensorflow_datasets grain tensorboardX cachetools torch",
        JAX_DISABLE_MOST_OPTIMIZATIONS=False,
    )
    assert get_exit_results(process)[0]["status"] == 0
    assert load_segmenter().load_support("support.safetensors").adapted

    monkeypatch.setattr(fine_tuning, "fine_tune_head", None)
    assert run_cli(*command, "--out=second") == 0
    assert (tmp_path / "first" / "results.csv").read_text() == (tmp_path / "second" / "results.csv").read_text()


@pytest.mark.slow
def test_negatives_remove_false_positives_on_similar_objects(datasets, tmp_path, capsys):
    def evaluate_image_errors(*options):
        assert run_cli("evaluate", "--data=test", "--support=examples", "--out=scores", *CLI_OPTIONS, *options) == 0
        return json.loads((tmp_path / "scores" / "scores.json").read_text())["results"][0]["photo_errors"]

    assert evaluate_image_errors()["false_alarms"] > 0
    assert evaluate_image_errors("--negatives=negatives") == {"misses": 0, "shown": 3, "false_alarms": 0, "absent": 3}
    assert "expect false negatives on 0 of 4 images with it, and false positives on 0 of 5" in capsys.readouterr().err


def test_negatives_calibrate_the_threshold(baseline_segmenter):
    negatives = [make_scene(seed, ORANGE)[0] for seed in (30, 31)]
    (calibration,) = baseline_segmenter.encode(IMAGES[:2], MASKS[:2], negatives=negatives).checks.values()
    assert (calibration.examples, calibration.negatives) == (2, 2)
    assert calibration.offset != 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--support=examples", "--negatives=missing"], "does not exist"),
        (["--support=support.safetensors", "--negatives=negatives"], "--support must be a labelled directory"),
        (["--support=examples", "--negatives=empty"], "pass a directory of images"),
        (["--support=examples", "--negatives=examples/images"], "is one of the examples"),
    ],
)
def test_invalid_negatives_give_a_one_line_error(datasets, tmp_path, capsys, options, message):
    (tmp_path / "empty").mkdir()
    assert run_cli("segment", *options, *CLI_OPTIONS, "--out=out", "test/images") == 1
    assert message in read_error_line(capsys)
