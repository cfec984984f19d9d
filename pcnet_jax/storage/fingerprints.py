"""Fingerprints of values and files: 32 hexadecimal digits of SHA-256."""

import hashlib
import itertools
import json
import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_DIGIT_COUNT = 32


def compute_fingerprint(**fields: Any) -> str:
    """Returns a fingerprint of `fields` as canonical JSON, for cache keys and comparisons.

    The order of fields and of dictionary keys does not matter, and a tuple equals a list. A cache passes a version
    constant as one field, and increments it when the cached computation changes.

    Args:
        **fields: JSON values. They may also contain buffers, paths, sets, and NumPy arrays and scalars.

    Raises:
        TypeError: for any other value. Convert a dataclass with `dataclasses.asdict`.
    """
    canonical_json = json.dumps(fields, sort_keys=True, separators=(",", ":"), default=_to_json_value)
    return hash_bytes(canonical_json.encode())


def _to_json_value(value: Any) -> Any:
    if isinstance(value, bytes | memoryview):
        return {"sha256": hash_bytes(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"Cannot fingerprint a value of type {type(value).__name__}: {value!r}.")


def compute_stored_fingerprint(*parts: Any) -> str:
    """Returns a fingerprint in the serialization that exports, work directories, supports and journals store.

    The serialization is frozen: buffers are hashed as they are, and other parts as their `repr`, with a comma between
    adjacent numbers. Pass only built-in types, because renaming a class changes its `repr`.
    """
    state = hashlib.sha256()
    for previous, part in itertools.pairwise((None, *parts)):
        if isinstance(previous, numbers.Number) and isinstance(part, numbers.Number):
            state.update(b",")
        state.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
    return state.hexdigest()[:_DIGIT_COUNT]


def hash_bytes(content: bytes | memoryview) -> str:
    """Returns the content hash of a buffer."""
    return hashlib.sha256(content).hexdigest()[:_DIGIT_COUNT]


def hash_file(path: Path) -> str:
    """Returns `hash_bytes` of a file's content, without loading the whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGIT_COUNT]


def compute_stat_fingerprint(paths: Iterable[Path]) -> str:
    """Returns a fingerprint of the files' real paths, sizes and timestamps, which journals store.

    It includes the change time, which detects edits that restore the modification time.
    """
    stats = ((os.path.realpath(path), path.stat()) for path in paths)
    return compute_stored_fingerprint([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
