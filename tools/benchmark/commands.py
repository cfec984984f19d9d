"""Times whole `pcnet` commands, and compares them with the cost of the model and of image I/O alone."""

import contextlib
import functools
import io
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from pcnet_jax import Segmenter, cli, load_network
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.storage import files
from tools.benchmark.inputs import generate_episode, write_jpegs
from tools.benchmark.timing import measure_in_subprocess

_MAIN_SCRIPT = Path(__file__).parents[2] / "main.py"
_NO_CACHE_FLAG = "--feature_cache_gb=0"


def _time_command(*arguments: object) -> float:
    """Returns the seconds that a new `pcnet` process takes from start to exit."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, _MAIN_SCRIPT, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def _time_segment_command(support_directory: Path, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        return _time_command("segment", f"--support={support_directory}", f"--out={output_directory}", *arguments)


def _segment_with_empty_cache(support_directory: Path, image_paths: Sequence[Path]) -> None:
    shutil.rmtree(files.get_cache_directory("embeddings"), ignore_errors=True)
    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
        flags = [f"--support={support_directory}", f"--out={output_directory}"]
        if exit_status := cli.main(["segment", *flags, *map(str, image_paths)]):
            raise RuntimeError(f"pcnet segment exited with status {exit_status}.")


def _write_support_set(directory: Path, image: np.ndarray, mask: np.ndarray) -> Path:
    for name, array in {"images": image, "masks": mask}.items():
        (directory / name).mkdir(parents=True)
        Image.fromarray(array).save(directory / name / "a.png")
    return directory


def _write_query(directory: Path, query: np.ndarray) -> Path:
    Image.fromarray(query).save(directory / "a.png")
    return directory / "a.png"


def _time_image_io(image_path: Path) -> float:
    """Returns the seconds that Pillow takes to decode an image, and to encode an overlay and a mask of its size."""
    start_time = time.perf_counter()
    with Image.open(image_path) as image:
        image.save(io.BytesIO(), "JPEG", quality=90)
        Image.new("L", image.size).save(io.BytesIO(), "PNG", compress_level=1)
    return time.perf_counter() - start_time


def print_command_times(directory: Path, source_paths: Sequence[Path], image_count: int, round_count: int) -> None:
    """Prints the startup time of `pcnet`, and the time and memory that `pcnet segment` needs per image.

    Args:
        directory: a temporary directory for the inputs.
        source_paths: the images to resize into inputs. If empty, a synthetic image is used.
        image_count: the number of inputs, of which a fifth are larger than one megapixel.
        round_count: the number of repetitions of the short measurements.
    """
    query, (support_image,), (support_mask,) = generate_episode(1)
    support_directory = _write_support_set(directory / "support", support_image, support_mask)
    query_path = _write_query(directory, query)
    _time_segment_command(support_directory, query_path)  # This fills the weight and compilation caches.
    print(f"pcnet --help: {statistics.median(_time_command('--help') for _ in range(round_count)):.2f} s")
    latencies = [_time_segment_command(support_directory, _NO_CACHE_FLAG, query_path) for _ in range(round_count)]
    print(f"pcnet segment, 1-shot on one image, from start to exit: {statistics.median(latencies):.1f} s", flush=True)

    network, params = load_network()
    support = network.encode(params, [support_image], [support_mask])
    predict = functools.partial(jax.jit(network.predict), params, resize_image(query, network.image_size), support)
    large_count = image_count // 5
    for min_megapixels, max_megapixels, count in ((0.01, 1, image_count - large_count), (1, 24, large_count)):
        sizes = np.geomspace(min_megapixels, max_megapixels, count).tolist()
        paths = write_jpegs(source_paths or [query_path], directory / f"up_to_{max_megapixels}", sizes)
        model_times = timeit.repeat(lambda: jax.block_until_ready(predict()), number=1, repeat=4 * round_count)
        # Both runs include the two largest images, so their time and peak memory differ only by the other images.
        short_run = measure_in_subprocess(functools.partial(_segment_with_empty_cache, support_directory, paths[-2:]))
        full_run = measure_in_subprocess(functools.partial(_segment_with_empty_cache, support_directory, paths))
        seconds_per_image = (full_run.seconds - short_run.seconds) / (count - 2)
        io_seconds = statistics.mean(map(_time_image_io, paths[:-2]))
        print(
            f"pcnet segment, {count} images of {min_megapixels} to {max_megapixels} megapixels: "
            f"{seconds_per_image:.3g} s per additional image; the model alone {statistics.median(model_times):.3g} s, "
            f"Pillow alone {io_seconds:.3g} s; "
            f"{full_run.peak_gigabytes:.1f} GB, and {short_run.peak_gigabytes:.1f} GB for only the largest two",
            flush=True,
        )


def print_cache_speedup(directory: Path, source_paths: Sequence[Path], image_count: int) -> None:
    """Prints the time to segment the same images with a new support set, without and with their cached features."""
    query, support_images, support_masks = generate_episode(2)
    query_path = _write_query(directory, query)
    paths = write_jpegs(source_paths or [query_path], directory / "repeated", [0.2] * image_count)
    first_support = _write_support_set(directory / "first", support_images[0], support_masks[0])
    second_support = _write_support_set(directory / "second", support_images[1], support_masks[1])
    _time_segment_command(first_support, *paths)  # This fills the feature cache.
    uncached_seconds = _time_segment_command(second_support, _NO_CACHE_FLAG, *paths)
    cached_seconds = _time_segment_command(second_support, *paths)
    print(
        f"pcnet segment, a new support set on {image_count} images: {uncached_seconds:.1f} s; "
        f"{cached_seconds:.1f} s cached ({uncached_seconds / cached_seconds:.1f}×)"
    )

    segmenter = Segmenter.load()
    embeddings = [segmenter.embed(path) for path in paths]
    segmenter.segment(query, segmenter.encode(first_support))  # This compiles the model.

    def time_segment_all(queries: Sequence[Any]) -> float:
        return timeit.timeit(lambda: list(segmenter.segment_all(queries, segmenter.encode(second_support))), number=1)

    cached_seconds, uncached_seconds = time_segment_all(embeddings), time_segment_all(paths)
    print(
        f"segment_all on the same images: {uncached_seconds:.1f} s; "
        f"{cached_seconds:.1f} s from embeddings ({uncached_seconds / cached_seconds:.1f}×)",
        flush=True,
    )
