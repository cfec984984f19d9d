"""Synthetic datasets, and functions that run the CLI and read its outputs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from pcnet_jax import cli
from pcnet_jax.recipes import load_recipe
from pcnet_jax.training.work_directory import export_run

ROOT = Path(__file__).parents[2]
TINY_RECIPE = ROOT / "tests" / "helpers" / "tiny_recipe.py"
CLASS_COLORS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230), "cyan": (30, 230, 230)}


def save_image(path, array, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = array if isinstance(array, Image.Image) else Image.fromarray(array)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def load_image(path):
    with Image.open(path) as image:
        return np.array(image)


def make_noise_image(seed, shape=(48, 64)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def make_disc_mask(shape=(48, 64), centre=(22, 30), radius=12):
    y, x = np.indices(shape)
    return (y - centre[0]) ** 2 + (x - centre[1]) ** 2 <= radius**2


def make_shapes_scene(index):
    """Returns an image of two colored discs on noise, and its label map, whose top rows have the ignore index."""
    rng = np.random.default_rng(index)
    image, labels = make_noise_image(index, (60, 80)) // 4, np.zeros((60, 80), np.uint8)
    for position, label in enumerate((index % 4 + 1, (index + 1 + index // 4 % 3) % 4 + 1)):
        inside = make_disc_mask(labels.shape, (rng.integers(22, 44), 20 + 40 * position), rng.integers(10, 16))
        image[inside], labels[inside] = list(CLASS_COLORS.values())[label - 1], label
    labels[: 1 + index % 5] = 255
    return image, labels


def write_shapes_dataset(directory, count=16):
    for index in range(count):
        image, labels = make_shapes_scene(index)
        save_image(directory / "images" / f"{index:02}.png", image)
        save_image(directory / "masks" / f"{index:02}.png", labels)
    (directory / "classes.txt").write_text("\n".join(["background", *CLASS_COLORS]))
    return directory


def run_cli(*arguments):
    return cli.main([str(argument) for argument in arguments])


def load_tiny_recipe(dataset_path, *overrides):
    return load_recipe(
        str(TINY_RECIPE), dict(override.split("=", 1) for override in (f"data.path={dataset_path}", *overrides))
    )


def build_train_arguments(dataset_path, work_directory, *overrides):
    flags = [f"--config.{override}" for override in (f"data.path={dataset_path}", *overrides)]
    return ["train", f"--config={TINY_RECIPE}", f"--workdir={work_directory}", *flags]


def run_train(dataset_path, work_directory, *overrides):
    return run_cli(*build_train_arguments(dataset_path, work_directory, *overrides))


def start_process(*commands, cwd=None, **environment):
    """Starts a subprocess that runs each of `commands` as `pcnet` arguments, in order."""
    command = [sys.executable, "-m", "tests.helpers.command_runner", json.dumps(commands, default=str)]
    environment = {name: str(value) for name, value in (os.environ | {"PYTHONPATH": ROOT} | environment).items()}
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def get_exit_results(process):
    """Waits for `process`, and returns each command's `status`, `out` and `errors`."""
    try:
        stdout = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return [json.loads(line) for line in stdout.splitlines() if line.startswith("{")]


def flatten_params(params):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])


def read_final_params(work_directory):
    return flatten_params(export_run(work_directory, prefer_best=False).params)


def read_metrics(work_directory):
    return [json.loads(line) for line in (work_directory / "metrics.jsonl").read_text().splitlines()]


def compute_relative_error(actual, reference):
    actual, reference = np.asarray(actual, np.float64), np.asarray(reference, np.float64)
    assert actual.shape == reference.shape
    return np.abs(actual - reference).max() / np.abs(reference).max()


def compute_iou(a, b):
    return np.sum(a & b) / np.sum(a | b)


def read_error_line(capsys):
    """Returns the last line of stderr, after checking that it is an error message without a traceback."""
    errors = capsys.readouterr().err
    assert "Traceback" not in errors
    assert errors.strip().splitlines()[-1].startswith("pcnet: error: ")
    return errors.strip().splitlines()[-1]
