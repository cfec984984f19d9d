"""Lists dataset files, and pairs images with their label files by name."""

import os
import unicodedata
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files

_SPLIT_SYNONYMS = ({"train", "trn", "training"}, {"val", "valid", "validation"}, {"test"})
SPLITS = frozenset().union(*_SPLIT_SYNONYMS)


class Pairing(NamedTuple):
    """The result of matching images with label files.

    Attributes:
        pairs: the (image file, label file) of each sample name.
        problems: a message for each file that is left out.
    """

    pairs: dict[str, tuple[Path, Path]]
    problems: list[str]


def is_system_file(name: str) -> bool:
    """Returns whether `name` is a hidden file, or a directory that archivers and file managers create."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_files(directory: Path, suffixes: Collection[str] | None = images.SUFFIXES, recurse: bool = True) -> list[Path]:
    """Returns the sorted paths of the files in `directory`, except system files.

    Args:
        directory: symbolic links under it are followed, and each real directory is visited once.
        suffixes: the lower-case suffixes to include, or None for all. The default is the image suffixes.
        recurse: whether to include subdirectories.
    """
    paths = []
    visited_directories = set()
    for parent, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_parent)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if recurse and not is_system_file(name))
        for name in file_names:
            if (suffixes is None or os.path.splitext(name)[1].lower() in suffixes) and not is_system_file(name):
                paths.append(Path(parent, name))
    # This key gives the same order as comparing `Path`s, and is faster.
    return sorted(paths, key=lambda path: os.path.normcase(path).split(os.sep))


def list_subdirectories(directory: Path) -> list[Path]:
    """Returns the sorted direct subdirectories, except system directories."""
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_system_file(path.name))


def find_subdirectory(parent: Path, names: Iterable[str], suffixes: Collection[str] = images.SUFFIXES) -> Path | None:
    """Returns the first subdirectory among the lower-case `names`, in any case, that has a file with such a suffix."""
    directory_by_name = {directory.name.lower(): directory for directory in list_subdirectories(parent)}
    candidates = (directory_by_name[name] for name in names if name in directory_by_name)
    return next((directory for directory in candidates if list_files(directory, suffixes)), None)


def read_nonblank_lines(path: Path) -> list[str]:
    """Returns the stripped lines of a UTF-8 list file, without blank ones."""
    return list(filter(None, map(str.strip, files.read_text(path).splitlines())))


def get_relative_stem(directory: Path, path: Path) -> str:
    """Returns `path` relative to `directory`, without its suffix. It is in NFC, since macOS decomposes accents."""
    return unicodedata.normalize("NFC", path.relative_to(directory).with_suffix("").as_posix())


def parse_stem(reference: str) -> str:
    """Returns a path from a label file in the form of `get_relative_stem`. It may have either kind of slash."""
    return unicodedata.normalize("NFC", PureWindowsPath(reference).with_suffix("").as_posix())


def is_split(name: str, split: str) -> bool:
    """Returns whether `name` is `split` or a synonym of it, such as `valid` for `val`."""
    return name == split or any({name.lower(), split.lower()} <= synonyms for synonyms in _SPLIT_SYNONYMS)


def get_split_directory(parent: Path, split: str) -> Path:
    """Returns the subdirectory named `split` or a synonym, or `parent` for an empty `split`. It may not exist."""
    if not split or (parent / split).is_dir():
        return parent / split
    matches = (directory for directory in list_subdirectories(parent) if is_split(directory.name, split))
    return next(matches, parent / split)


def find_referenced_image(reference: str, directories: Collection[Path]) -> Path | None:
    """Returns the image that a label file refers to, or None if it is in none of `directories`.

    `reference` may be percent-encoded, or a path on another machine. Its whole path is tried before its file name.
    """
    # PureWindowsPath splits at both kinds of slash.
    paths = [PureWindowsPath(reference), PureWindowsPath(urllib.parse.unquote(reference))]
    names = ["/".join(path.parts[1:] if path.anchor else path.parts) for path in paths]
    names += [path.name for path in paths]
    variants = []
    for name in names:  # macOS decomposes accents in file names.
        variants += [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    candidates = (directory / name for name in dict.fromkeys(variants) for directory in directories)
    return next(filter(os.path.isfile, candidates), None)


def collect_unique_images(resolved_references: Iterable[tuple[str, Path]]) -> set[Path]:
    """Returns the files of (reference, image file) pairs. Raises PcnetError if two references resolve to one file."""
    reference_by_file: dict[Path, str] = {}
    for reference, image_file in resolved_references:
        previous_reference = reference_by_file.setdefault(image_file, reference)
        if previous_reference != reference:
            raise PcnetError(
                f"Both {previous_reference} and {reference} resolve to {image_file}; put each image at the path that "
                "the label file lists."
            )
    return set(reference_by_file)


def index_paths(paths: Iterable[Path], key: Callable[[Path], str]) -> dict[str, Path]:
    """Returns `paths` by `key(path)`. Raises PcnetError if two paths have the same key."""
    path_by_key: dict[str, Path] = {}
    for path in paths:
        previous_path = path_by_key.setdefault(key(path), path)
        if previous_path != path:
            raise PcnetError(f"{previous_path} and {path} have the same sample name; rename or remove one.")
    return path_by_key


def pair_files(image_files: Mapping[str, Path], label_files: Mapping[str, Path]) -> Pairing:
    """Pairs files by sample name. Raises PcnetError if there are files of both kinds, but no name matches."""
    problems = [f"{path} has no labels" for name, path in image_files.items() if name not in label_files]
    problems += [f"{path} has no image" for name, path in label_files.items() if name not in image_files]
    pairs = {name: (path, label_files[name]) for name, path in image_files.items() if name in label_files}
    if not pairs and image_files and label_files:
        raise PcnetError(
            f"No image has a label file of the same name (for example, {next(iter(image_files.values()))} and "
            f"{next(iter(label_files.values()))}); rename them, or pass --image_pattern and --mask_pattern."
        )
    return Pairing(pairs, problems)


def pair_by_function(image_files: Mapping[str, Path], get_label_file: Callable[[Path], Path]) -> Pairing:
    """Pairs each image with `get_label_file(image_file)`, if that file exists."""
    pairing = Pairing({}, [])
    for name, image_file in image_files.items():
        label_file = get_label_file(image_file)
        if label_file.is_file():
            pairing.pairs[name] = image_file, label_file
        else:
            pairing.problems.append(f"{image_file} has no labels")
    return pairing
