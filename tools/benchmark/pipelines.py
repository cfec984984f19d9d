"""Measures the throughput of `pcnet train`, its input pipeline and evaluation.

Each is compared with a device-only baseline: the same compiled programs, on inputs that are already on the device.
"""

import contextlib
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from pcnet_jax import Segmenter
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.evaluation.episode_plan import EvaluationSelection, plan_episodes
from pcnet_jax.evaluation.episodic import count_episode_pixels
from pcnet_jax.evaluation.protocols import EvaluationProtocol
from pcnet_jax.inference import network
from pcnet_jax.models.backbones.features import extract_features
from pcnet_jax.models.mask_pyramid import pack_mask
from pcnet_jax.recipes import load_recipe
from pcnet_jax.runtime import batching, compilation, devices
from pcnet_jax.training import input_pipeline, optimization, run, step
from pcnet_jax.training.dataset_splits import load_dataset_splits
from pcnet_jax.training.initialization import initialize_params
from pcnet_jax.training.task import Task
from tools.benchmark.inputs import generate_episode
from tools.benchmark.timing import InterleavedBenchmark, Workload
from tools.kill_and_resume import read_logged_steps
from tools.random_weights import get_random_weights_path

MAIN_SCRIPT = Path(__file__).parents[2] / "main.py"
_RECIPE = "pcnet_resnet50"
_DEVICE_ONLY_EPISODE_COUNT = 4 * batching.BATCH_SIZE

# Config values by dotted key, as `--config.KEY=VALUE` takes them.
type ConfigOverrides = Mapping[str, str]


class PipelineTimes(NamedTuple):
    """The seconds per training step or per evaluation episode."""

    device_only_step: float
    device_only_episode: float
    evaluation_episode: float


class PipelineBenchmark:
    """Times evaluation and the two device-only baselines. The constructor starts their setup in the background."""

    def __init__(self, model_path: Path, overrides: ConfigOverrides, episode_count: int) -> None:
        self._episode_count = episode_count
        self._benchmark = InterleavedBenchmark(
            {
                "step": functools.partial(_prepare_device_only_step, overrides),
                "episodes": functools.partial(_prepare_device_only_episodes, model_path),
                "evaluation": functools.partial(_prepare_evaluation, model_path, overrides["data.path"], episode_count),
            }
        )

    def wait_until_ready(self) -> None:
        self._benchmark.wait_until_ready()

    def measure(self, round_count: int) -> PipelineTimes:
        measurements = self._benchmark.measure(round_count)
        return PipelineTimes(
            device_only_step=measurements["step"].seconds,
            device_only_episode=measurements["episodes"].seconds / _DEVICE_ONLY_EPISODE_COUNT,
            evaluation_episode=measurements["evaluation"].seconds / self._episode_count,
        )


def _build_task(overrides: ConfigOverrides) -> tuple[ConfigDict, Task]:
    compilation.enable_compilation_cache()
    config = load_recipe(_RECIPE, overrides)
    run.resolve_config(config)
    return config, run.build_task(config, *run.build_network(config), load_dataset_splits(config))


def _prepare_device_only_step(overrides: ConfigOverrides) -> Workload:
    """Returns the recipe's training step on one batch. Like the training loop, it dispatches one step ahead."""
    config, task = _build_task({**overrides, "train.workers": "0"})
    optimizer = optimization.build_optimizer(config.optimizer, config.train.steps)
    params = initialize_params(task, config)
    train_step = step.make_step(task.compute_loss, optimizer)
    initial_state = step.TrainState(params, optimizer.init(params))
    state, backbone_params = step.replicate_on_devices((initial_state, task.backbone.params))
    with input_pipeline.open_batches(task, config.train, 0) as batches:
        batch = next(batches)
    previous_metrics = None

    def run_step() -> None:
        nonlocal state, previous_metrics
        state, metrics = train_step(state, backbone_params, batch)
        jax.block_until_ready(previous_metrics)
        previous_metrics = metrics

    return run_step


def _prepare_evaluation(model_path: Path, dataset_path: str, episode_count: int) -> Workload:
    """Returns `pcnet evaluate`'s scoring of `episode_count` distinct 1-shot episodes, without a feature cache."""
    segmenter, dataset = Segmenter.load(model_path, feature_cache_gb=0), load_dataset(dataset_path)
    plan = plan_episodes(dataset, EvaluationProtocol(episodes=4 * episode_count), EvaluationSelection())
    episodes = list(dict.fromkeys(plan.list_episodes()))[:episode_count]
    if len(episodes) < episode_count:
        raise ValueError(f"{dataset_path} has {len(episodes)} distinct episodes; {episode_count} are needed.")
    return lambda: count_episode_pixels(segmenter, dataset, episodes)


def _prepare_device_only_episodes(model_path: Path) -> Workload:
    """Returns the compiled programs of `_DEVICE_ONLY_EPISODE_COUNT` 1-shot episodes, in full batches."""
    segmenter = Segmenter.load(model_path)
    model, backbone = (
        network.require_few_shot_model(segmenter.trained_model.module),
        segmenter.feature_extractor.backbone,
    )
    _, (image,), (mask,) = generate_episode(1)
    pixels = jax.device_put(resize_image(image, segmenter.image_size))
    packed_mask = jax.device_put(pack_mask(mask.astype(np.uint16), [1], segmenter.image_size))
    params, backbone_params = jax.device_put((segmenter.trained_model.params, backbone.params))
    batch_size = devices.choose_batch_size(batching.BATCH_SIZE)

    def extract_batch() -> list[network.Features]:
        inputs = [(pixels,)] * batch_size
        outputs = batching.map_batched(extract_features, backbone.architecture, backbone_params, inputs, batch_size)
        return [network.Features(pixels, feature_maps) for feature_maps in outputs]

    def run_episodes() -> None:
        for _ in range(_DEVICE_ONLY_EPISODE_COUNT // batch_size):
            shot_inputs = [(features, packed_mask) for features in extract_batch()]
            shots = batching.map_batched(network.encode_packed_shot, model, params, shot_inputs, batch_size)
            support_inputs = [([shot],) for shot in shots]
            supports = batching.map_batched(network.aggregate, model, params, support_inputs, batch_size)
            query_inputs = list(zip(extract_batch(), supports, strict=True))
            predictions = batching.map_batched(network.predict_crop, model, params, query_inputs, batch_size)
        jax.block_until_ready(predictions)

    return run_episodes


def build_train_command(overrides: ConfigOverrides, workdir: Path) -> list[str]:
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return [sys.executable, str(MAIN_SCRIPT), "train", f"--config={_RECIPE}", f"--workdir={workdir}", *flags]


@contextlib.contextmanager
def start_training(command: Sequence[str]) -> Iterator[subprocess.Popen]:
    """Yields the process, and kills it at the end of the block. If the block raises, the error includes its output."""
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        except Exception as error:
            log.seek(0)
            error.add_note(log.read()[-4000:])
            raise
        finally:
            process.kill()


def wait_for_step(process: subprocess.Popen, workdir: Path, step_number: int) -> float:
    """Polls a run's log until it reaches `step_number`, and returns `time.perf_counter()` at that moment."""
    while True:
        has_exited = process.poll() is not None
        if max(read_logged_steps(workdir), default=0) >= step_number:
            return time.perf_counter()
        if has_exited:
            raise RuntimeError(f"pcnet train exited with status {process.returncode} before step {step_number}.")
        time.sleep(0.01)


def time_train_command(command: Sequence[str], workdir: Path, first_step: int, last_step: int) -> float:
    """Runs `pcnet train` to completion, and returns the seconds per step between two logged steps."""
    with start_training(command) as process:
        start_time = wait_for_step(process, workdir, first_step)
        end_time = wait_for_step(process, workdir, last_step)
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, command)
    return (end_time - start_time) / (last_step - first_step)


def _skip_batches(batches: Iterator[object], count: int) -> None:
    next(itertools.islice(batches, count - 1, None))


def time_input_pipeline(overrides: ConfigOverrides, worker_counts: Sequence[int], batch_count: int) -> dict[str, float]:
    """Returns the seconds to load one uncached episode: as CPU time, and as wall time with each worker count."""
    config, task = _build_task(overrides)
    batch_size = config.train.batch_size
    task.loader.view_sampler.cache_bytes = 0
    start_time = time.process_time()
    for step_number in range(batch_count):
        task.loader.load_batch(step_number, range(batch_size))
    seconds = {"CPU time": (time.process_time() - start_time) / (batch_count * batch_size)}

    for worker_count in worker_counts:
        config.train.update(workers=worker_count, steps=10**6)
        timed_batch_count = batch_count * worker_count
        with contextlib.closing(iter(input_pipeline.build_dataset(task, config.train, 0))) as batches:
            _skip_batches(batches, 6 * worker_count)  # This drains the prefetch buffers.
            start_time = time.perf_counter()
            _skip_batches(batches, timed_batch_count)
            seconds[f"{worker_count} workers"] = (time.perf_counter() - start_time) / (timed_batch_count * batch_size)
    return seconds


def format_throughput(title: str, seconds: float, device_only_seconds: float) -> str:
    fraction = device_only_seconds / seconds
    return (
        f"{title} {seconds * 1e3:.2f} ms, {fraction:.0%} of the device-only rate ({device_only_seconds * 1e3:.2f} ms)"
    )


def print_throughput(model_path: Path, dataset_path: str, workdir: Path, batch_size: int, round_count: int) -> None:
    """Prints the input pipeline's cost, and the throughput of training and evaluation relative to the baselines."""
    overrides = {"data.path": dataset_path, "backbone.weights": str(get_random_weights_path("resnet50"))}
    worker_counts = [count for count in (1, 2, 4, 8, 14) if count <= devices.count_cores()]
    for name, seconds in time_input_pipeline(overrides, worker_counts, 40 * round_count).items():
        print(f"Input pipeline, an uncached episode, {name}: {seconds * 1e3:.2f} ms", flush=True)

    step_count = 500 if devices.is_accelerator() else 8
    overrides |= {
        "train.batch_size": str(batch_size),
        "train.steps": str(3 * step_count),
        "train.log_every": str(step_count),
        "validation.share": "0",
        "validation.every": str(10**6),
    }
    episode_count = _DEVICE_ONLY_EPISODE_COUNT * (10 if devices.is_accelerator() else 1)
    times = PipelineBenchmark(model_path, overrides, episode_count).measure(round_count)
    step_seconds = time_train_command(build_train_command(overrides, workdir), workdir, step_count, 2 * step_count)
    print(format_throughput(f"train, a step of {batch_size}", step_seconds, times.device_only_step))
    print(format_throughput("evaluate, an episode", times.evaluation_episode, times.device_only_episode))
