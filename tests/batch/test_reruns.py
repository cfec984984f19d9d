"""Reruns of `pcnet segment` after the user has changed the inputs, the support set or the results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pcnet_jax import PcnetError
from pcnet_jax.data.loading import load_support_dataset
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from pcnet_jax.training.dataset_splits import load_datasets
from tests.helpers.common import (
    get_exit_results,
    load_image,
    load_tiny_recipe,
    make_shapes_scene,
    read_error_line,
    run_cli,
    save_image,
    start_process,
    write_shapes_dataset,
)
from tests.helpers.results import add_labelme_rectangle, assert_outputs_consistent, rasterize_coco, read_csv_rows

RESULTS = Path("results")


@pytest.fixture
def run_segment(tiny_export, tmp_path, monkeypatch):
    """Enters a project whose images a, b and c are segmented, and returns a function that reruns the command."""
    write_shapes_dataset(tmp_path / "project" / "examples", count=1)
    monkeypatch.chdir(tmp_path / "project")
    for name, scene_index in {"a": 4, "b": 8, "c": 12}.items():
        save_image(Path("images", f"{name}.png"), make_shapes_scene(scene_index)[0])

    def run(*arguments, inputs="images"):
        return run_cli(
            "segment", f"--model={tiny_export}", "--support=examples", f"--out={RESULTS}", *arguments, inputs
        )

    assert run("--format=coco,labelme") == 0
    return run


def read_output_files():
    return {path: path.read_bytes() for path in RESULTS.rglob("[!.]*") if path.is_file()}


def rename_classes(*names):
    Path("examples/classes.txt").write_text("\n".join(["background", *names]))


def test_correction_reaches_every_output_and_removed_labelme_file_stays_removed(run_segment):
    corrected_mask = add_labelme_rectangle(RESULTS / "labelme" / "a.json", "scratch")
    corrected_content = (RESULTS / "labelme" / "a.json").read_bytes()
    previous_overlay = load_image(RESULTS / "overlays" / "a.jpg")
    (RESULTS / "labelme" / "b.json").unlink()
    for threshold in (0.3, 0.3, 0.6):
        assert run_segment("--format=coco,labelme", f"--threshold={threshold}") == 0
        np.testing.assert_array_equal(assert_outputs_consistent(RESULTS)["a"], corrected_mask)
        assert sorted(path.name for path in RESULTS.glob("labelme/*.json")) == ["a.json", "c.json"]
    assert (RESULTS / "labelme" / "a.json").read_bytes() == corrected_content
    overlay_difference = load_image(RESULTS / "overlays" / "a.jpg") - np.int32(previous_overlay)
    assert np.abs(overlay_difference[3:9, 2:12]).max() > 50
    sources = {row["image"]: row["source"] for row in read_csv_rows(RESULTS)}
    assert sources == {"a.png": "reviewed", "b.png": "model", "c.png": "model"}
    assert run_segment("--restore_removed") == 0
    assert (RESULTS / "labelme" / "b.json").exists()


def test_mask_saved_as_rgb_is_a_correction(run_segment):
    with Image.open(RESULTS / "masks" / "a.png") as mask:
        rgb_mask = np.zeros_like(mask.convert("RGB"))
    rgb_mask[:9, :7] = 0, 128, 0
    save_image(RESULTS / "masks" / "a.png", rgb_mask)
    assert run_segment() == 0
    areas = [(row["class"], row["area"]) for row in read_csv_rows(RESULTS) if row["image"] == "a.png"]
    assert areas == [("red", "0"), ("green", "63")]
    _, coco_mask = rasterize_coco(RESULTS)[0]
    assert np.sum(coco_mask == "green") == 63


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [(lambda text: text[:50], "not valid JSON"), (lambda text: text.replace('Height": 60', 'Height": 50'), "80 × 50")],
    ids=["truncated", "wrong_height"],
)
def test_invalid_correction_fails_only_its_image(run_segment, capsys, corrupt, expected_message):
    path = RESULTS / "labelme" / "a.json"
    corrupted_text = corrupt(path.read_text())
    path.write_text(corrupted_text)
    assert run_segment() == 1
    assert expected_message in read_error_line(capsys)
    assert {row["image"] for row in read_csv_rows(RESULTS)} == {"b.png", "c.png"}
    assert path.read_text() == corrupted_text


@pytest.mark.parametrize("dataset_path", ["results/labelme", "results/coco.json"])
def test_only_reviewed_results_are_used_for_training_or_support(run_segment, dataset_path):
    def list_training_names(*overrides):
        dataset = load_datasets(load_tiny_recipe(dataset_path, *overrides).data, PromptMaskGenerator())[0]
        return [Path(sample.name).name for sample in dataset.samples]

    with pytest.raises(PcnetError, match="nobody has reviewed"):
        list_training_names()
    assert len(load_support_dataset(dataset_path).samples) == 3

    add_labelme_rectangle(RESULTS / "labelme" / "a.json", "red")
    accepted_path, resaved_path = RESULTS / "labelme" / "b.json", RESULTS / "labelme" / "c.json"
    accepted_path.write_text(json.dumps(json.loads(accepted_path.read_text()) | {"flags": {"reviewed": True}}))
    resaved_path.write_bytes(resaved_path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_segment() == 0
    assert list_training_names() == ["a", "b"]
    assert [Path(sample.name).name for sample in load_support_dataset(dataset_path).samples] == ["a", "b"]
    assert list_training_names("data.unreviewed=true") == ["a", "b", "c"]


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_moved_or_copied_project_is_up_to_date(run_segment, tmp_path, monkeypatch, capsys, relocate):
    previous_files = read_output_files()
    monkeypatch.chdir(relocate(tmp_path / "project", tmp_path / "nested" / "project"))
    assert run_segment("--format=coco,labelme") == 0
    assert "Segmented 0, already done 3" in capsys.readouterr().out
    assert read_output_files() == previous_files
    assert str(tmp_path) not in (RESULTS / ".pcnet-journal").read_text()


def test_results_are_renamed_with_their_images(run_segment, capsys):
    corrected_mask = add_labelme_rectangle(RESULTS / "labelme" / "a.json", "red")
    assert run_segment() == 0
    previous_masks = assert_outputs_consistent(RESULTS)
    for source, target in (("a", "temporary"), ("b", "a"), ("temporary", "b"), ("c", "d")):
        Path(f"images/{source}.png").rename(f"images/{target}.png")
    Path("images").rename("renamed")
    assert run_segment(inputs="renamed") == 0
    assert "Segmented 0, already done 3" in capsys.readouterr().out.splitlines()[-2]
    expected_masks = {"a": previous_masks["b"], "b": corrected_mask, "d": previous_masks["c"]}
    np.testing.assert_equal(assert_outputs_consistent(RESULTS), expected_masks)
    assert json.loads((RESULTS / "labelme" / "b.json").read_text())["imagePath"] == "../../renamed/b.png"


def test_new_support_set_without_the_previous_inputs_is_rejected_before_any_change(run_segment, capsys):
    previous_files = read_output_files()
    save_image(Path("new_images/d.png"), make_shapes_scene(1)[0])
    rename_classes("bolt", "nut")
    assert run_segment(inputs="new_images") == 1
    assert "add those images to the inputs" in read_error_line(capsys)
    assert read_output_files() == previous_files
    assert run_segment("new_images") == 0
    expected_rows = {(f"{name}.png", class_name) for name in "abcd" for class_name in ("bolt", "nut")}
    assert {(row["image"], row["class"]) for row in read_csv_rows(RESULTS)} == expected_rows
    assert_outputs_consistent(RESULTS)


def test_outdated_result_of_a_missing_image_is_archived_with_its_class_list(run_segment):
    mask_content = (RESULTS / "masks" / "a.png").read_bytes()
    Path("images/a.png").unlink()
    assert run_segment() == 0
    assert sorted(assert_outputs_consistent(RESULTS)) == ["a", "b", "c"]
    rename_classes("bolt", "nut")
    assert run_segment() == 0
    assert sorted(assert_outputs_consistent(RESULTS)) == ["b", "c"]
    assert (RESULTS / "set-aside/1/masks/a.png").read_bytes() == mask_content
    assert (RESULTS / "set-aside/1/classes.txt").read_text() == "background\nred\ngreen\n"


def test_edited_table_stops_the_run_before_any_change(run_segment, capsys):
    (RESULTS / "results.csv").write_text("my notes")
    previous_files = read_output_files()
    assert run_segment("--threshold=0.3") == 1
    assert "results.csv: it was edited" in read_error_line(capsys)
    assert read_output_files() == previous_files


@pytest.mark.slow
@pytest.mark.usefixtures("run_segment")
def test_full_disk_stops_the_run_with_one_error_line(tiny_export):
    for index in range(30):
        save_image(Path(f"large/{index}.png"), np.kron(make_shapes_scene(index)[0], np.ones((9, 9, 1), np.uint8)))
    command = ["segment", f"--model={tiny_export}", "--support=examples", "--out=new", "large"]
    (result,) = get_exit_results(start_process(command, cwd=Path.cwd(), TEST_MAX_FILE_BYTES=20_000))
    error_lines = [line for line in result["errors"].splitlines() if "error" in line.lower()]
    assert len(error_lines) == 1, result["errors"]
    assert error_lines[0].startswith(f"pcnet: error: Could not write to {Path.cwd() / 'new'}")
    assert result["status"] == 1
    assert len(list(Path("new").glob("masks/*"))) < 4
    assert run_cli(*command) == 0
    assert len(assert_outputs_consistent(Path("new"))) == 30
