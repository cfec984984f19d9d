"""A locked results directory, with the operations that keep each result's files consistent with its record."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from jaxtyping import Integer

from pcnet_jax.batch.state import annotations
from pcnet_jax.batch.state.records import ClassStatistics, LabelMeState, ResultRecord
from pcnet_jax.data.formats import instance_files
from pcnet_jax.data.formats.instance_files import ImageInstances
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.result_paths import RESULT_SUBDIRECTORIES, ResultFileKind, to_portable_name
from pcnet_jax.errors import PcnetError
from pcnet_jax.migrations.journals import migrate_journal
from pcnet_jax.storage import files
from pcnet_jax.storage.journal import OutputDirectory
from pcnet_jax.storage.paths import get_relative_path
from pcnet_jax.structures import components
from pcnet_jax.structures.instances import assign_instance_ids

_log = logging.getLogger(__name__)

BACKUP_DIRECTORY_NAME = "set-aside"
OUTPUT_SUBDIRECTORIES = RESULT_SUBDIRECTORIES | {BACKUP_DIRECTORY_NAME}
# The metadata key of the directory's (label, class name) pairs.
CLASSES_KEY = "classes"
_LOCK_NAME = ".pcnet-lock"


class RenderedResult(NamedTuple):
    """A result that is ready to be written. `contents` is keyed by file name."""

    record: ResultRecord
    contents: dict[str, bytes]
    class_statistics: tuple[ClassStatistics, ...]


class ResultStore:
    """Reads and writes the results in a directory. Create it with `open_result_store`, which holds the lock.

    Attributes:
        directory: the files and their journal.
        backed_up_files: the original names of the files that this run has moved to `backup_directory`.
    """

    def __init__(self, path: Path, host_index: int = 0) -> None:
        self.directory = OutputDirectory(path.resolve(), host_index)
        if host_index == 0:
            self.directory.finish_moves()
            migrate_journal(self.directory, to_portable_name)
            self.directory.merge_host_journals()
            files.remove_partial_files(self.directory.path, OUTPUT_SUBDIRECTORIES)
        self.backed_up_files: list[str] = []
        self._parsed_records: dict[str, tuple[dict[str, Any], ResultRecord]] = {}

    @property
    def classes(self) -> dict[int, str]:
        """The class names by label, which apply to every mask in the directory."""
        return dict(self.directory.metadata[CLASSES_KEY])

    @functools.cached_property
    def backup_directory(self) -> Path:
        """A new numbered subdirectory of `set-aside/` for this run."""
        return files.find_unused_path(lambda number: self.directory.path / BACKUP_DIRECTORY_NAME / str(number))

    def get_record(self, name: str) -> ResultRecord | None:
        """Returns the latest record of a result. Each journal entry is parsed once."""
        entry = self.directory.records.get(name)
        if entry is None:
            return None
        parsed_entry, record = self._parsed_records.get(name, (None, None))
        if parsed_entry is not entry:
            record = ResultRecord.from_json(entry)
            self._parsed_records[name] = entry, record
        return record

    def list_records(self) -> list[ResultRecord]:
        """Returns the latest record of every result, sorted by name."""
        return list(filter(None, map(self.get_record, sorted(self.directory.records))))

    def save_record(self, record: ResultRecord) -> None:
        """Appends `record` to the journal, unless it equals the result's latest record."""
        entry = record.to_json()
        if entry != self.directory.records.get(record.name):
            self.directory.append_entry(entry)

    def get_path(self, record: ResultRecord, kind: ResultFileKind) -> Path:
        return self.directory.path / record.get_file_name(kind)

    def has_file(self, record: ResultRecord, kind: ResultFileKind) -> bool:
        return self.directory.has_file(record.get_file_name(kind))

    def get_source_path(self, record: ResultRecord) -> Path:
        """Returns the absolute path of the result's image or video."""
        return Path(os.path.normpath(os.path.join(self.directory.path, record.source_link)))

    def get_labelme_image_link(self, record: ResultRecord) -> str:
        """Returns the `imagePath` of the result's LabelMe file: the path to its image, or to its saved frame."""
        image_path = self.get_path(record, "frame") if record.is_frame else self.get_source_path(record)
        return get_relative_path(self.get_path(record, "labelme").parent, image_path)

    def write(self, result: RenderedResult) -> None:
        """Writes a result's files, between a record that is not done and one that is."""
        record = result.record
        if record.name not in self.directory.records:
            # Once the record exists, any user's file with one of its file names would count as its correction.
            self.directory.check_writable(dict.fromkeys(record.file_names) | result.contents)
        self.save_record(record.replace(is_done=False))
        self.directory.write_files(result.contents)
        if record.labelme_state is LabelMeState.PENDING:
            record = record.replace(labelme_state=LabelMeState.WRITTEN)
        self.save_record(record.replace(is_done=True, class_statistics=result.class_statistics))

    def move_to_backup(self, file_names: Iterable[str]) -> None:
        """Moves the existing files among `file_names` to `backup_directory`."""
        for file_name in file_names:
            if self.directory.has_file(file_name):
                files.move(self.directory.path / file_name, self._find_backup_path(file_name))
                self.backed_up_files.append(file_name)

    def _find_backup_path(self, file_name: str) -> Path:
        # A name can pass from one result to another during a run, and so be backed up twice.
        return files.find_unused_path(lambda depth: self.backup_directory / ("again/" * depth) / file_name, start=0)

    def rename_result(self, record: ResultRecord, new_name: str) -> None:
        """Renames a result's files and record. Files that already have the new names are moved to the backup."""
        renamed_record = record.replace(name=new_name)
        moves = dict(zip(record.file_names, renamed_record.file_names, strict=True))
        self.move_to_backup(target for source, target in moves.items() if self.directory.has_file(source))
        self.directory.move_files(moves, renamed_record.to_json() | {"drop": record.name})
        if "/" in record.name:
            for file_name in moves:
                with contextlib.suppress(OSError):  # only an empty subdirectory is removed
                    (self.directory.path / file_name).parent.rmdir()

    def relink_labelme_file(self, record: ResultRecord) -> None:
        """Updates the `imagePath` of the result's LabelMe file, and changes nothing else in it."""
        file_name, path = record.get_file_name("labelme"), self.get_path(record, "labelme")
        with contextlib.suppress(FileNotFoundError, PcnetError):  # a malformed file is reported as a correction
            document, image_link = files.read_json(path), self.get_labelme_image_link(record)
            if not isinstance(document, dict) or document.get("imagePath") == image_link:
                return
            content = files.encode_json(document | {"imagePath": image_link})
            if self.directory.is_unmodified(file_name):
                self.directory.write_files({file_name: content})
            else:
                files.rewrite_bytes(path, content)

    def read_label_map(self, record: ResultRecord) -> Integer[np.ndarray, "h w"]:
        """Reads the mask of a finished result."""
        path = self.get_path(record, "mask")
        if record.correction_kind:
            return annotations.read_edited_mask(path, self.classes)
        return mask_files.read_raw_mask(path).values

    def read_instances(self, record: ResultRecord) -> ImageInstances:
        """Reads the instances of a finished result. Outdated measurements are recomputed and saved."""
        classes, file_name = self.classes, record.get_file_name("objects")
        try:
            document = files.read_json(self.directory.path / file_name)
        except FileNotFoundError:
            document = instance_files.to_document(self._find_instances_in_mask(record))
        if not instance_files.has_current_measurements(document):
            document = instance_files.to_document(instance_files.from_document(document, classes))
            if self.directory.is_unmodified(file_name):
                self.directory.write_files({file_name: files.encode_json(document)})
        return instance_files.from_document(document, classes)

    def _find_instances_in_mask(self, record: ResultRecord) -> ImageInstances:
        """Returns the connected components of a result without an instance file, scored by their class's peak."""
        label_map, classes = self.read_label_map(record), self.classes
        scores = {statistics.label: statistics.peak_probability for statistics in record.class_statistics}
        instances = components.find_instances(label_map, {label: classes[label] for label in scores})
        instances = [dataclasses.replace(instance, score=scores[instance.label]) for instance in instances]
        instances.sort(key=lambda instance: -instance.score)
        height, width = label_map.shape
        return ImageInstances(assign_instance_ids(instances), (height, width), bool(record.correction_kind))


@contextlib.contextmanager
def _hold_lock(lock_path: Path) -> Iterator[None]:
    """Waits for an operating-system file lock and holds it. The system releases it if the process is killed."""
    lock = filelock.FileLock(lock_path)
    with files.wrap_write_errors(lock_path.parent):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            _log.warning("Waiting for another run to release the lock on %s.", lock_path.parent)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def open_result_store(path: Path, host_index: int = 0) -> Iterator[ResultStore]:
    """Locks the results directory at `path` against other jobs, and yields its store.

    Host 0 opens the directory first, which migrates it and recovers from an interrupted run. The job's other hosts
    then open it to write their shards.
    """
    with _hold_lock(path / (f"{_LOCK_NAME}-{host_index}" if host_index else _LOCK_NAME)):
        if host_index == 0:
            # The workers of a previous job keep running for a while after its host 0 has failed.
            for worker_lock_path in list(path.glob(f"{_LOCK_NAME}-*")):
                with _hold_lock(worker_lock_path):
                    pass
        yield ResultStore(path, host_index)
