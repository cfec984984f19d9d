"""Finds the label files in the labels directory, and matches each to its image.

A label file stores its image's size and content hash under `HASH_KEY`, so it follows the image through a rename and
never describes another image. A file without that key, such as one from LabelMe, belongs to the image with its name.
"""

import collections
import contextlib
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from pcnet_jax.app.annotations import AnnotationState
from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.formats import class_labels
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.paths import get_relative_path, normalize_name

_log = logging.getLogger(__name__)

HASH_KEY = "imageContentHash"
_DRAFT_DIRECTORY = ".drafts"
_DETACHED_DIRECTORY = ".detached"
_HASH_CACHE_NAME = ".image-hashes"
# In order of precedence, because an interrupted save can leave both files of an image.
_STORED_STATES: tuple[AnnotationState, ...] = ("confirmed", "draft")


class LabelFile(NamedTuple):
    """A label file's summary.

    Attributes:
        name: the image name, derived from `path`.
        is_detached: whether it is in `.detached/`, because its image was replaced.
        counts: its instance count by class name.
        image_hash: the value of `HASH_KEY`, or "" if the file has none.
        image_path: its `imagePath`, made absolute.
        image_dimensions: its `imageHeight` and `imageWidth`, sorted so that EXIF orientation does not matter.
        error: the error message if it cannot be read.
    """

    path: Path
    name: str
    state: AnnotationState
    is_detached: bool = False
    counts: Mapping[str, int] = {}
    image_hash: str = ""
    image_path: str = ""
    image_dimensions: Sequence[int] = ()
    error: str = ""


def _get_group_key(shape: Mapping[str, Any], index: int) -> tuple[str, int | str]:
    """Returns the key that an instance's shapes share: the class name, and the group id or else the shape's index."""
    return class_names.parse_name(shape["label"]), index if shape.get("group_id") is None else str(shape["group_id"])


def _read_summary(file: LabelFile) -> LabelFile:
    """Returns `file` with the fields that come from its content, or with `error`."""
    try:
        with files.wrap_parse_errors(file.path, "LabelMe JSON"):
            document = files.read_json(file.path)
            groups = {_get_group_key(shape, index) for index, shape in enumerate(document["shapes"])}
            counts = collections.Counter(name for name, _ in groups)
            link = PureWindowsPath(document.get("imagePath") or "").as_posix()
            return file._replace(
                counts={name: counts[name] for name in sorted(class_labels.filter_foreground_names(counts))},
                image_hash=str(document.get(HASH_KEY, "")),
                image_path=os.path.normpath(file.path.parent.resolve() / link),
                image_dimensions=sorted(int(document.get(key) or 0) for key in ("imageHeight", "imageWidth")),
            )
    except PcnetError as error:
        return file._replace(error=str(error))


def _hash_if_readable(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return fingerprints.hash_file(path)
    return None


def match_labels(
    label_files: Sequence[LabelFile], hash_image: Callable[[str], str], get_candidates: Callable[[str], Collection[str]]
) -> dict[Path, str]:
    """Matches label files to images: first by name, and then by content hash.

    Args:
        label_files: in order of precedence.
        hash_image: returns the content hash of the image with this name, or "" if there is none.
        get_candidates: returns the names of the images that may have this content hash.

    Returns:
        The image name by label file path. Files without an image are omitted.
    """
    matches = {
        file.path: file.name
        for file in label_files
        if not file.is_detached and (not file.image_hash or hash_image(file.name) == file.image_hash)
    }
    matched_names = set(matches.values())
    for file in label_files:
        if file.path in matches or not file.image_hash:
            continue
        for name in (file.name, *get_candidates(file.image_hash)):
            if name not in matched_names and hash_image(name) == file.image_hash:
                matches[file.path] = name
                matched_names.add(name)
                break
    return matches


class LabelFileManager:
    """Finds and moves the label files in `directory`, for the images in `image_paths`, which are keyed by name."""

    def __init__(self, directory: Path, image_paths: Mapping[str, Path]) -> None:
        self._directory, self._image_paths = directory, image_paths
        # Both are keyed by the image file's stat fingerprint.
        self._hashes: dict[str, str] = {}
        self._stored_hashes: Mapping[str, str] = {}
        with contextlib.suppress(OSError, PcnetError):
            self._stored_hashes = files.read_json(directory / _HASH_CACHE_NAME)
        # The last summary that was read, with its file's content hash. An edit checks that file before and after SAM.
        self._last_summary: tuple[str, LabelFile] | None = None

    def hash_image(self, name: str) -> str:
        """Returns `SIZE-DIGEST` of the image's file, or "" if it cannot be read. An unchanged file is read once."""
        with contextlib.suppress(KeyError, OSError):
            path = self._image_paths[name]
            key = fingerprints.compute_stat_fingerprint([path])
            if key not in self._hashes:
                stored_hash = self._stored_hashes.get(key)
                self._hashes[key] = stored_hash or f"{path.stat().st_size}-{fingerprints.hash_file(path)}"
            return self._hashes[key]
        return ""

    def _get_state_directory(self, state: AnnotationState) -> Path:
        return self._directory if state == "confirmed" else self._directory / _DRAFT_DIRECTORY

    def get_path(self, name: str, state: AnnotationState) -> Path:
        return self._get_state_directory(state) / f"{name}.json"

    def locate(self, name: str) -> LabelFile | None:
        """Returns the image's label file, without reading it."""
        candidates = (LabelFile(self.get_path(name, state), name, state) for state in _STORED_STATES)
        return next((file for file in candidates if file.path.exists()), None)

    def read(self, name: str) -> LabelFile | None:
        """Returns the summary of the image's label file. The last file read is parsed again only if it has changed."""
        file = self.locate(name)
        if file is None:
            return None
        content_hash = _hash_if_readable(file.path)
        if self._last_summary:
            last_hash, last_file = self._last_summary
            if (last_hash, last_file.path) == (content_hash, file.path):
                return last_file
        file = _read_summary(file)
        if content_hash and content_hash == _hash_if_readable(file.path):  # it did not change while it was parsed
            self._last_summary = content_hash, file
        return file

    def list_all(self) -> list[LabelFile]:
        """Returns every label file in order of precedence, without reading it."""
        roots = [(self._get_state_directory(state), state, False) for state in _STORED_STATES]
        for state in _STORED_STATES:
            numbered_roots = sorted((self._directory / _DETACHED_DIRECTORY / state).glob("*"), reverse=True)
            roots += [(root, state, True) for root in numbered_roots]
        return [
            LabelFile(path, path.relative_to(root).as_posix()[: -len(".json")], state, is_detached)
            for root, state, is_detached in roots
            for path in discovery.list_files(root, {".json"})
        ]

    def _update_link(self, path: Path, image_path: Path, image_hash: str) -> None:
        """Rewrites the image path and the image hash in the label file at `path`."""
        document = files.read_json(path) | {
            "imagePath": get_relative_path(path.parent, image_path),
            HASH_KEY: image_hash,
        }
        files.rewrite_bytes(path, json.dumps(document).encode())

    def detach(self, file: LabelFile) -> Path:
        """Moves a label file to `.detached/`, which dataset readers skip, and returns its new path."""
        root = self._directory / _DETACHED_DIRECTORY / file.state
        target = files.find_unused_path(lambda number: root / str(number) / f"{file.name}.json")
        files.move(file.path, target)
        self._update_link(target, Path(file.image_path), file.image_hash)
        return target

    def warn_replaced(self, names: Collection[str]) -> None:
        if names:
            _log.warning(
                "The content of %s differs from the image that was labelled. Those labels were moved to %s; they "
                "are restored if the labelled image is restored.",
                format_truncated_list(names),
                self._directory / _DETACHED_DIRECTORY,
            )

    def _add_missing_hashes(self, label_files: Sequence[LabelFile]) -> list[LabelFile]:
        """Stores the hash in each file without one, if the image with its name or `imagePath` has its dimensions."""
        name_by_path = {os.path.abspath(path): name for name, path in self._image_paths.items()}

        def add_hash(file: LabelFile) -> LabelFile:
            name = file.name if file.name in self._image_paths else name_by_path.get(file.image_path)
            with contextlib.suppress(PcnetError, OSError):
                if name and sorted(images.read_image_shape(self._image_paths[name])) == file.image_dimensions:
                    self._update_link(file.path, self._image_paths[name], self.hash_image(name))
                    return _read_summary(file)
            return file

        return [file if file.image_hash or file.error else add_hash(file) for file in label_files]

    def attach_all(self) -> dict[str, LabelFile]:
        """Renames each label file to its image's current name, and returns the files by that name."""
        label_files = self._add_missing_hashes([_read_summary(file) for file in self.list_all()])
        names_by_size = collections.defaultdict(list)
        for name, path in self._image_paths.items():
            with contextlib.suppress(OSError):
                names_by_size[str(path.stat().st_size)].append(name)
        matches = match_labels(label_files, self.hash_image, lambda key: names_by_size[key.partition("-")[0]])
        self._move_to_matched_images(label_files, matches)

        unmoved_files = {file.path: file for file in label_files if matches.get(file.path) == file.name}
        candidate_names = {file.name for file in label_files}.union(matches.values())
        attached_files = {}
        for name in sorted(candidate_names & self._image_paths.keys()):
            if located := self.locate(name):
                file = unmoved_files.get(located.path) or _read_summary(located)
                if file.image_hash and file.image_path != os.path.abspath(self._image_paths[name]):
                    self._update_link(file.path, self._image_paths[name], file.image_hash)
                    file = _read_summary(file)
                attached_files[name] = file
        if self._hashes != self._stored_hashes:
            files.write_json(self._directory / _HASH_CACHE_NAME, self._hashes)
        return attached_files

    def _move_to_matched_images(self, label_files: Sequence[LabelFile], matches: Mapping[Path, str]) -> None:
        """Moves matched files to their images' names, and detaches the files of replaced images.

        Every move goes through `.detached/`, so two images may swap names, and the next start completes an interrupted
        move. The file of a missing or unreadable image stays, unless another image has its name.
        """
        readable_names = {normalize_name(name) for name, path in self._image_paths.items() if os.access(path, os.R_OK)}
        moves, replaced_names = [], []
        for file in label_files:
            matched_name = matches.get(file.path)
            if matched_name and (file.is_detached or matched_name != file.name):
                source = file.path if file.is_detached else self.detach(file)
                moves.append((source, self.get_path(matched_name, file.state)))
            elif not matched_name and not file.is_detached and normalize_name(file.name) in readable_names:
                self.detach(file)
                replaced_names.append(file.name)
        for source, target in moves:
            files.move(source, target)
        self.warn_replaced(replaced_names)
