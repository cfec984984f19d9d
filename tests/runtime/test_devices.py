"""Scheduling of items on worker threads and devices."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError

import jax
import numpy as np
import pytest

from pcnet_jax import Segmenter
from pcnet_jax.models.backbones import features
from pcnet_jax.runtime import devices, prefetch
from tests.helpers.common import ROOT, make_noise_image, make_shapes_scene

# A barrier of four passes only if four items run concurrently.
FOUR_DEVICE_SCRIPT = """
import os, threading, jax, numpy as np
from pcnet_jax.runtime import devices

os.process_cpu_count = lambda: 4
get_weights, barrier = devices.replicate_lazily(np.float32(3)), threading.Barrier(4, timeout=60)

def compute(item):
    barrier.wait()
    return jax.jit(lambda w, x: w * x)(get_weights(), item)

results = [get_result() for get_result in devices.map_on_devices(float, compute, range(8))]
print([int(result) for result in results], sorted(result.device.id for result in results))
"""


def test_items_run_on_all_devices_and_keep_their_order():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    stdout = subprocess.check_output([sys.executable, "-c", FOUR_DEVICE_SCRIPT], env=environment, cwd=ROOT, text=True)
    assert stdout == "[0, 3, 6, 9, 12, 15, 18, 21] [0, 0, 1, 1, 2, 2, 3, 3]\n"


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3, raising=False)


def test_cpu_runs_one_worker_per_core(three_cores):
    barrier = threading.Barrier(3, timeout=60)
    tasks = devices.map_on_devices(float, lambda item: (barrier.wait(), item)[1], range(6))
    assert [get_result() for get_result in tasks] == [0, 1, 2, 3, 4, 5]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator batches a list, but not a single call")
def test_parallel_results_equal_serial_results(three_cores, tiny_segmenter):
    support, images = tiny_segmenter.encode(*make_shapes_scene(0)), [make_shapes_scene(index)[0] for index in range(9)]
    for image, result in zip(images, tiny_segmenter.segment_all(images, support), strict=True):
        np.testing.assert_array_equal(result.probability, tiny_segmenter.segment(image, support).probability)


def test_concurrent_requests_for_one_crop_extract_features_once(three_cores, tiny_export, backbone_inputs, monkeypatch):
    extract = features.extract_features
    monkeypatch.setattr(features, "extract_features", lambda *arguments: time.sleep(0.3) or extract(*arguments))
    segmenter = Segmenter.load(tiny_export)
    for get_result in devices.map_on_devices(np.array, segmenter.embed, [make_noise_image(0, (40, 40))] * 3):
        get_result()
    assert len(backbone_inputs) == 1


def test_closing_iterator_cancels_workers(three_cores):
    started = threading.Event()

    def run_until_cancelled(_):
        cancellation_token = devices.with_cancellation(started.set)
        for _ in range(1000):
            cancellation_token()
            time.sleep(0.03)

    tasks = devices.map_on_devices(float, run_until_cancelled, range(9))
    get_result = next(tasks)
    started.wait()
    tasks.close()
    with pytest.raises(CancelledError):
        get_result()


@pytest.mark.slow
def test_export_does_not_initialize_accelerator(tiny_export, tmp_path):
    """JAX would raise an error if it initialized the nonexistent platform."""
    command = [
        sys.executable,
        ROOT / "main.py",
        "export",
        f"--model={tiny_export}",
        f"--out={tmp_path / 'm'}",
        "--bundle",
    ]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "absent"}, check=True)
    assert (tmp_path / "m" / "backbone.safetensors").exists()


def test_closing_prefetch_iterator_does_not_join_threads():
    released = threading.Event()
    futures = prefetch.prefetch_map(lambda _: released.wait(10), range(5), 1)
    first = next(futures)
    futures.close()
    released.set()
    assert first.result()
