"""Atomic writes, the cache directory, and JSON and text files whose errors name the file."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from etils import epath

PathLike = str | os.PathLike[str]
# The exceptions that result from accessing a parsed document with an unexpected structure.
MALFORMED_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
# An exceeded quota or file size limit is handled like a full disk.
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SIZE_MANIFEST_NAME = ".sizes.json"


class WriteError(OSError):
    """A write failure, such as a full disk, that later writes would also meet. It therefore ends the whole run."""

    def __init__(self, directory: PathLike, cause: str) -> None:
        super().__init__(
            f"Could not write to {directory} ({cause}). Previously saved files are intact; free up space, and run "
            "this again."
        )


@contextlib.contextmanager
def wrap_write_errors(directory: PathLike) -> Iterator[None]:
    """Converts a full-disk error in the block to a `WriteError` that names `directory`."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        # Libraries written in C++ and Rust give the errno only as text.
        for cause in map(os.strerror, _DISK_FULL_ERRNOS):
            if cause in str(error):
                raise WriteError(directory, cause) from error
        raise


@contextlib.contextmanager
def wrap_parse_errors(path: Path, file_format: str) -> Iterator[None]:
    """Converts `MALFORMED_DATA_ERRORS` in the block to a `PcnetError` that names `path` and its `file_format`."""
    try:
        yield
    except PcnetError as error:
        raise PcnetError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except MALFORMED_DATA_ERRORS as error:
        raise PcnetError(
            f"{path} is not valid {file_format} ({type(error).__name__}: {error}); save or export it again."
        ) from error


def is_remote(path: PathLike) -> bool:
    """Returns whether `path` is in a Google Cloud Storage bucket."""
    return os.fspath(path).startswith("gs://")


@contextlib.contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a directory, which is renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with wrap_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        elif temporary_path.exists():
            temporary_path.unlink()


def remove_partial_files(directory: Path, subdirectory_names: Iterable[str]) -> None:
    """Removes the temporary files that `open_atomic_path` left when its process was killed. No writer may be running.

    Args:
        directory: searched at its top level only.
        subdirectory_names: subdirectories of `directory`, searched recursively.
    """
    pattern = f".{'[0-9a-f]' * 32}.part"
    nested_paths = (path for name in subdirectory_names for path in (directory / name).rglob(pattern))
    for path in [*directory.glob(pattern), *nested_paths]:
        path.unlink()


def find_unused_path(
    format_path: Callable[[int], Path], *, start: int = 1, is_reusable: Callable[[Path], bool] | None = None
) -> Path:
    """Returns the first `format_path(n)`, counting from `start`, that does not exist or satisfies `is_reusable`."""
    candidates = map(format_path, itertools.count(start))
    return next(path for path in candidates if not path.exists() or (is_reusable and is_reusable(path)))


def move(source: Path, target: Path) -> None:
    """Renames `source` to `target`, creating its parents. Raises `FileExistsError` if `target` exists."""
    if target.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
    with wrap_write_errors(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


def get_cache_directory(name: str) -> Path:
    """Returns the subdirectory `name` of `$PCNET_CACHE`, or else of the platform's cache directory."""
    return Path(os.environ.get("PCNET_CACHE") or platformdirs.user_cache_dir("pcnet-jax")).absolute() / name


def _read_file_sizes(directory: Path) -> dict[str, int]:
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != _SIZE_MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in paths}


def build_cache_directory(directory: Path, build: Callable[[Path], None]) -> Path:
    """Returns `directory`, after building it unless all its files exist with their recorded sizes.

    Args:
        directory: a cache entry. A file lock makes concurrent processes build it only once.
        build: writes the entry's files into an empty temporary directory.
    """
    import filelock  # noqa: PLC0415 - slow to import

    with wrap_write_errors(directory.parent):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory.with_name(f"{directory.name}.lock")):
            with contextlib.suppress(OSError, PcnetError):
                if read_json(directory / _SIZE_MANIFEST_NAME).items() <= _read_file_sizes(directory).items():
                    return directory
            shutil.rmtree(directory, ignore_errors=True)
            with open_atomic_path(directory) as temporary_directory:
                temporary_directory.mkdir(mode=0o700)  # it may hold copies of the user's images
                build(temporary_directory)
                manifest = encode_json(_read_file_sizes(temporary_directory))
                (temporary_directory / _SIZE_MANIFEST_NAME).write_bytes(manifest)
    return directory


def write_bytes(path: "Path | epath.Path", content: bytes) -> None:
    """Writes a file atomically."""
    # A bucket has no rename, but its uploads are already atomic.
    with contextlib.nullcontext(path) if is_remote(path) else open_atomic_path(Path(path)) as target:
        target.write_bytes(content)


def rewrite_bytes(path: Path, content: bytes) -> None:
    """Replaces a file's content atomically, and keeps its modification time, which records the user's last edit."""
    stat = path.stat()
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)
        os.utime(temporary_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def encode_json(value: Any) -> bytes:
    """Returns indented JSON in ASCII, which other tools read correctly under any default encoding."""
    return (json.dumps(value, indent=1) + "\n").encode()


def write_json(path: "Path | epath.Path", value: Any) -> None:
    """Writes `encode_json(value)` atomically."""
    write_bytes(path, encode_json(value))


def read_json(path: "Path | epath.Path") -> Any:
    """Parses a JSON file, or raises a `PcnetError` that names it."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PcnetError(f"{path} is not valid JSON ({error}); export or save it again, as UTF-8.") from error


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte order mark, or raises a `PcnetError` that names it."""
    message = f"{path} is not UTF-8 text; save it again as UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PcnetError(message) from error
    if "\0" in text:  # UTF-16 without a byte order mark also decodes as UTF-8
        raise PcnetError(message)
    return text
