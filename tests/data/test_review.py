"""Unreviewed predictions in a results directory are not used as ground truth."""

import shutil
from pathlib import Path

import pytest

from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.data import review
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from tests.helpers.common import make_shapes_scene, read_error_line, run_cli, save_image
from tests.helpers.results import add_labelme_rectangle, read_csv_rows


@pytest.fixture
def run_job(tmp_path, tiny_segmenter, monkeypatch):
    """Segments four images into `out/`, and returns a function that reruns the job."""
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate("abcd", start=1):
        save_image(Path(f"in/{name}.png"), make_shapes_scene(4 * index)[0])
    job = BatchJob(
        tiny_segmenter,
        tiny_segmenter.encode(*make_shapes_scene(0), classes={1: "red", 2: "green"}),
        Path("out"),
        ["labelme", "coco", "yolo"],
    )
    job.run([Path("in")])
    return lambda: job.run([Path("in")])


def resave_in_x_anylabeling(name, checked):
    path = Path(f"out/labelme/{name}.json")
    document = files.read_json(path)
    shapes = [shape | {"score": None, "difficult": False} for shape in reversed(document["shapes"])]
    files.write_json(path, document | {"version": "3.3.0", "checked": checked, "shapes": shapes})


def test_only_accepted_or_edited_files_count_as_reviewed(run_job):
    for name in "ab":
        add_labelme_rectangle(Path(f"out/labelme/{name}.json"), "red")
    for name, checked in zip("abcd", ["failed", False, True, False], strict=True):
        resave_in_x_anylabeling(name, checked)

    def list_reviewed(path):
        return [Path(sample.name).name for sample in review.select_reviewed(load_dataset(path)).samples]

    assert list_reviewed("out/labelme") == ["b", "c"]
    assert run_job()[:4] == (0, 4, 2, [])
    assert {row["image"] for row in read_csv_rows(Path("out")) if row["source"] == "reviewed"} == {"b.png", "c.png"}
    for path in ("out/labelme", "out/coco.json", "out/yolo", "out/yolo/data.yaml"):
        assert sorted(list_reviewed(path)) == ["b", "c"]
    shutil.copytree("out/labelme", "copy/labelme")
    assert [sample.name for sample in load_dataset("copy/labelme").samples] == ["b", "c", "d"]


@pytest.mark.parametrize("command", ["evaluate", "diagnose"])
def test_unreviewed_predictions_are_rejected_as_ground_truth_by_default(run_job, tiny_export, capsys, command):
    arguments = command, f"--model={tiny_export}", "--data=out/yolo", "--out=scores", "--episodes=2"
    assert run_cli(*arguments) == 1
    assert "nobody has reviewed" in read_error_line(capsys)
    assert run_cli(*arguments, "--unreviewed") == 0
