"""Runs a per-image function on batches of one fixed, padded size, which the workers of a device fill together.

Floating-point rounding depends on the batch size, but not on the batch's other rows. The size is independent of the
pending work, so results are deterministic.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

BATCH_SIZE = 8
_FLUSH_TIMEOUT_SECONDS = 0.02  # ends the wait for a worker that is blocked elsewhere, such as on a cache entry

BatchItem = tuple[Any, ...]  # the arguments of one call, each a tree of arrays
_thread_state = threading.local()


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_batch(function: Callable[..., Any], module: Hashable, params: Any, items: Sequence[BatchItem]) -> list[Any]:
    """Maps `function` over `items`. It stacks and unstacks under `jit`, where a slice is not a separate dispatch."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)
    outputs = jax.vmap(functools.partial(function, module, params))(*stacked)
    return [jax.tree.map(lambda leaf, index=index: leaf[index], outputs) for index in range(len(items))]


def _run_padded(
    program: Callable[[Sequence[BatchItem]], list[Any]], items: Sequence[BatchItem], size: int
) -> list[Any]:
    """Pads `items` to `size` with copies of the first, and drops the outputs of the padding."""
    return program([*items, *[items[0]] * (size - len(items))])[: len(items)]


@dataclasses.dataclass(eq=False)
class _Batch:
    """The items that are collected for one call.

    Attributes:
        program: `run_batch`, bound to its function, module and parameters.
        items: at most `BATCH_SIZE`.
        outputs: resolves to one output for each item.
        is_open: whether it still accepts items.
        waiting_worker_count: the workers that are blocked until it closes.
    """

    program: Callable[[Sequence[BatchItem]], list[Any]]
    items: list[BatchItem] = dataclasses.field(default_factory=list)
    outputs: Future[list[Any]] = dataclasses.field(default_factory=Future)
    is_open: bool = True
    waiting_worker_count: int = 0

    def execute(self) -> None:
        try:
            self.outputs.set_result(_run_padded(self.program, self.items, BATCH_SIZE))
        except BaseException as error:  # every worker with an item in the batch raises it
            self.outputs.set_exception(error)


class Batcher:
    """Collects the calls of one device's workers. A batch runs when it is full, or when no worker can add to it."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._open_batches: dict[Hashable, _Batch] = {}
        self._active_worker_count = 0

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Routes the calling thread's `map_batched` calls through this batcher."""
        with self._condition:
            self._active_worker_count += 1
        _thread_state.batcher = self
        try:
            yield
        finally:
            _thread_state.batcher = None
            with self._condition:
                self._active_worker_count -= 1
                self._condition.notify_all()

    def submit(self, key: Hashable, program: Callable[..., list[Any]], items: Sequence[BatchItem]) -> list[Any]:
        """Returns each item's output. Calls with equal keys share batches."""
        slots, full_batches = [], []
        with self._condition:
            for item in items:
                if key not in self._open_batches:
                    self._open_batches[key] = _Batch(program)
                batch = self._open_batches[key]
                slots.append((batch, len(batch.items)))
                batch.items.append(item)
                if len(batch.items) == BATCH_SIZE:
                    full_batches.append(self._close(key))
        for full_batch in full_batches:
            full_batch.execute()
        if self._wait_until_ready(key, batch):
            batch.execute()
        return [batch.outputs.result()[index] for batch, index in slots]

    def _close(self, key: Hashable) -> _Batch:
        batch = self._open_batches.pop(key)
        batch.is_open = False
        self._active_worker_count += batch.waiting_worker_count
        self._condition.notify_all()
        return batch

    def _wait_until_ready(self, key: Hashable, batch: _Batch) -> bool:
        """Returns True if the caller must execute `batch` with padding, or False if another worker executes it."""

        def is_ready() -> bool:
            if not batch.is_open:
                return True
            largest_batch = max(self._open_batches.values(), key=lambda other: len(other.items))
            return not self._active_worker_count and batch is largest_batch

        with self._condition:
            if not batch.is_open:
                return False
            batch.waiting_worker_count += 1
            self._active_worker_count -= 1
            if not self._active_worker_count:
                self._condition.notify_all()
            self._condition.wait_for(is_ready, _FLUSH_TIMEOUT_SECONDS)
            is_executor = batch.is_open
            if is_executor:
                self._close(key)
            return is_executor


def get_batcher() -> Batcher | None:
    """Returns the batcher of the calling thread, if it is a worker of an accelerator."""
    return getattr(_thread_state, "batcher", None)


def map_batched(
    function: Callable[..., Any], module: Hashable, params: Any, items: Sequence[BatchItem], batch_size: int
) -> list[Any]:
    """Returns `function(module, params, *item)` for each item, without waiting for the device.

    Args:
        function: jitted, with `module` static.
        module: a Linen module.
        params: the arrays that all items share.
        items: all of the same shapes.
        batch_size: from `devices.choose_batch_size`.
    """
    if batch_size == 1 or not items:
        return [function(module, params, *item) for item in items]
    program = functools.partial(run_batch, function, module, params)
    if batcher := get_batcher():
        leaves, structure = jax.tree.flatten(items[0])
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return batcher.submit((function, module, id(params), structure, shapes), program, items)
    outputs = []
    for chunk in itertools.batched(items, batch_size):
        outputs += _run_padded(program, chunk, batch_size)
    return outputs
