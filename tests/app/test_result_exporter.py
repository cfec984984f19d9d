"""Exported results agree with the app's labels."""

import json
import os
import time

import numpy as np
import pytest

from pcnet_jax.app.history import ClassCommand
from pcnet_jax.app.result_exporter import ResultExporter
from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from tests.helpers.common import load_image, make_shapes_scene, save_image
from tests.helpers.results import add_labelme_rectangle, read_csv_rows
from tests.helpers.videos import write_video
from tests.helpers.workspaces import (
    confirm_red_instance,
    create_workspace,
    edit_image,
)


@pytest.fixture
def exporter(tmp_path, tiny_segmenter):
    """An exporter of four images. Image 00 has a `core` instance that a `red` instance fully occludes."""
    for index in range(4):
        save_image(tmp_path / "images" / f"{index:02}.png", make_shapes_scene(index)[0])
    write_video(tmp_path / "images" / "clip.mp4")
    workspace = create_workspace(tmp_path / "images", tmp_path / "labels", tiny_segmenter)
    workspace.change_class(ClassCommand("add", "core"))
    y, x = np.argwhere(make_shapes_scene(0)[1] == 1).mean(axis=0)
    edit_image(workspace, 0, "brush", name="core", points=((x, y),), radius=12)
    confirm_red_instance(workspace, 0)
    workspace.scheduler.start()
    exporter = ResultExporter(workspace, tmp_path / "images", tmp_path / "results")
    exporter.workspace = workspace
    yield exporter
    workspace.scheduler.close()


def export_results(exporter, formats=()):
    exporter.start(50, formats, "")
    while exporter.status.state == "running":
        time.sleep(0.02)
    return exporter.status


def read_objects(tmp_path, image_name):
    objects = read_csv_rows(tmp_path / "results", "objects.csv")
    return [(row["class"], int(row["area"])) for row in objects if row["image"] == image_name]


def test_export_keeps_occluded_instances_and_class_colors_and_skips_videos(exporter, tmp_path, tiny_segmenter):
    exporter.workspace.change_class(ClassCommand("colour", "red", "#0a14f0"))
    status = export_results(exporter, ["coco"])
    assert (status.state, status.done, status.total, status.failures) == ("finished", 4, 4, [])
    area = exporter.workspace.open_image(0, 50).annotations.instances[0].area
    assert read_objects(tmp_path, "00.png") == [("core", area), ("red", area)]
    assert {row["image"] for row in read_csv_rows(tmp_path / "results")} == {f"{index:02}.png" for index in range(4)}
    assert "#0a14f0" in (tmp_path / "results" / "index.html").read_text()
    blueness = load_image(tmp_path / "results" / "overlays" / "00.jpg") @ np.array([-1, -1, 1])
    assert np.sum(blueness[:, :38] > 100) > 50
    for support in (
        tiny_segmenter.load_support(tmp_path / "results" / "support.safetensors"),
        tiny_segmenter.encode(tmp_path / "labels"),
    ):
        assert support.colours["red"] == "#0a14f0"


def test_the_newer_of_a_label_and_an_edited_result_is_exported(exporter, tmp_path):
    export_results(exporter, ["labelme"])
    labelled = read_objects(tmp_path, "00.png")
    add_labelme_rectangle(edited := tmp_path / "results" / "labelme" / "00.json", "red")
    edited_content = edited.read_bytes()
    exporter.workspace.change_class(ClassCommand("rename", "core", "centre"))
    exporter.workspace.step_history("undo")
    assert "that you edited" in export_results(exporter).notices[0]
    assert read_objects(tmp_path, "00.png") == [*labelled, ("red", 60)]

    edit_image(exporter.workspace, 0, "confirm")
    assert "set-aside" in export_results(exporter).notices[0]
    assert read_objects(tmp_path, "00.png") == labelled
    assert (tmp_path / "results" / "set-aside" / "1" / "labelme" / "00.json").read_bytes() == edited_content


def test_results_of_other_inputs_are_moved_to_a_backup(exporter, tmp_path, tiny_segmenter, shapes_dataset):
    BatchJob(tiny_segmenter, tiny_segmenter.encode(shapes_dataset), tmp_path / "results", frame_step=6).run(
        [tmp_path / "images"]
    )
    assert export_results(exporter).state == "finished"
    assert len({row["image"] for row in read_csv_rows(tmp_path / "results")}) == 4
    assert (tmp_path / "results" / "set-aside" / "1" / "masks" / "clip" / "000000.png").exists()


@pytest.mark.parametrize("interruption", ["cancelled", "failed"])
def test_the_next_export_completes_the_formats_of_an_interrupted_one(exporter, tmp_path, monkeypatch, interruption):
    write = ResultStore.write

    def write_and_interrupt(results, rendering):
        write(results, rendering)
        if interruption == "failed":
            raise files.WriteError(tmp_path, "No space left on device")
        exporter.cancel()

    with monkeypatch.context() as patch:
        patch.setattr(ResultStore, "write", write_and_interrupt)
        assert export_results(exporter, ["coco", "labelme", "yolo"]).state == interruption
    results = tmp_path / "results"
    assert len(list(results.glob("masks/*"))) < 4
    assert export_results(exporter).state == "finished"
    assert len(json.loads((results / "coco.json").read_text())["images"]) == 4
    assert len(load_dataset(results / "yolo" / "data.yaml").samples) == len(list(results.glob("labelme/*.json"))) == 4

    os.remove(results / "coco.json")
    export_results(exporter)
    assert not (results / "coco.json").exists()
