"""Checks bfloat16 parity, runs the main commands and benchmarks against PyTorch, on the default device and offline.

python -m tools.check_accelerator [--data=DATASET] [--no-compile] [--small]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

from tools.benchmark import jax_workloads
from tools.benchmark.pipelines import PipelineBenchmark, format_throughput
from tools.benchmark.timing import InterleavedBenchmark, build_comparison
from tools.check_accelerator import parity
from tools.check_accelerator.checks import CheckFunction, CheckResult, run_check, start_checks
from tools.check_accelerator.workflow import Workflow, write_synthetic_dataset
from tools.random_weights import get_random_weights_path

_ROUND_COUNT = 3


class ProblemSize(NamedTuple):
    """The size of the checks.

    Attributes:
        image_size: the network's input size, in pixels.
        batch_size: the episodes per training step.
        shot_counts: the support set sizes to check and time.
        log_every: the steps between log lines. The training run is ten times as long.
        image_count: the size of the synthetic dataset.
        episode_count: the evaluation episodes to time.
    """

    image_size: int
    batch_size: int
    shot_counts: tuple[int, ...]
    log_every: int
    image_count: int
    episode_count: int


_FULL = ProblemSize(image_size=400, batch_size=8, shot_counts=(1, 5), log_every=100, image_count=144, episode_count=320)
_SMALL = ProblemSize(image_size=64, batch_size=2, shot_counts=(1,), log_every=4, image_count=72, episode_count=8)


def _start_torch_comparisons(
    model_path: Path, size: ProblemSize, torch_modes: list[str]
) -> dict[str, InterleavedBenchmark]:
    factories = build_comparison(jax_workloads.prepare_training_step, (model_path, size.batch_size), torch_modes)
    benchmarks = {f"A training step of {size.batch_size}": InterleavedBenchmark(factories)}
    for shots in size.shot_counts:
        factories = build_comparison(jax_workloads.prepare_episode, (model_path, shots), torch_modes)
        benchmarks[f"A {shots}-shot episode"] = InterleavedBenchmark(factories)
    return benchmarks


def _list_parity_checks(model_path: Path, size: ProblemSize) -> dict[str, CheckFunction]:
    checks: dict[str, CheckFunction] = {}
    for shots in size.shot_counts:
        checks[f"Parity: PCNet, {shots}-shot"] = partial(parity.check_pcnet, model_path, shots)
    token_count = (size.image_size // 16) ** 2
    for head_dim in (64, 128):
        checks[f"Parity: attention, depth {head_dim}"] = partial(parity.check_attention, head_dim, token_count)
    return checks


def _measure_torch_comparison(benchmark: InterleavedBenchmark) -> str:
    measurements = benchmark.measure(_ROUND_COUNT)
    jax_measurement = measurements.pop("JAX")
    details = [f"{jax_measurement.seconds * 1e3:.1f} ms, {jax_measurement.peak_gigabytes:.1f} GB"]
    for title, (seconds, peak_gigabytes) in measurements.items():
        speedup = seconds / jax_measurement.seconds
        details.append(f"{speedup:.2f}× {title} ({seconds * 1e3:.1f} ms, {peak_gigabytes:.1f} GB)")
    return "; ".join(details)


def _measure_pipelines(benchmark: PipelineBenchmark, workflow: Workflow) -> str:
    times = benchmark.measure(_ROUND_COUNT)
    training = format_throughput("a step", workflow.seconds_per_step, times.device_only_step)
    evaluation = format_throughput("an episode", times.evaluation_episode, times.device_only_episode)
    return f"{training}; {evaluation}"


def run_checks(
    directory: Path, dataset_path: Path | None, size: ProblemSize, torch_modes: list[str]
) -> list[CheckResult]:
    """Runs all checks in `directory`. Compilation runs in parallel, and nothing else runs during a timed section."""
    model_path = directory / "untrained"
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as processes:
        initialization = processes.submit(jax_workloads.write_untrained_pcnet, model_path, size.image_size)
        dataset_path = dataset_path or write_synthetic_dataset(directory / "data", size.image_count)
        initialization.result()
        comparisons = _start_torch_comparisons(model_path, size, torch_modes)
        wait_for_parity = start_checks(processes, _list_parity_checks(model_path, size))

        overrides = {
            "data.path": str(dataset_path),
            "backbone.weights": str(get_random_weights_path("resnet50")),
            "image_size": str(size.image_size),
            "train.batch_size": str(size.batch_size),
        }
        workflow = Workflow(directory, overrides | {"validation.episodes": "16"}, size.log_every)
        pipeline_benchmark = PipelineBenchmark(model_path, overrides, size.episode_count)
        kill_result = run_check("train, until it is killed", workflow.kill_training)
        results = [*wait_for_parity(), kill_result]

    for benchmark in comparisons.values():
        benchmark.wait_until_ready()
    pipeline_benchmark.wait_until_ready()
    results.append(run_check("train, resumed", workflow.resume_training))
    results.append(run_check("export", workflow.export_model))
    commands = {"evaluate": workflow.evaluate_model, "segment": workflow.segment_images, "label": workflow.serve_app}
    with ThreadPoolExecutor() as threads:
        wait_for_commands = start_checks(threads, commands)
        results += wait_for_commands()

    for title, benchmark in comparisons.items():
        results.append(run_check(title, partial(_measure_torch_comparison, benchmark), "timed"))
    results.append(run_check("train and evaluate", partial(_measure_pipelines, pipeline_benchmark, workflow), "timed"))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a labelled dataset (default: synthetic JPEGs)")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="do not time torch.compile")
    parser.add_argument("--small", action="store_true", help="64-pixel images and few steps, for a CPU")
    arguments = parser.parse_args()

    start_time = time.perf_counter()
    torch_modes = ["tuned", "compiled"] if arguments.compile else ["tuned"]
    with tempfile.TemporaryDirectory() as directory:
        # The subprocesses share the GPU and an empty cache, and never download anything.
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", PCNET_CACHE=f"{directory}/cache", HF_HUB_OFFLINE="1")
        results = run_checks(Path(directory), arguments.data, _SMALL if arguments.small else _FULL, torch_modes)
    seconds = time.perf_counter() - start_time

    dataset_name = arguments.data or "synthetic images"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, with {dataset_name}, in {seconds:.0f} s")
    print("| Check | Result | Details |\n|---|---|---|")
    for result in results:
        print(f"| {result.title} | {result.status} | {result.details} |")
    return int(any(result.status == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
