"""Collective operations among the hosts of one job. With a single host, they are plain local calls.

Every host must make the same calls in the same order.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pcnet_jax.errors import PcnetError, format_truncated_list

# How long a host that failed alone waits for the others, before the whole job is terminated.
_SHUTDOWN_SECONDS = 30
_MIN_MESSAGE_BYTES = 1024


def connect_hosts(coordinator: str | None, host_count: int | None, host_index: int | None) -> None:
    """Joins a multi-host job. If `coordinator` (HOST:PORT) is None, JAX detects all three from the cluster."""
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    # Sharded autotuning hangs unless all hosts compile the same programs at once. Here they do not: each evaluates its
    # own shard, and only host 0 writes JAX's compilation cache (openxla/xla#28959).
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}".strip()
    try:
        jax.distributed.initialize(
            coordinator,
            host_count,
            host_index,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise PcnetError(
            f"Could not join the other hosts ({error}); check --coordinator, --num_hosts and --host_index."
        ) from error
    # The first collective opens the connections and has a short timeout, so it runs while the hosts are synchronized.
    all_gather(None)


def is_leader() -> bool:
    """Returns whether this is host 0, the only one that writes files and prints results."""
    return jax.process_index() == 0


def all_gather(value: Any) -> list[Any]:
    """Returns every host's `value`, in host order. It must be serializable as JSON."""
    if jax.process_count() == 1:
        return [value]
    if not jax.distributed.is_initialized():
        raise PcnetError(f"These devices belong to {jax.process_count()} hosts; pass --multihost on each.")
    message = json.dumps(value).encode()
    max_length = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    # Padding to a power of two limits the number of shapes, and so of compilations.
    padded = message.ljust(max(_MIN_MESSAGE_BYTES, 1 << max_length.bit_length()))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises on all hosts if the block raises a `PcnetError` or an `OSError` on any, so that none is left waiting.

    The block must not contain a collective operation.
    """
    try:
        yield
    except (PcnetError, OSError) as error:
        all_gather(str(error))
        raise
    for host_index, message in enumerate(all_gather(None)):
        if message is not None:
            raise PcnetError(f"On host {host_index}: {message}")


def run_on_leader[T](function: Callable[[], T]) -> T:
    """Calls `function` on the leader only, and gives every host its JSON-serializable result or its error."""
    with propagate_errors():
        result = function() if is_leader() else None
    return all_gather(result)[0]


def broadcast_from_leader(tree: Any) -> Any:
    """Returns the leader's arrays. Every host must pass a tree of the same structure and shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def require_equal_across_hosts(fields: Mapping[str, Any]) -> None:
    """Raises a `PcnetError` that names the keys of `fields` whose values differ between hosts."""
    leader_fields, *other_fields = all_gather(fields)
    differing_keys = {
        key
        for host_fields in other_fields
        for key in (*leader_fields, *host_fields)
        if host_fields.get(key) != leader_fields.get(key)
    }
    if differing_keys:
        raise PcnetError(
            f"The hosts differ in {format_truncated_list(sorted(differing_keys), 20)}; give each the same command and "
            "data."
        )


def map_across_hosts[T](process_shard: Callable[[Sequence[T]], Iterable[Any]], items: Sequence[T]) -> list[Any]:
    """Shards `items` round-robin over the hosts, and returns all results, in order, on every host.

    Args:
        process_shard: returns one JSON-serializable result for each item of this host's shard.
        items: the same on every host.
    """
    host_count = jax.process_count()
    with propagate_errors():
        local_results = list(process_shard(items[jax.process_index() :: host_count]))
    results_by_host = all_gather(local_results)
    return [results_by_host[index % host_count][index // host_count] for index in range(len(items))]


class AsyncAllReduceAny:
    """The logical OR of a flag over all hosts. With several hosts it lags by one call, so that no device waits."""

    def __init__(self) -> None:
        self._all_reduce_max = jax.pmap(lambda flag: jax.lax.pmax(flag, "devices"), "devices", out_axes=None)
        self._pending_result: Any = 0

    def __call__(self, flag: bool) -> bool:
        if jax.process_count() == 1:
            return flag
        previous_result = self._pending_result
        self._pending_result = self._all_reduce_max(np.full(jax.local_device_count(), flag, np.int32))
        return bool(previous_result)
