"""Pins the fingerprints in users' files. If one changes, saved supports are refused or finished work is repeated.

The expected values are in `tests/formats/COMMIT`, which that commit wrote.
"""

import contextlib
import hashlib
import json
import shutil

import pytest

from pcnet_jax import Segmenter
from pcnet_jax.app import startup
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.data import folds
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import fingerprints
from tests.helpers.common import ROOT, read_metrics, run_cli, run_train
from tests.helpers.results import add_labelme_rectangle

FORMATS = ROOT / "tests" / "formats"
TINY_MODEL = FORMATS / "v1" / "export"
TINY_MODEL_FLAGS = (f"--model={TINY_MODEL}", "--precision=float32")
COMMITS = ("60d147e", "ea8d5e1")


@pytest.fixture
def open_project(tmp_path, monkeypatch):
    def copy_and_enter(commit):
        project = shutil.copytree(FORMATS / commit / "project", tmp_path / "project")
        monkeypatch.chdir(project)
        return project

    return copy_and_enter


def read_masks(results_directory):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in results_directory.glob("masks/*")}


@pytest.mark.parametrize(
    ("parts", "serialization"),
    [
        ((b"bytes", "text"), b"bytes'text'"),
        ((448, 3, 2), b"448,3,2"),
        (([(1, "red")], {"zoom": True}, None, 0.5), b"[(1, 'red')]{'zoom': True}None0.5"),
    ],
)
def test_stored_fingerprint_serialization_is_frozen(parts, serialization):
    assert fingerprints.compute_stored_fingerprint(*parts) == hashlib.sha256(serialization).hexdigest()[:32]


@pytest.mark.parametrize("commit", COMMITS)
def test_results_of_an_adapted_support_rerun_with_nothing_to_do(commit, open_project, capsys):
    """The journal's `settings` covers the model, the examples, the negatives and the adaptation config."""
    results_directory = open_project(commit) / "results"
    stored_masks = read_masks(results_directory)
    flags = ("--support=examples", "--negatives=negatives", "--image_size=56", "--precision=float32")
    assert run_cli("segment", *flags, "--format=coco,labelme,yolo", "--out=results", "images") == 0
    assert "Segmented 0, already done 2," in "".join(capsys.readouterr())
    assert len(stored_masks) == 2
    assert read_masks(results_directory) == stored_masks


@pytest.mark.parametrize("support", ["examples", "support.safetensors"])
def test_results_rerun_with_nothing_to_do_from_examples_or_saved_support(support, open_project, capsys):
    open_project("60d147e")
    assert run_cli("segment", *TINY_MODEL_FLAGS, f"--support={support}", "--out=results_tiny", "images") == 0
    assert "Segmented 0, already done 2," in "".join(capsys.readouterr())


def test_correction_fingerprints_are_pinned(open_project):
    results_directory = open_project("60d147e") / "results_tiny"
    arguments = ("segment", *TINY_MODEL_FLAGS, "--support=examples", "--format=labelme", "--out=results_tiny", "images")
    assert run_cli(*arguments) == 0
    label_file = results_directory / "labelme" / "a.json"
    document = {"shapes": [], "imagePath": "../../images/a.png", "imageHeight": 60, "imageWidth": 80}
    label_file.write_text(json.dumps(document))
    add_labelme_rectangle(label_file, "red")
    assert run_cli(*arguments) == 0
    entries = map(json.loads, (results_directory / ".pcnet-journal").read_text().splitlines())
    record = [entry for entry in entries if entry.get("name") == "a"][-1]
    assert (record["correction"], record["edit"], record["settings"]) == (
        "labelme",
        "bb79f9fe255937ffaf4fca3975f2c0be",
        "15d6408c847b146d3e240776d49d39e9",
    )


def test_saved_support_keeps_its_image_size_and_colors():
    segmenter = Segmenter.load(TINY_MODEL, precision="float32")
    support = segmenter.load_support(FORMATS / "ea8d5e1" / "project" / "support.safetensors")
    assert (support.image_size, dict(support.colours)) == (64, {"red": "#00e5ff"})
    assert support.model_fingerprint == segmenter.model_fingerprint


@pytest.mark.parametrize(
    ("commit", "expected"),
    [("60d147e", "6eddf0794c893b1284cfb92f7f11419d"), ("ea8d5e1", "3961a8eb4dc05cce4f4674de97ff65f9")],
)
def test_export_fingerprint_is_pinned(commit, expected):
    segmenter = Segmenter.load(FORMATS / commit / "export", backbone_weights=TINY_MODEL / "backbone.safetensors")
    assert segmenter.model_fingerprint == expected


def test_work_directory_resumes_with_its_data_fingerprint_and_tiling_overrides(shapes_dataset, tmp_path):
    work_directory = shutil.copytree(FORMATS / "60d147e" / "run", tmp_path / "run")
    stored_fingerprints = json.loads((work_directory / "run.json").read_text())["data"]
    overrides = (
        f"data.root={shapes_dataset.parent}",
        "train.steps=30",
        "tiling.small_object_size=12",
        "tiling.close_up_max_objects=2",
    )
    assert run_train("shapes", work_directory, *overrides) == 0
    assert json.loads((work_directory / "run.json").read_text())["data"] == stored_fingerprints
    # The losses with which that commit continued the run.
    assert [line["loss"] for line in read_metrics(work_directory)] == pytest.approx([0.5936, 0.3581, 0.2927], rel=0.02)


def test_labels_stay_attached_by_image_content_hash(open_project):
    project = open_project("ea8d5e1")
    shutil.copy(project / "negatives" / "n.png", project / "images" / "renamed.png")  # the image of the detached label
    with contextlib.closing(LabelStore(project / "labels", startup.find_images_by_name(project / "images"))) as store:
        assert {name: entry.state for name, entry in store.entries.items()} == dict.fromkeys(
            ["a", "b", "renamed"], "confirmed"
        )
        assert store.export_settings == {"formats": ["coco"], "pixel_size": "0.05mm"}


def test_train_test_split_hashes_the_quoted_sample_name(shapes_dataset):
    dataset = load_dataset(str(shapes_dataset))
    names = [sample.name for sample in dataset.samples]
    expected = [name for name in names if int(hashlib.sha256(f"'{name}'".encode()).hexdigest()[:32], 16) % 3 == 0]
    assert [sample.name for sample in folds.select_split(dataset, "test").samples] == expected
