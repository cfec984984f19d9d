"""Benchmarks inference, training and whole commands against PyTorch, on a CPU or GPU. Run it on an idle Linux machine.

python -m tools.benchmark [episode training dinov2 sam shipped commands pipelines] [--photos=DIR] [--compile]
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pcnet_jax.data.io import images
from pcnet_jax.inference.prompts.prompt_segmenter import IMAGE_SIZE as SAM_IMAGE_SIZE
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from tools.benchmark import commands, jax_workloads
from tools.benchmark.inputs import PCNET_IMAGE_SIZE, PRECISION_VARIABLE
from tools.benchmark.timing import Workload, build_comparison, print_comparison

_BENCHMARK_NAMES = ("episode", "training", "dinov2", "sam", "shipped", "commands", "pipelines")
_MIN_IMAGE_COUNT = 15


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help="the benchmarks to run (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5, 15])
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument(
        "--precision", choices=("auto", "float32", "bfloat16"), default="auto", help="except in commands and pipelines"
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes to start")
    parser.add_argument(
        "--photos", dest="image_directory", type=Path, help="real images for `pcnet segment` (default: a synthetic one)"
    )
    parser.add_argument("--count", type=int, default=200, help="the number of images for `pcnet segment`")
    parser.add_argument("--data", default="cabin", help="the dataset for `pcnet train` and `pcnet evaluate`")
    arguments = parser.parse_args()
    if unknown_names := sorted(set(arguments.benchmarks).difference(_BENCHMARK_NAMES)):
        parser.error(f"unknown benchmark {unknown_names[0]!r}; choose from {', '.join(_BENCHMARK_NAMES)}")
    if arguments.count < _MIN_IMAGE_COUNT:
        parser.error(f"--count must be >= {_MIN_IMAGE_COUNT}, got {arguments.count}")
    return arguments


def _run_benchmarks(arguments: argparse.Namespace, directory: Path) -> None:
    selected_names = set(arguments.benchmarks or _BENCHMARK_NAMES)
    torch_modes = ["float32", "tuned", "compiled"] if arguments.compile else ["float32", "tuned"]

    def compare_with_torch(title: str, prepare_fn: Callable[..., Workload], *workload_arguments: Any) -> None:
        print_comparison(title, build_comparison(prepare_fn, workload_arguments, torch_modes), arguments.rounds)

    model_path = directory / "pcnet"
    if selected_names & {"episode", "training", "pipelines"}:
        jax_workloads.write_untrained_pcnet(model_path)
    if "episode" in selected_names:
        for shots in arguments.shots:
            title = f"PCNet, whole {shots}-shot episode, {PCNET_IMAGE_SIZE} px"
            compare_with_torch(title, jax_workloads.prepare_episode, model_path, shots)
    if "training" in selected_names:
        title = f"PCNet, training step, batch size {arguments.batch_size}"
        compare_with_torch(title, jax_workloads.prepare_training_step, model_path, arguments.batch_size)
    if "dinov2" in selected_names:
        compare_with_torch("DINOv2-small, 448 px, against transformers", jax_workloads.prepare_dinov2, 448)
    if "sam" in selected_names:
        title = f"SAM 2.1 tiny's encoder, {SAM_IMAGE_SIZE} px, against transformers"
        compare_with_torch(title, jax_workloads.prepare_sam_encoder, SAM_IMAGE_SIZE)
        title = "SAM 2.1 tiny, a prompt and its mask of 1 megapixel"
        compare_with_torch(title, jax_workloads.prepare_sam_prompt, SAM_IMAGE_SIZE)
    if "shipped" in selected_names:
        for shots in arguments.shots:
            factories = {
                "1 class": partial(jax_workloads.prepare_default_model_query, shots, 1),
                "20 classes": partial(jax_workloads.prepare_default_model_query, shots, 20),
            }
            print_comparison(f"The default model, one query, {shots}-shot", factories, arguments.rounds)
    if "commands" in selected_names:
        paths = sorted(arguments.image_directory.iterdir()) if arguments.image_directory else []
        image_paths = [path for path in paths if path.suffix.lower() in images.SUFFIXES]
        commands.print_command_times(directory, image_paths, arguments.count, arguments.rounds)
        commands.print_cache_speedup(directory, image_paths, arguments.count)
    if "pipelines" in selected_names:
        from tools.benchmark import pipelines  # noqa: PLC0415 - keeps TFDS out of the other workloads' memory

        pipelines.print_throughput(
            model_path, arguments.data, directory / "run", arguments.batch_size, arguments.rounds
        )


def main() -> None:
    arguments = _parse_arguments()
    os.environ[PRECISION_VARIABLE] = arguments.precision
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workloads' processes share the GPU.
    dtype = np.dtype(resolve_compute_dtype(arguments.precision))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, in {dtype}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        # The benchmarks delete cached features, so they must not use the user's cache.
        os.environ["PCNET_CACHE"] = str(Path(directory, "cache"))
        _run_benchmarks(arguments, Path(directory))


if __name__ == "__main__":
    main()
