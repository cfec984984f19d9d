"""Read-only access to the input files and the results directory, as they are before a run changes anything."""

import contextlib
import functools
import os
import posixpath
from pathlib import Path
from typing import NamedTuple

from pcnet_jax.batch.state import corrections
from pcnet_jax.batch.state.records import UNKNOWN_HASH, ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data.formats import labelme
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import fingerprints
from pcnet_jax.storage.paths import get_relative_path


class FileLocation(NamedTuple):
    """Identifies a directory entry. It is equal for all paths that reach the entry through symlinked directories."""

    real_directory: str
    name: str


class FileFingerprint(NamedTuple):
    """Identifies a version of a file. Both fields are empty if the file cannot be read."""

    stat_fingerprint: str
    content_hash: str


class FileView:
    """Answers the planner's queries lazily, so that a file is read only if the plan depends on it.

    Attributes:
        directory: the path of the results directory.
        get_fingerprint: returns a file's `FileFingerprint`. The content is hashed only if no record has its stat
            fingerprint.
        get_location: returns a file's `FileLocation`.
        resolve_link: returns the absolute path of a record's `source_link`.
        has_file, is_unmodified, is_user_modified, check_writable: the read-only methods of `OutputDirectory`.
    """

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._hash_by_stat_fingerprint = {
            record.stat_fingerprint: record.content_hash for record in store.list_records() if record.content_hash
        }
        self._resolve_directory = functools.cache(os.path.realpath)
        self._get_directory_link = functools.cache(lambda directory: get_relative_path(self.directory, Path(directory)))

        self.directory = store.directory.path
        self.get_fingerprint = functools.cache(self._compute_fingerprint)
        self.get_location = functools.cache(self._compute_location)
        self.resolve_link = functools.cache(lambda link: Path(os.path.normpath(os.path.join(self.directory, link))))
        self.has_file = store.directory.has_file
        self.is_unmodified = store.directory.is_unmodified
        self.is_user_modified = store.directory.is_user_modified
        self.check_writable = store.directory.check_writable

    def _compute_fingerprint(self, path: Path) -> FileFingerprint:
        try:
            stat_fingerprint = fingerprints.compute_stat_fingerprint([path])
            content_hash = self._hash_by_stat_fingerprint.get(stat_fingerprint) or fingerprints.hash_file(path)
        except OSError:
            return FileFingerprint("", UNKNOWN_HASH)
        return FileFingerprint(stat_fingerprint, content_hash)

    def _compute_location(self, path: Path) -> FileLocation:
        directory, name = os.path.split(path)
        return FileLocation(self._resolve_directory(directory), name)

    def hash_content(self, path: Path) -> str:
        """Returns a file's content hash, or `UNKNOWN_HASH` if it cannot be read."""
        return self.get_fingerprint(path).content_hash

    def get_link(self, path: Path) -> str:
        """Returns the path from the results directory to a file, as `ResultRecord.source_link` stores it."""
        directory, name = os.path.split(path)
        return posixpath.normpath(f"{self._get_directory_link(directory)}/{name}")

    def find_correction(self, record: ResultRecord) -> corrections.Correction | None:
        return corrections.find_correction(self._store, record)

    def is_correction_older(self, record: ResultRecord, label_file: Path) -> bool:
        return corrections.is_correction_older(self._store, record, label_file)

    def read_class_names(self, label_file: Path) -> frozenset[str]:
        """Returns the class names in a LabelMe file, or an empty set if it cannot be read."""
        with contextlib.suppress(PcnetError, OSError):  # the error is reported when its image is processed
            return labelme.read_class_names(label_file)
        return frozenset()
