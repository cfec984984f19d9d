"""Portable forms of the file paths and names that output files store."""

import os
import unicodedata
from pathlib import Path


def get_relative_path(directory: Path, target: Path) -> str:
    """Returns the path from `directory` to `target` with forward slashes, or `target` if it is on another drive."""
    try:
        return Path(os.path.relpath(target, directory.resolve())).as_posix()
    except ValueError:
        return target.as_posix()


def normalize_name(name: str) -> str:
    """Returns the key by which file systems that ignore case and Unicode normalization compare `name`."""
    return unicodedata.normalize("NFC", name).casefold()
