"""A lock on a directory in a bucket.

No operating system releases it when its process dies, so it is a lease: it expires unless its holder renews it.
"""

import contextlib
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from pcnet_jax.errors import PcnetError

_log = logging.getLogger(__name__)

RENEWAL_SECONDS, EXPIRY_SECONDS = 10.0, 60.0
_LOCK_KEY = ".lock"


def _write_if_unchanged(store: Any, generation: bytes) -> bytes:
    """Returns the lock's new generation, or empty bytes if another process has written it since `generation`."""
    return store.write(_LOCK_KEY, uuid.uuid4().hex, if_equal=generation).result().generation


def _acquire(store: Any, url: str) -> bytes:
    """Takes the lock if it is free, is released, or is not renewed for `EXPIRY_SECONDS`. Returns its generation."""
    observed, deadline = store.read(_LOCK_KEY).result(), time.monotonic() + EXPIRY_SECONDS
    generation = observed.stamp.generation
    if observed.state == "value":
        _log.warning("%s is locked. Waiting up to %.0f s to see whether that run is still alive.", url, EXPIRY_SECONDS)
    while observed.state == "value" and observed.stamp.generation == generation and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 10)
        observed = store.read(_LOCK_KEY).result()
    expected_generation = generation if observed.state == "value" else observed.stamp.generation
    generation = _write_if_unchanged(store, expected_generation)
    if not generation:
        raise PcnetError(f"Another run is using {url}; stop it, or choose another --workdir.")
    return generation


@contextlib.contextmanager
def hold_lease(url: str) -> Iterator[None]:
    """Holds the lock of the directory at `url`, or raises PcnetError if a live run has it.

    If the lease expires and another run takes it, this process is killed before it can write another checkpoint.
    """
    import tensorstore  # noqa: PLC0415 - only buckets need it directly

    store = tensorstore.KvStore.open(f"{url.rstrip('/')}/").result()
    is_released = threading.Event()
    generation = _acquire(store, url)

    def renew_lease() -> None:
        nonlocal generation
        while not is_released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(ValueError):  # TensorStore's error for a request that failed
                generation = _write_if_unchanged(store, generation)
                if not generation:
                    _log.error("pcnet: error: Another run has taken over %s, so this one stops.", url)
                    os.kill(os.getpid(), signal.SIGKILL)

    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        is_released.set()
        renewal_thread.join()
        with contextlib.suppress(ValueError):
            store.write(_LOCK_KEY, None, if_equal=generation).result()
