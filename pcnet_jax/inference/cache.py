"""A size-limited cache of arrays, in memory or on disk."""

import collections
import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pcnet_jax.storage import files

Arrays = Sequence[Any]  # NumPy or JAX arrays.

_ENTRY_OVERHEAD_BYTES = 4096  # One disk block, so that the number of tiny entries is limited too.


class ArrayCache:
    """A thread-safe LRU cache from a key to a sequence of arrays.

    On disk, it never evicts an entry that this instance has used. A sequential pass over more images than fit therefore
    hits on its first part the next time; with plain LRU, each miss would evict an entry that is needed later.

    Args:
        max_bytes: the size limit. On disk, the cache also grows by at most half of the free space.
        directory: where each entry is stored as a safetensors file, or None to keep the entries in memory.
    """

    def __init__(self, max_bytes: float, directory: Path | None = None) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._memory_entries: dict[str, Arrays] = {}
        self._pinned_keys: set[str] = set()
        # Ordered from the least to the most recently used.
        self._entry_bytes = collections.OrderedDict(_list_entry_sizes(directory) if directory else ())
        self._total_bytes = sum(self._entry_bytes.values())
        self._max_bytes = max_bytes
        if directory:
            self._max_bytes = min(max_bytes, self._total_bytes + _get_free_bytes(directory) / 2)
        self._evict_until_fits(0)

    def get_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Returns the arrays for `key`. On a miss it calls `compute`, and stores the result if it fits."""
        cached_arrays = self._read_entry(key)
        arrays = compute() if cached_arrays is None else cached_arrays
        with self._lock:
            self._total_bytes -= self._entry_bytes.pop(key, 0)
            byte_count = _ENTRY_OVERHEAD_BYTES + sum(array.nbytes for array in arrays)
            if not self._evict_until_fits(byte_count):
                self._delete_entry(key)
                return arrays
            self._entry_bytes[key] = byte_count
            self._total_bytes += byte_count
            if self.directory:
                self._pinned_keys.add(key)
            else:
                self._memory_entries[key] = arrays
        if self.directory and cached_arrays is None:
            _write_entry(self.directory / key, arrays)
        return arrays

    def _read_entry(self, key: str) -> Arrays | None:
        if not self.directory:
            return self._memory_entries.get(key)
        try:
            tensors = safetensors.numpy.load_file(self.directory / key)
            os.utime(self.directory / key)
        except (OSError, safetensors.SafetensorError):  # The file is missing, or a crash truncated it.
            return None
        return [tensors[str(index)] for index in range(len(tensors))]

    def _evict_until_fits(self, byte_count: int) -> bool:
        """Evicts the least recently used entries, and returns whether `byte_count` more bytes now fit."""
        while byte_count <= self._max_bytes < self._total_bytes + byte_count:
            oldest_key = next(iter(self._entry_bytes))
            if oldest_key in self._pinned_keys:
                break
            self._total_bytes -= self._entry_bytes.pop(oldest_key)
            self._delete_entry(oldest_key)
        return self._total_bytes + byte_count <= self._max_bytes

    def _delete_entry(self, key: str) -> None:
        self._memory_entries.pop(key, None)
        if self.directory:
            with contextlib.suppress(OSError):
                (self.directory / key).unlink()


def _write_entry(path: Path, arrays: Arrays) -> None:
    """Writes an entry atomically. A failure is ignored, because it only causes a later miss."""
    tensors = {str(index): np.ascontiguousarray(array) for index, array in enumerate(arrays)}
    with contextlib.suppress(OSError, safetensors.SafetensorError), files.open_atomic_path(path) as temporary_path:
        safetensors.numpy.save_file(tensors, temporary_path)


def _list_entry_sizes(directory: Path) -> list[tuple[str, int]]:
    """Creates `directory` if necessary, and returns each entry's key and size in bytes, least recently used first."""
    entries = []
    with contextlib.suppress(OSError):
        # The directory is private because the entries include downscaled copies of the user's images.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry in os.scandir(directory):
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                entries.append((entry.stat().st_mtime_ns, entry.name, _ENTRY_OVERHEAD_BYTES + entry.stat().st_size))
    return [(key, byte_count) for _, key, byte_count in sorted(entries)]


def _get_free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free if directory.is_dir() else 0
