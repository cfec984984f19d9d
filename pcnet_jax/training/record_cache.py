"""The cache of datasets as TFDS records. They contain the user's images, so the cache is private and entries expire."""

import contextlib
import fcntl
import functools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from pcnet_jax.storage import files

_MAX_UNUSED_SECONDS = 30 * 24 * 3600


def _get_usage_lock_path(directory: Path) -> Path:
    """Returns the file on which each process that reads `directory` holds a shared lock."""
    return directory.with_name(f"{directory.name}.used")


@functools.cache
def _lock_until_exit(path: Path) -> None:
    fcntl.flock(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def _remove_unless_in_use(directory: Path) -> None:
    with contextlib.suppress(OSError), _get_usage_lock_path(directory).open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory)


def get_or_build(dataset_key: str, version_key: str, build_fn: Callable[[Path], None]) -> Path:
    """Returns the directory of a dataset's records, and evicts outdated entries.

    Other versions of the same dataset, and entries that were not used for 30 days, are removed unless a run reads them.

    Args:
        dataset_key: identifies the dataset across edits.
        version_key: changes when the dataset's files change.
        build_fn: writes the records to the directory that it receives. It is called only on a cache miss.
    """
    root = files.get_cache_directory("tfds")
    directory = root / f"{dataset_key}-{version_key}"
    with files.wrap_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):  # The cache belongs to another user.
            root.chmod(0o700)
        _lock_until_exit(_get_usage_lock_path(directory))
    for entry in root.iterdir():
        with contextlib.suppress(OSError):
            is_expired = time.time() - entry.stat().st_mtime > _MAX_UNUSED_SECONDS
            is_same_dataset = entry.name.startswith(f"{dataset_key}-")
            if entry.is_dir() and entry != directory and (is_expired or is_same_dataset):
                _remove_unless_in_use(entry)
    os.utime(files.build_cache_directory(directory, build_fn))
    return directory
