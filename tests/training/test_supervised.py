"""Training a supervised model, and using its export in the other commands."""

import json
import shutil

import jax
import numpy as np
import pytest

from pcnet_jax import PcnetError, Segmenter
from pcnet_jax.inference import exports
from tests.helpers.common import (
    CLASS_COLORS,
    TINY_RECIPE,
    compute_iou,
    flatten_params,
    load_image,
    make_shapes_scene,
    read_error_line,
    read_metrics,
    run_cli,
    save_image,
    write_shapes_dataset,
)

SUPERVISED_RECIPE = TINY_RECIPE.with_name("tiny_supervised.py")


def train_supervised(data_path, workdir, *overrides):
    flags = [f"--config.{override}" for override in (f"data.path={data_path}", *overrides)]
    return run_cli("train", f"--config={SUPERVISED_RECIPE}", f"--workdir={workdir}", *flags)


def load_masks(directory):
    return np.array([load_image(path) for path in sorted(directory.glob("masks/*"))])


@pytest.fixture(scope="module")
def supervised_model(tmp_path_factory, shapes_dataset):
    """The export of a tiny PSPNet that was trained on `shapes`."""
    directory = tmp_path_factory.mktemp("supervised")
    assert train_supervised(shapes_dataset, directory / "run") == 0
    assert run_cli("export", f"--workdir={directory / 'run'}", f"--out={directory / 'model'}") == 0
    return directory / "model"


def test_model_segments_its_classes_without_a_support_set(supervised_model):
    segmenter = Segmenter.load(supervised_model)
    scenes = [make_shapes_scene(index) for index in range(100, 112)]
    results = list(segmenter.segment_all([image for image, _ in scenes], segmenter.recall()))
    assert results[0].classes == dict(enumerate(CLASS_COLORS, start=1))
    predictions = np.array([result.mask for result in results])
    ground_truth = np.array([labels for _, labels in scenes])
    assert min(compute_iou(predictions == label, ground_truth == label) for label in results[0].classes) > 0.6


@pytest.mark.slow
def test_segment_evaluate_and_diagnose_agree(supervised_model, shapes_dataset, tmp_path):
    assert run_cli("segment", f"--model={supervised_model}", f"--out={tmp_path}", shapes_dataset / "images") == 0
    predictions, ground_truth = load_masks(tmp_path), load_masks(shapes_dataset)
    expected_ious = {
        name: 100 * compute_iou((predictions == label) & (ground_truth != 255), ground_truth == label)
        for label, name in enumerate(CLASS_COLORS, start=1)
    }
    flags = f"--model={supervised_model}", f"--data={shapes_dataset}", f"--out={tmp_path}", "--images=all"
    assert run_cli("evaluate", *flags, "--classes=green,cyan") == run_cli("diagnose", *flags) == 0
    (scores,) = json.loads((tmp_path / "scores.json").read_text())["results"]
    assert scores["class_iou"] == pytest.approx({name: expected_ious[name] for name in ("green", "cyan")})
    diagnosis = json.loads((tmp_path / "diagnosis.json").read_text())
    assert diagnosis["miou"] == pytest.approx(np.mean(list(expected_ious.values())))


def test_evaluation_excludes_training_images(supervised_model, shapes_dataset, tmp_path, capsys):
    data_directory = write_shapes_dataset(tmp_path / "extended", count=20)
    for directory in (data_directory / "images", data_directory / "masks"):
        save_image(directory / "00_aug1.png", load_image(directory / "00.png")[::-1])
    flags = f"--model={supervised_model}", f"--out={tmp_path}"
    for command in ("evaluate", "diagnose"):
        assert run_cli(command, *flags, f"--data={data_directory}") == 0
    report = json.loads((tmp_path / "scores.json").read_text())
    assert [entry["image"] for entry in report["results"][0]["images"]] == ["16", "17", "18", "19"]
    assert len(report["left_out"]["training_images"]) == 17
    assert json.loads((tmp_path / "diagnosis.json").read_text())["cases"] == 4
    assert run_cli("evaluate", *flags, f"--data={shapes_dataset}") == 1
    assert "trained on every image" in read_error_line(capsys)


@pytest.mark.slow
def test_fine_tuning_with_treatments_matches_classes_by_name(supervised_model, shapes_dataset, tmp_path):
    data_directory = shutil.copytree(shapes_dataset, tmp_path / "data")
    (data_directory / "classes.txt").write_text("background\ngreen\nred\nblue\ncyan")
    overrides = f"init_from={supervised_model}", "train.steps=100", "optimizer.slow_rate=0"
    treatment_overrides = "treatments.category=1", "treatments.boundary=13"
    assert train_supervised(data_directory, tmp_path / "run", *overrides, *treatment_overrides) == 0
    first, last = read_metrics(tmp_path / "run")
    assert last["loss"] == pytest.approx(last["cross_entropy"] + last["category"] + 13 * last["boundary"])
    assert 0 < last["boundary"] < first["boundary"]

    assert run_cli("export", f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'model'}") == 0
    initial_params = exports.read_export(supervised_model).params
    final_params = exports.read_export(tmp_path / "model").params
    assert jax.tree.structure(initial_params) == jax.tree.structure(final_params)  # No superpixel branch is exported.
    assert np.array_equal(flatten_params(initial_params["layer3.0"]), flatten_params(final_params["layer3.0"]))
    segmenter = Segmenter.load(tmp_path / "model")
    image, labels = make_shapes_scene(100)
    assert compute_iou(segmenter.segment(image, segmenter.recall()).mask == 2, labels == 1) > 0.5


def test_encode_and_recall_reject_the_wrong_model_type(supervised_model, tiny_segmenter, shapes_dataset):
    with pytest.raises(PcnetError, match="takes no examples"):
        Segmenter.load(supervised_model).encode(shapes_dataset)
    with pytest.raises(PcnetError, match="needs examples"):
        tiny_segmenter.recall()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["validation.hold_out=classes"], "cannot validate on novel classes"),
        (["treatments.category=1", "train.accumulate=2"], "train.accumulate must be 0 or 1, got 2"),
        (["data.path={shapes},{shapes}"], "trains on one dataset"),
    ],
)
def test_few_shot_settings_are_rejected(shapes_dataset, tmp_path, capsys, overrides, message):
    assert (
        train_supervised(shapes_dataset, tmp_path, *(override.format(shapes=shapes_dataset) for override in overrides))
        == 1
    )
    assert message in read_error_line(capsys)
