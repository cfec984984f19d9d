import json
import shlex

import numpy as np
import pytest

from tests.helpers.common import compute_iou, load_image, make_shapes_scene, run_cli, save_image


def write_red_dataset(directory, red_label, scene_indices):
    """Writes shapes scenes in which only the red class is labelled."""
    for index in scene_indices:
        image, labels = make_shapes_scene(index)
        mask = np.select([labels == 1, labels == 255], [red_label, 255])
        save_image(directory / "images" / f"{index:02}.png", image)
        save_image(directory / "masks" / f"{index:02}.png", np.uint8(mask))
    (directory / "classes.txt").write_text("background\n" + "unused\n" * (red_label - 1) + "red\n")
    return directory


@pytest.fixture
def dataset_directory(tmp_path):
    """Half of the images contain red, as label 1. The directory's name needs shell quoting."""
    return write_red_dataset(tmp_path / "it's $data", 1, range(1, 25))


@pytest.fixture
def support_directory(tmp_path):
    """One image, with red as label 2. The directory's name needs shell quoting."""
    return write_red_dataset(tmp_path / "my examples", 2, [0])


def test_printed_commands_reproduce_their_gains(tiny_export, dataset_directory, support_directory, tmp_path, capsys):
    baseline_flags = f"--model={tiny_export}", f"--support={support_directory}", "--threshold=0.02", "--no-zoom"
    diagnosis_directory = tmp_path / "the diagnosis"
    assert run_cli("diagnose", *baseline_flags, f"--data={dataset_directory}", f"--out={diagnosis_directory}") == 0
    stdout = capsys.readouterr().out
    tuning = json.loads((diagnosis_directory / "diagnosis.json").read_text())["cures"]
    held_out_names = tuning["photos"]
    image_paths = [dataset_directory / "images" / f"{name}.png" for name in held_out_names]

    def read_masks(directory):
        return np.array([load_image(directory / "masks" / f"{name}.png") for name in held_out_names])

    def measure_iou(output_directory, flags):
        assert run_cli("segment", *flags, f"--out={output_directory}", *image_paths) == 0
        predicted, truth = read_masks(output_directory), read_masks(dataset_directory)
        return 100 * compute_iou((predicted == 2) & (truth != 255), truth == 1)

    assert tuning["miou"] == pytest.approx(measure_iou(tmp_path / "baseline", baseline_flags))
    assert len(tuning["tried"]) == 5
    for index, candidate in enumerate(tuning["tried"]):
        assert candidate["command"] in stdout
        _, _, added_image_names = candidate["cure"].partition("(")
        assert not any(name in added_image_names for name in held_out_names)
        _program, _command, *flags, _output_flag, _inputs = shlex.split(candidate["command"])
        assert measure_iou(tmp_path / str(index), flags) - tuning["miou"] == pytest.approx(candidate["gain"])
    assert tuning["tried"][0]["helps"]


def test_interrupted_tuning_preserves_the_report(
    tiny_export, dataset_directory, support_directory, tmp_path, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    flags = f"--model={tiny_export}", f"--support={support_directory}", f"--data={dataset_directory}", "--no-zoom"
    assert run_cli("diagnose", *flags, "--no-cures", f"--out={tmp_path / 'untuned'}") == 0
    monkeypatch.setattr("pcnet_jax.diagnosis.tuning.tune_fixed_support", raise_interrupt)
    assert run_cli("diagnose", *flags, f"--out={tmp_path / 'interrupted'}") == 130
    for name in ("diagnosis.json", "diagnosis.html"):
        assert (tmp_path / "interrupted" / name).read_bytes() == (tmp_path / "untuned" / name).read_bytes()
