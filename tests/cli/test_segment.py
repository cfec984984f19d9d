"""The `pcnet segment` command."""

import numpy as np
import pytest

from pcnet_jax.data.loading import load_dataset
from tests.helpers.common import (
    get_exit_results,
    load_image,
    make_noise_image,
    make_shapes_scene,
    read_error_line,
    run_cli,
    save_image,
    start_process,
    write_shapes_dataset,
)
from tests.helpers.results import read_csv_rows


@pytest.fixture
def run_segment(tiny_export, tmp_path):
    """Writes `examples/` and `queries/a.png` in `tmp_path`, and returns a function that runs the command."""
    support_directory = write_shapes_dataset(tmp_path / "examples", count=2)
    save_image(tmp_path / "queries" / "a.png", make_shapes_scene(4)[0])

    def run(*arguments, output_directory=tmp_path / "out"):
        flags = f"--model={tiny_export}", f"--support={support_directory}", f"--out={output_directory}"
        return run_cli("segment", *flags, *arguments)

    return run


def list_png_names(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.png"))


def test_outputs_equal_the_python_api_result(run_segment, tiny_segmenter, tmp_path):
    (tmp_path / "examples" / "classes.txt").write_text('background\n=1+1\nété, "b"\nc\nd', encoding="utf-8")
    assert run_segment(tmp_path / "queries", "--format=coco,labelme") == 0
    result = tiny_segmenter.segment(tmp_path / "queries" / "a.png", tiny_segmenter.encode(tmp_path / "examples"))
    output_directory = tmp_path / "out"
    assert result.mask.any()
    np.testing.assert_array_equal(load_image(output_directory / "masks" / "a.png"), result.mask)
    assert load_image(output_directory / "overlays" / "a.jpg").shape == (60, 80, 3)
    assert (output_directory / "classes.txt").read_text(encoding="utf-8") == 'background\n=1+1\nété, "b"\nc\n'

    rows = read_csv_rows(output_directory)
    assert [(row["image"], row["class"]) for row in rows] == [("a.png", "'=1+1"), ("a.png", 'été, "b"'), ("a.png", "c")]
    assert [int(row["area"]) for row in rows] == [np.sum(result.mask == label) for label in (1, 2, 3)]
    assert [float(row["peak_score"]) for row in rows] == pytest.approx(result.probability.max(axis=(1, 2)), abs=0.03)

    instance_labels = sum(instance.mask * instance.label for instance in result.objects)
    for dataset_path in (output_directory / "coco.json", output_directory / "labelme"):
        dataset = load_dataset(dataset_path)
        assert dataset.classes == result.classes
        np.testing.assert_array_equal(dataset.samples[0].read()[1], instance_labels)


def test_unreadable_inputs_do_not_stop_the_run(run_segment, tmp_path, capsys):
    (tmp_path / "queries" / "0.jpg").write_bytes(b"broken")
    assert run_segment(tmp_path / "missing.jpg", tmp_path / "queries") == 1
    stderr = capsys.readouterr().err
    assert "0.jpg is not a whole" in stderr
    assert "missing.jpg does not exist" in stderr
    assert list_png_names(tmp_path / "out" / "masks") == ["a.png"]


def test_result_names_are_unique_within_and_across_runs(run_segment, tmp_path):
    for index, name in enumerate(["queries/a.jpg", "queries/x/b.png", "queries/y/b.png", "second_run/x/b.png"]):
        save_image(tmp_path / name, make_noise_image(index, (20 + index, 30)))
    assert run_segment(tmp_path / "queries") == 0
    assert run_segment(tmp_path / "second_run") == 0
    mask_directory = tmp_path / "out" / "masks"
    heights = {name: len(load_image(mask_directory / name)) for name in list_png_names(mask_directory)}
    assert heights == {"a.png.png": 60, "a.jpg.png": 20, "x/b.png": 21, "y/b.png": 22, "x/b.png.png": 23}


def test_rerun_segments_only_new_and_outdated_images(run_segment, tmp_path, capsys):
    directory = tmp_path / "queries"

    def run_and_read_counts(*flags):
        assert run_segment(directory, *flags, output_directory=directory) == 0
        return capsys.readouterr().out.partition(", failed")[0]

    assert run_and_read_counts() == "Segmented 1, already done 0"
    save_image(directory / "b.png", make_noise_image(0))
    assert run_and_read_counts() == "Segmented 1, already done 1"
    save_image(directory / "b.png", make_noise_image(1))
    assert run_and_read_counts() == "Segmented 1, already done 1"
    assert run_and_read_counts("--threshold=0.4") == "Segmented 2, already done 0"
    save_image(tmp_path / "examples" / "images" / "00.png", make_noise_image(2, (60, 80)))
    assert run_and_read_counts("--threshold=0.4") == "Segmented 2, already done 0"
    (directory / "overlays" / "a.jpg").unlink()
    assert run_and_read_counts("--threshold=0.4") == "Segmented 1, already done 1"


def test_untracked_file_is_neither_overwritten_nor_used_as_a_correction(run_segment, tmp_path, capsys):
    untracked_path = save_image(tmp_path / "out" / "masks" / "a.png", np.eye(60, 80, dtype=np.uint8))
    untracked_content = untracked_path.read_bytes()
    for _ in range(2):
        assert run_segment(tmp_path / "queries") == 1
        assert "a.png: it was edited, or pcnet did not write it" in read_error_line(capsys)
    assert untracked_path.read_bytes() == untracked_content
    assert run_segment(tmp_path / "queries", output_directory=tmp_path / "examples") == 1
    assert (tmp_path / "examples" / "classes.txt").read_text().endswith("cyan")


def test_masks_among_the_inputs_are_not_segmented(run_segment, tmp_path):
    image, mask = make_shapes_scene(1)
    for name, pixels in {"b.jpg": image, "b.png": mask, "c.png": image, "c_mask.png": mask}.items():
        save_image(tmp_path / "queries" / name, pixels)
    assert run_segment(tmp_path / "queries", tmp_path / "examples") == 0
    assert list_png_names(tmp_path / "out" / "masks") == ["a.png", "b.png", "c.png", "images/00.png", "images/01.png"]


def test_saved_support_gives_the_same_results(run_segment, tmp_path):
    support_path = tmp_path / "support.safetensors"
    assert run_segment(tmp_path / "queries", f"--save_support={support_path}") == 0
    assert run_segment(tmp_path / "queries", f"--support={support_path}", output_directory=tmp_path / "second") == 0
    assert (tmp_path / "second" / "results.csv").read_bytes() == (tmp_path / "out" / "results.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("run_segment")
def test_commands_run_offline_without_the_modules_that_windows_lacks(tiny_export, shapes_dataset, tmp_path):
    commands = [
        ["segment", f"--support={tmp_path / 'examples'}", tmp_path / "queries"],
        ["evaluate", f"--data={shapes_dataset}", "--episodes=2"],
        ["diagnose", f"--data={shapes_dataset}", "--episodes=2"],
        ["demo"],
    ]
    process = start_process(
        *([*command, f"--model={tiny_export}", f"--out={tmp_path / command[0]}"] for command in commands),
        TEST_UNIMPORTABLE="array_record fcntl resource torch tensorflow tensorflow_datasets grain",
        HF_HUB_OFFLINE=1,
    )
    assert [result["status"] for result in get_exit_results(process)] == [0, 0, 0, 0]
    assert (tmp_path / "demo" / "demo.jpg").exists()
