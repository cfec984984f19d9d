"""Opens the files in tests/formats, which earlier releases wrote. They never change, and must always load."""

import contextlib
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest

from pcnet_jax import Segmenter
from pcnet_jax.app import startup
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.app.model_service import ModelService
from pcnet_jax.app.workspace import Workspace
from pcnet_jax.migrations import configs
from pcnet_jax.models.registry import MODELS, get_model_options
from pcnet_jax.recipes import base_config
from tests.helpers.common import (
    ROOT,
    make_shapes_scene,
    read_error_line,
    read_metrics,
    run_cli,
    run_train,
    write_shapes_dataset,
)
from tests.helpers.results import add_labelme_rectangle, assert_outputs_consistent, read_csv_rows

FORMATS = ROOT / "tests" / "formats"
V1 = FORMATS / "v1"
FINETUNE = (
    "image_size=56 inference_size=84 precision=float32 validation.episodes=4 train.log_every=2 train.batch_size=1"
)


def check_prediction(model):
    segmenter = Segmenter.load(model, precision="float32", backbone_weights=V1 / "export" / "backbone.safetensors")
    result = segmenter.segment(make_shapes_scene(4)[0], segmenter.encode(*make_shapes_scene(0)))
    np.testing.assert_allclose(result.probability[:, ::4, ::4], np.load(V1 / "probability.npy"), atol=1e-3)


def test_stored_export_reproduces_its_prediction():
    check_prediction(V1 / "export")


def test_stored_run_exports_and_resumes(shapes_dataset, tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    assert run_cli("export", f"--workdir={run}", f"--out={tmp_path / 'model'}") == 0
    check_prediction(tmp_path / "model")
    assert run_train("shapes", run, f"data.root={shapes_dataset.parent}", "train.steps=30") == 0
    assert [line["step"] for line in read_metrics(run)] == [10, 20, 30]


def test_stored_supervised_export_reproduces_its_prediction():
    weights = V1 / "export" / "backbone.safetensors"
    segmenter = Segmenter.load(V1 / "supervised", precision="float32", backbone_weights=weights)
    result = segmenter.segment(make_shapes_scene(4)[0], segmenter.recall())
    np.testing.assert_allclose(result.probability[:, ::4, ::4], np.load(V1 / "supervised.npy"), atol=1e-3)


def check_probability(segmenter, support, stored):
    probability = segmenter.segment(make_shapes_scene(4)[0], support).probability[:, ::4, ::4]
    # The head's iterative solver amplifies differences in rounding between machines up to this tolerance.
    np.testing.assert_allclose(probability, np.load(stored), atol=0.02)


@pytest.mark.parametrize("is_later_release", [False, True])
def test_fine_tuned_export_reproduces_its_prediction(is_later_release, simulate_later_release):
    if is_later_release:
        simulate_later_release()
    segmenter = Segmenter.load(V1 / "finetuned", precision="float32")
    check_probability(segmenter, segmenter.encode(*make_shapes_scene(0)), V1 / "finetuned.npy")


def test_version_1_support_reproduces_its_prediction():
    segmenter = Segmenter.load(precision="float32")
    check_probability(segmenter, segmenter.load_support(V1 / "support.safetensors"), V1 / "support.npy")


def test_adapted_and_calibrated_support_reproduces_its_prediction():
    segmenter = Segmenter.load(image_size=56, precision="float32")
    support = segmenter.load_support(FORMATS / "v2" / "support.safetensors")
    assert support.adapted
    assert (support.checks[1].examples, support.checks[1].negatives) == (3, 2)
    check_probability(segmenter, support, FORMATS / "v2" / "support.npy")


def run_fine_tuning(run, data, steps):
    settings = [*FINETUNE.split(), "data.path=shapes", f"data.root={data.parent}", f"train.steps={steps}"]
    return run_cli("train", "--config=finetune", f"--workdir={run}", *(f"--config.{setting}" for setting in settings))


def test_fine_tuning_run_resumes_after_defaults_change(shapes_dataset, tmp_path, simulate_later_release):
    run = shutil.copytree(V1 / "finetune_run", tmp_path / "run")
    simulate_later_release()
    assert run_fine_tuning(run, shapes_dataset, 6) == 0
    # The losses with which the release that wrote the run continued it.
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx([0.3142, 0.1592, 0.6553], rel=0.02)
    assert run_cli("export", f"--workdir={run}", f"--out={tmp_path / 'model'}") == 0
    identities = (Segmenter.load(model).model_fingerprint for model in (tmp_path / "model", V1 / "finetuned"))
    assert len(set(identities)) == 1, "the best step is still 4, so its saved supports must still load"


def test_finished_run_without_data_fingerprint_detects_newer_files(shapes_dataset, tmp_path, capsys):
    run = shutil.copytree(V1 / "finetune_run", tmp_path / "run", copy_function=shutil.copy)
    assert run_fine_tuning(run, shapes_dataset, 4) == 0
    os.utime(run / "run.json", (1e9, 1e9))
    assert run_fine_tuning(run, write_shapes_dataset(tmp_path / "shapes", 17), 4) == 1
    assert "have changed" in read_error_line(capsys)


def test_migration_fills_every_model_option_and_tiling_key():
    for name, model in MODELS.items():
        stored = configs.migrate_config({part: {"name": name, "options": {}} for part in ("model", "backbone")})
        assert stored["model"]["options"].keys() == get_model_options(model()).keys()
        assert stored["tiling"].keys() == set(base_config().tiling)


def test_new_export_needs_no_migration(tiny_export):
    config = json.loads((tiny_export / "model.json").read_text())["config"]
    assert configs.migrate_config(config) == config


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("v*/project")), ids=lambda path: path.parent.name)
def test_moved_results_directory_resumes(stored, tiny_export, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "project"))
    results_directory = tmp_path / "project" / "results"
    segment = [
        "segment",
        f"--model={tiny_export}",
        f"--support={write_shapes_dataset(tmp_path / 'examples', 1)}",
        f"--out={results_directory}",
    ]
    corrected = add_labelme_rectangle(results_directory / "labelme" / "a.json", "green")
    (results_directory / "labelme" / "b.json").unlink()
    assert run_cli(*segment, "--format=labelme", "photos") == 0
    np.testing.assert_array_equal(assert_outputs_consistent(results_directory)["a"], corrected)
    assert {row["image"]: row["source"] for row in read_csv_rows(results_directory)} == {
        "a.png": "reviewed",
        "b.png": "model",
        "c.png": "model",
    }
    assert sorted(path.name for path in results_directory.glob("labelme/*.json")) == ["a.json", "c.json"]


def test_app_labels_load_completely(tmp_path):
    project = shutil.copytree(FORMATS / "v3" / "project", tmp_path / "project")
    image_paths = startup.find_images_by_name(project / "photos")
    with contextlib.closing(LabelStore(project / "photos-labels", image_paths)) as store:
        workspace = Workspace(list(image_paths), store, ModelService(list(image_paths.values()), None, None))
        image_annotations = [workspace.open_image(index, 50).annotations for index in range(3)]
    assert store.classes == {"red": "#00e5ff", "dent": "#ffd600"}
    assert [
        (annotations.state, [(x.name, x.area, x.bounds[:2]) for x in annotations.instances])
        for annotations in image_annotations
    ] == [
        ("confirmed", [("red", 129, (24, 14)), ("dent", 21, (28, 48))]),
        ("confirmed", []),
        ("draft", [("dent", 21, (8, 8))]),
    ]


def test_version_1_results_are_kept_beside_new_results(tiny_export, tmp_path):
    results_directory = shutil.copytree(V1 / "project" / "results", tmp_path / "results")
    before, examples = read_csv_rows(results_directory), write_shapes_dataset(tmp_path / "examples", 1)
    assert (
        run_cli("segment", f"--model={tiny_export}", f"--support={examples}", f"--out={results_directory}", examples)
        == 0
    )
    assert read_csv_rows(results_directory)[:6] == [
        row | {"source": "earlier release", "count": mock.ANY} for row in before
    ]
    assert len(assert_outputs_consistent(results_directory)) == 4
