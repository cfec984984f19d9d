"""Loading batches in threads and in worker processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path
from types import SimpleNamespace

import grain
import jax
import numpy as np
import pytest

from pcnet_jax.runtime import devices
from pcnet_jax.training import input_pipeline, run
from pcnet_jax.training.dataset_splits import load_dataset_splits
from tests.helpers.common import ROOT, build_train_arguments, load_tiny_recipe
from tools.benchmark.pipelines import wait_for_step

UNCACHED = "feature_cache_gb=0", "data.views=3"


def build_task(config):
    return run.build_task(config, *run.build_network(config), load_dataset_splits(config))


def load_all_batches(config, first_step):
    with input_pipeline.open_batches(build_task(config), config.train, first_step) as batches:
        return jax.tree.map(np.array, list(batches))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators do not accumulate by default")
@pytest.mark.parametrize(("overrides", "microbatch_sizes"), [((), [1, 1, 1, 1]), (("train.accumulate=1",), [4])])
def test_cpu_microbatch_has_one_episode_by_default(shapes_dataset, overrides, microbatch_sizes):
    (microbatches,) = load_all_batches(load_tiny_recipe(shapes_dataset, "train.steps=1", *overrides), 0)
    assert [microbatch["images"].shape[1] for microbatch in microbatches] == microbatch_sizes


@pytest.mark.slow
def test_workers_load_the_same_batches_as_threads_from_any_step(shapes_dataset, monkeypatch):
    overrides = *UNCACHED, "train.steps=7", "train.shots=1,2", "train.accumulate=2"
    expected = load_all_batches(load_tiny_recipe(shapes_dataset, *overrides, "train.workers=0"), 0)
    monkeypatch.setenv("JAX_PLATFORMS", "absent")  # A worker fails if it initializes a JAX back end.
    np.testing.assert_equal(
        load_all_batches(load_tiny_recipe(shapes_dataset, *overrides, "train.workers=2"), 2), expected[2:]
    )
    assert len(expected) == 7
    assert {leaf.dtype for leaf in jax.tree.leaves(expected) if leaf.nbytes > 1000} == {np.dtype(np.uint8)}


@pytest.mark.parametrize(
    ("overrides", "is_accelerator", "free_bytes", "expected"),
    [
        (UNCACHED, True, 1e10, 10),
        (UNCACHED, False, 1e10, 0),
        (("feature_cache_gb=1",), True, 1e10, 0),
        ((*UNCACHED, "train.workers=3"), False, 1e10, 3),
        (UNCACHED, True, 64e6, 4),  # A batch is 3.4 MB.
        (UNCACHED, True, 1e6, 0),
    ],
)
def test_worker_count_is_limited_by_cores_and_shared_memory(
    shapes_dataset, monkeypatch, overrides, is_accelerator, free_bytes, expected
):
    config = load_tiny_recipe(shapes_dataset, *overrides)
    task = build_task(config)
    monkeypatch.setattr(devices, "is_accelerator", lambda: is_accelerator)
    monkeypatch.setattr(devices, "count_cores", lambda: 12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(free_bytes)))
    assert input_pipeline.choose_worker_count(task, config.train, range(4)) == expected


def list_live_processes(group_id):
    """Returns the command line of each process in a group, by process ID."""
    processes = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, group = (directory / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == group_id and state != "Z":
                processes[int(directory.name)] = (directory / "cmdline").read_text()
    return processes


def kill_one_worker(process):
    workers = [pid for pid, command in list_live_processes(process.pid).items() if "spawn_main" in command]
    assert len(workers) == 2
    os.kill(workers[0], signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interrupt", "exit_code", "message"),
    [
        (lambda process: os.killpg(process.pid, signal.SIGTERM), 130, "Stopped and saved"),
        (lambda process: process.kill(), -signal.SIGKILL, ""),
        (kill_one_worker, 1, "An input worker process was killed"),
    ],
    ids=["sigterm_to_the_group", "sigkill_to_the_trainer", "sigkill_to_a_worker"],
)
def test_interrupted_run_leaks_no_workers_or_shared_memory(shapes_dataset, tmp_path, interrupt, exit_code, message):
    overrides = *UNCACHED, "train.workers=2", "train.steps=100000", "train.log_every=1", "validation.every=100000"
    command = [sys.executable, ROOT / "main.py", *build_train_arguments(shapes_dataset, tmp_path, *overrides)]
    segments_before = set(Path("/dev/shm").glob("psm_*"))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            wait_for_step(process, tmp_path, 3)
            interrupt(process)
            output = process.communicate(timeout=120)[0]  # The pipe closes when the last process exits.
        finally:
            process.kill()
    assert process.returncode == exit_code, output
    assert message in output
    assert "Traceback" not in output
    time.sleep(0.5)
    assert not list_live_processes(process.pid)
    assert set(Path("/dev/shm").glob("psm_*")) <= segments_before


@pytest.mark.slow
def test_finished_run_releases_its_shared_memory(shapes_dataset, tmp_path):
    arguments = build_train_arguments(shapes_dataset, tmp_path, *UNCACHED, "train.workers=2", "train.steps=6")
    completed = subprocess.run([sys.executable, ROOT / "main.py", *arguments], capture_output=True, text=True)
    assert completed.returncode == 0
    assert "leaked" not in completed.stderr


def test_consumed_array_is_unlinked_while_it_is_still_referenced():
    array = grain.multiprocessing.SharedMemoryArray((3,), np.uint8)
    array[:] = (1, 2, 3)
    array.unlink_on_del()
    assert input_pipeline._move_from_shared_memory(array).tolist() == [1, 2, 3]
    with pytest.raises(FileNotFoundError):
        shared_memory.SharedMemory(array.shm.name)
