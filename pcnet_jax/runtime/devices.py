"""The inference scheduler: whole images go to worker threads, of which each local device has one or several.

One image saturates neither a CPU's cores nor an accelerator, which idles while the host decodes and resizes. The
workers of an accelerator share batches. An image runs the same programs on any worker, so its result is the same.
"""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import jax

from pcnet_jax.runtime import batching, prefetch

_MAX_CPU_WORKERS = 8  # each holds two decoded images
_SMALL_BATCH_SIZES = (1, 5)  # the usual numbers of shots
_worker_state = threading.local()


def is_accelerator() -> bool:
    """Returns whether JAX's default backend is a GPU or TPU."""
    return jax.default_backend() != "cpu"


def count_cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def replicate_lazily(tree: Any) -> Callable[[], Any]:
    """Returns a function that gives `tree` on the calling thread's default device, copying it there on first use."""

    @functools.cache
    def get_replica(device: Any) -> Any:
        with jax.ensure_compile_time_eval():  # the first call may happen during tracing
            return jax.device_put(tree if device is None else jax.device_get(tree))

    return lambda: get_replica(jax.default_device.value)


def get_worker_devices() -> list[Any]:
    """Returns each worker's device. None is the caller's device, whose arrays need no copy.

    A CPU has about one worker for each core. An accelerator has enough to fill one batch while another runs.
    """
    devices = jax.local_devices()
    cpu_worker_count = max(1, min(count_cores() // len(devices), _MAX_CPU_WORKERS))
    workers_per_device = 2 * batching.BATCH_SIZE if is_accelerator() else cpu_worker_count
    return (devices if len(devices) > 1 else [jax.default_device.value]) * workers_per_device


def choose_batch_size(item_count: int) -> int:
    """Returns the padded batch size for `item_count` crops of one query or of one support set.

    A CPU gains nothing from batching. Workers share batches, so their size is constant. Any other caller gets the
    smallest size that fits, so that a camera's single frame does not cost a full batch.
    """
    if not is_accelerator():
        return 1
    if batching.get_batcher():
        return batching.BATCH_SIZE
    return next((size for size in _SMALL_BATCH_SIZES if item_count <= size), batching.BATCH_SIZE)


@functools.cache
def _get_host_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(batching.BATCH_SIZE)


def map_on_host[In, Out](function: Callable[[In], Out], items: Sequence[In]) -> list[Out]:
    """Maps a preprocessing function over `items`: in threads if an accelerator would idle, and otherwise serially."""
    is_parallel = len(items) > 1 and is_accelerator() and not batching.get_batcher()
    return list(_get_host_pool().map(function, items) if is_parallel else map(function, items))


def with_cancellation(cancellation_token: Callable[[], None]) -> Callable[[], None]:
    """Returns a token that calls `cancellation_token`, or raises `CancelledError` if its worker's map was abandoned.

    Ctrl-C reaches only the main thread, so this is how the workers of `map_on_devices` stop. It must be called in the
    worker's thread; the token that it returns may be called in any thread.
    """
    cancel_event = getattr(_worker_state, "cancel_event", None)

    def check_cancellation() -> None:
        if cancel_event and cancel_event.is_set():
            raise CancelledError
        cancellation_token()

    return check_cancellation


def map_on_devices[In, Loaded, Out](
    read: Callable[[In], Loaded], compute: Callable[[Loaded], Out], items: Iterable[In]
) -> Iterator[Callable[[], Out]]:
    """Runs `compute(read(item))` for each item, on the workers of all local devices.

    Closing the iterator, or Ctrl-C, cancels the workers that use `with_cancellation`.

    Args:
        read: loads an item on the host. It runs ahead of `compute`, in separate threads.
        compute: runs with its worker's device as JAX's default device.
        items: consumed lazily.

    Yields:
        For each item in order, a function that waits for its result and returns it, or raises its error.
    """
    worker_devices = get_worker_devices()
    idle_devices: queue.SimpleQueue = queue.SimpleQueue()
    for device in worker_devices:
        idle_devices.put(device)
    batchers = {device: batching.Batcher() for device in worker_devices} if is_accelerator() else {}
    cancel_event = threading.Event()

    def compute_on_worker(read_future: Future[Loaded]) -> Out:
        device = idle_devices.get()
        _worker_state.cancel_event = cancel_event
        try:
            with jax.default_device(device), batchers[device].activate() if batchers else contextlib.nullcontext():
                return compute(read_future.result())
        finally:
            idle_devices.put(device)

    def get_result(future: Future[Out]) -> Out:
        try:
            return future.result()
        except KeyboardInterrupt:
            cancel_event.set()
            raise

    try:
        read_futures = prefetch.prefetch_map(read, items, len(worker_devices))
        for future in prefetch.prefetch_map(compute_on_worker, read_futures, len(worker_devices)):
            yield functools.partial(get_result, future)
    except (GeneratorExit, KeyboardInterrupt):
        cancel_event.set()
        raise
