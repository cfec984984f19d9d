"""Runs the main `pcnet` commands, each in a separate process, and checks their output."""

import dataclasses
import json
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pcnet_jax import Segmenter
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.data.synthetic.cabin import generate_cabin_scene
from tools.benchmark import pipelines
from tools.kill_and_resume import read_logged_steps

_QUERY_COUNT = 11  # More than one batch, and not a multiple of the batch size.
_APP_TIMEOUT_SECONDS = 300


def write_synthetic_dataset(directory: Path, image_count: int) -> Path:
    """Writes cabin scenes as JPEGs with PNG masks."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index in range(image_count):
        pixels, labels = generate_cabin_scene(index)
        Image.fromarray(pixels).save(directory / "images" / f"{index:04}.jpg", quality=90)
        Image.fromarray(labels.astype(np.uint8)).save(directory / "masks" / f"{index:04}.png")
    return directory


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _run_command(*arguments: object) -> None:
    command = [sys.executable, str(pipelines.MAIN_SCRIPT), *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True)
    _require(not completed.returncode, f"pcnet {arguments[0]} failed: {completed.stderr[-2000:]}")


def _post_json(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@dataclasses.dataclass
class Workflow:
    """Checks of the train, export, evaluate, segment and label commands, which must be called in that order.

    Each check returns a summary or raises an exception.

    Attributes:
        directory: where the inputs and outputs are written.
        overrides: the run's config values by dotted key, including `data.path`.
        log_every: the steps between log lines. The run has 10 × `log_every` steps, and saves a checkpoint every
            3 × `log_every`.
        seconds_per_step: the resumed run's time per step between two checkpoints, which `resume_training` sets.
    """

    directory: Path
    overrides: dict[str, str]
    log_every: int
    seconds_per_step: float = float("nan")

    def __post_init__(self) -> None:
        self._workdir, self._model_path = self.directory / "run", self.directory / "model"
        multiples = {"train.log_every": 1, "train.checkpoint_every": 3, "train.steps": 10, "validation.every": 10}
        schedule = {key: str(multiple * self.log_every) for key, multiple in multiples.items()}
        self._train_command = pipelines.build_train_command(self.overrides | schedule, self._workdir)
        self._losses_before_kill: dict[int, float] = {}
        self._write_inputs()

    def _write_inputs(self) -> None:
        """Copies one support image with its mask, and `_QUERY_COUNT` query images, from the dataset."""
        example, *queries = load_dataset(self.overrides["data.path"]).samples[: 1 + _QUERY_COUNT]
        pixels, labels = example.read()
        mask = labels == max(example.class_areas, key=lambda label: example.class_areas[label])
        arrays = {"example/images/example.png": pixels, "example/masks/example.png": mask}
        for index, sample in enumerate(queries):
            arrays[f"queries/{index:02}.jpg"], _ = sample.read()
        for name, array in arrays.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(self.directory / name)

    def _read_losses(self) -> dict[int, float]:
        records = map(json.loads, (self._workdir / "metrics.jsonl").read_text().split("\n")[:-1])
        return {record["step"]: record["loss"] for record in records}

    def kill_training(self) -> str:
        """Starts training, and kills it once it has logged steps beyond a complete checkpoint."""
        with pipelines.start_training(self._train_command) as process:
            pipelines.wait_for_step(process, self._workdir, 4 * self.log_every)
            while process.poll() is None and not any(self._workdir.glob("checkpoints/*[0-9]/commit_success.txt")):
                time.sleep(0.01)
        self._losses_before_kill = self._read_losses()
        last_step = max(self._losses_before_kill)
        _require(last_step < 9 * self.log_every, f"the run reached step {last_step} before it could be killed")
        return f"killed after step {last_step}"

    def resume_training(self) -> str:
        """Finishes the killed run, and checks that it repeats the lost steps' losses and that the loss decreases."""
        # Only the resumed run's steps may be timed, so the log must not yet contain the first of them.
        first_step = max(self._losses_before_kill) + self.log_every
        last_step = max(9 * self.log_every, first_step + self.log_every)
        self.seconds_per_step = pipelines.time_train_command(self._train_command, self._workdir, first_step, last_step)

        logged_steps = read_logged_steps(self._workdir)
        expected_steps = [self.log_every * count for count in range(1, 11)]
        _require(logged_steps == expected_steps, f"the log has steps {logged_steps}, expected {expected_steps}")
        _require(any(self._workdir.glob("tensorboard/events*.[1-9]*")), "the rerun did not start from a checkpoint")
        losses = self._read_losses()
        difference = max(abs(losses[step] / loss - 1) for step, loss in self._losses_before_kill.items())
        _require(difference < 0.02, f"the repeated steps' losses differ by {difference:.1%}")
        first_loss, last_loss = losses[expected_steps[0]], np.mean([losses[step] for step in expected_steps[5:]])
        _require(last_loss < first_loss, f"the loss rose from {first_loss:.3f} to {last_loss:.3f}")
        return f"loss {first_loss:.3f} to {last_loss:.3f}; repeated steps within {difference:.2%}"

    def export_model(self) -> str:
        _run_command("export", f"--workdir={self._workdir}", f"--out={self._model_path}")
        return f"step {json.loads((self._model_path / 'model.json').read_text())['step']}"

    def evaluate_model(self) -> str:
        output_directory = self.directory / "scores"
        flags = [f"--model={self._model_path}", f"--data={self.overrides['data.path']}", "--episodes=40"]
        _run_command("evaluate", *flags, f"--out={output_directory}")
        (result,) = json.loads((output_directory / "scores.json").read_text())["results"]
        _require(0 < result["fb_iou"] <= 100, f"FB-IoU is {result['fb_iou']}")
        return f"FB-IoU {result['fb_iou']:.1f}, on a random backbone"

    def segment_images(self) -> str:
        """Checks that a result is bitwise independent of its batch, and that the command agrees with the API."""
        support_directory, query_paths = self.directory / "example", sorted((self.directory / "queries").iterdir())
        segmenter = Segmenter.load(self._model_path)
        support = segmenter.encode(support_directory)
        batched_results = list(segmenter.segment_all(query_paths, support))
        for path, batched_result in zip(query_paths, batched_results, strict=True):
            (single_result,) = segmenter.segment_all([path], support)
            is_identical = np.array_equal(single_result.probability, batched_result.probability)
            _require(is_identical, f"the result for {path.name} depends on the other images in its batch")

        threshold = float(np.quantile(batched_results[0].probability, 0.8))
        output_directory = self.directory / "results"
        flags = [f"--model={self._model_path}", f"--support={support_directory}", f"--threshold={threshold}"]
        _run_command("segment", *flags, f"--out={output_directory}", *query_paths)
        agreements = []
        for path, result in zip(query_paths, batched_results, strict=True):
            mask = np.asarray(Image.open(output_directory / "masks" / f"{path.stem}.png")) > 0
            agreements.append(np.mean(mask == (result.probability[0] > threshold)))
        agreement = min(agreements)
        _require(agreement > 0.98, f"a mask agrees with the API's probabilities on only {agreement:.1%} of its pixels")
        return f"{len(query_paths)} masks, independent of their batch; at least {agreement:.2%} of pixels as in the API"

    def serve_app(self) -> str:
        """Starts `pcnet label` with one labelled image, and waits for suggestions for all the others."""
        image_directory = shutil.copytree(self.directory / "queries", self.directory / "app")
        shutil.copy(self.directory / "example" / "images" / "example.png", image_directory)
        flags = f"--model={self._model_path}", f"--labels={self.directory / 'example'}", "--port=0", "--no-browser"
        command = [sys.executable, str(pipelines.MAIN_SCRIPT), "label", str(image_directory), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                url, deadline = process.stdout.readline().strip(), time.monotonic() + _APP_TIMEOUT_SECONDS
                while (status := _post_json(f"{url}api/poll", {"since": 0, "threshold": 50}))["fresh"] < _QUERY_COUNT:
                    _require(time.monotonic() < deadline, f"{status['fresh']} suggestions; {status['failure']}")
                    time.sleep(0.5)
            finally:
                process.kill()
        return f"suggestions for {status['fresh']} images"
