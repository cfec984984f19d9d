"""Prefetches training batches, in Grain worker processes or in threads, and copies them to the devices."""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from typing import Any

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from pcnet_jax.errors import PcnetError
from pcnet_jax.runtime import devices
from pcnet_jax.training.examples import RawBatch
from pcnet_jax.training.step import Microbatch, shard_microbatch, split_batch
from pcnet_jax.training.task import Task

_log = logging.getLogger(__name__)

_THREAD_COUNT = 4
_RESERVED_CORE_COUNT = 2  # For the training loop and its transfers to the devices.
_MAX_WORKERS_PER_DEVICE = 16
_MAX_WORKERS = 32
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
_SHARED_BATCHES_PER_WORKER = 4  # Batches in its queue, waiting to enter it, and prefetched by the main process.


def choose_worker_count(task: Task, train_config: ConfigDict, example_indices: range) -> int:
    """Returns the number of worker processes, or 0 to load in threads.

    Args:
        task: the task whose batches the workers load.
        train_config: the `train` group of the config.
        example_indices: the examples of each global batch that this host loads.
    """
    if task.backbone.has_feature_cache:  # A cache miss runs the backbone, and a worker has no device.
        return 0
    worker_count = train_config.workers if train_config.workers >= 0 else _get_default_worker_count()
    if not worker_count or not os.path.isdir(_SHARED_MEMORY_DIRECTORY):
        return worker_count

    # A worker gets SIGBUS if shared memory is full, and a container has only 64 MB of it by default.
    step_with_most_shots = train_config.shots.index(max(train_config.shots))
    largest_example = task.loader.load_batch(step_with_most_shots, range(1))
    example_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(largest_example))
    worker_bytes = _SHARED_BATCHES_PER_WORKER * len(example_indices) * example_bytes
    max_worker_count = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free // worker_bytes
    if max_worker_count < worker_count:
        _log.warning(
            "%s has free space for %d of %d input workers; all of them need %.1f GB.",
            _SHARED_MEMORY_DIRECTORY,
            max_worker_count,
            worker_count,
            worker_count * worker_bytes / 1e9,
        )
    return min(worker_count, max_worker_count)


def _get_default_worker_count() -> int:
    if not devices.is_accelerator():
        return 0
    free_core_count = max(0, devices.count_cores() - _RESERVED_CORE_COUNT)
    return min(free_core_count, _MAX_WORKERS, _MAX_WORKERS_PER_DEVICE * jax.local_device_count())


def _initialize_worker(_worker_index: int, _worker_count: int) -> None:
    """Makes a worker ignore signals and exit with the training process, which saves a checkpoint before it exits."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def build_dataset(task: Task, train_config: ConfigDict, first_step: int) -> Any:
    """Returns a Grain `IterDataset` of this host's `RawBatch` for each step, in order from `first_step`."""
    host_batch_size = train_config.batch_size // jax.process_count()
    example_indices = range(jax.process_index() * host_batch_size, (jax.process_index() + 1) * host_batch_size)
    load_batch = functools.partial(task.loader.load_batch, example_indices=example_indices)
    steps = grain.MapDataset.source(range(first_step, train_config.steps))
    worker_count = min(choose_worker_count(task, train_config, example_indices), len(steps))
    if not worker_count:
        batches = steps.map(lambda step: task.backbone.add_cached_features(load_batch(step)))
        return batches.to_iter_dataset(grain.ReadOptions(_THREAD_COUNT, prefetch_buffer_size=_THREAD_COUNT))

    task.loader.view_sampler.process_count = worker_count
    worker_batches = steps.map(load_batch).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    worker_options = grain.MultiprocessingOptions(num_workers=worker_count, per_worker_buffer_size=1)
    shared_batches = worker_batches.mp_prefetch(worker_options, _initialize_worker)
    return shared_batches.map(functools.partial(jax.tree.map, _move_from_shared_memory))


def _move_from_shared_memory(array: Any) -> np.ndarray:
    """Returns a copy of a worker's array, and unlinks its shared memory segment.

    Grain unlinks a segment asynchronously when its array is garbage-collected. For the last batches, that races with
    the process's exit, at which Python reports the segments as leaked. Grain has no public way to unlink one earlier.
    """
    if getattr(array, "_unlink_on_del", False):
        array._unlink_on_del = False
        array.shm.unlink()
    return np.array(array)


@contextlib.contextmanager
def open_batches(task: Task, train_config: ConfigDict, first_step: int) -> Iterator[Iterator[list[Microbatch]]]:
    """Starts prefetching, and yields an iterator over each step's microbatches, which are already on the devices."""

    def transfer_batch(batch: RawBatch) -> list[Microbatch]:
        microbatches = split_batch(batch, jax.local_device_count(), task.accumulation_steps)
        return [shard_microbatch(microbatch) for microbatch in microbatches]

    def iterate_batches() -> Iterator[list[Microbatch]]:
        try:
            yield from iterator
        except RuntimeError as error:
            if "Worker process was terminated" not in str(error):
                raise
            raise PcnetError(
                "An input worker process was killed, possibly for lack of memory. Run the same command to resume from "
                "the last checkpoint, with a lower train.workers if it recurs."
            ) from error

    dataset = build_dataset(task, train_config, first_step).map(transfer_batch)
    iterator = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2))
    with contextlib.closing(iterator):
        iterator.start_prefetch()
        yield iterate_batches()
    gc.collect()  # Grain's closed iterators hold unconsumed batches' shared memory in reference cycles.
