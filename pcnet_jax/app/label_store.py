"""The labels directory. Every change is one atomic write, or a recorded change that the next start completes.

| File | Content |
|---|---|
| `NAME.json` | a confirmed image, as LabelMe saves it |
| `classes.txt` | the classes in their order |
| `.drafts/NAME.json` | an image that is being annotated, which dataset readers skip |
| `.detached/STATE/N/NAME.json` | the label of an image that was replaced |
| `.removed/N/` | the files as they were before a class was removed |
| `.image-hashes` | a cache of the images' content hashes |
| `.pcnet-label` | the format version, the class colors, the export settings, and a rename in progress |
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import filelock

from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.app.label_files import HASH_KEY, LabelFileManager
from pcnet_jax.batch.reports import tables
from pcnet_jax.batch.state.annotations import PromptMaskFn, SourceImage, read_labelme_shapes
from pcnet_jax.batch.state.records import CLASS_LIST
from pcnet_jax.data import class_names, label_mapping
from pcnet_jax.data.formats import class_labels, labelme, shapes
from pcnet_jax.data.orientation import align_instances
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.journal import JOURNAL_NAME
from pcnet_jax.storage.paths import get_relative_path
from pcnet_jax.storage.versions import check_format_version
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.visualization import drawing

FORMAT_VERSION = 1
_BACKUP_DIRECTORY = ".removed"
_MAX_NAME_LENGTH = 80
_SUGGESTED_FLAGS = {"suggested": True}
# The default palette, starting with the colors that are rare in images, and then further colors.
_CLASS_COLORS = [
    *map(drawing.get_default_color, (6, 4, 5, 2, 1, 3, 7, 8, 9, 10, 11)),
    *("#b388ff", "#a1665e", "#a7ffeb", "#ffe0b2", "#c51162", "#827717", "#82b1ff", "#1b5e20", "#1a237e"),
]


class ExportSettings(TypedDict, total=False):
    """The export dialog's values, as `.pcnet-label` stores them. It is empty before the first export."""

    formats: list[str]
    pixel_size: str


class _ClassRename(NamedTuple):
    """A rename of a class, or its removal if `new_name` is None. `.pcnet-label` stores it as a list in field order.

    Attributes:
        backup_name: the subdirectory of `.removed/` that gets the original files of a removal.
    """

    old_name: str
    new_name: str | None
    backup_name: str


def _lock_directory(directory: Path) -> filelock.BaseFileLock:
    """Creates `directory`, and returns its acquired lock."""
    lock = filelock.FileLock(directory / ".pcnet-label-lock", thread_local=False)
    with files.wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise PcnetError(f"Another `pcnet label` has {directory} open; use its page, or stop it first.") from error
    return lock


class LabelStore:
    """Reads and writes labels by image name. It holds the directory's lock until it is closed.

    Attributes:
        classes: each class's color by its name, in order.
        class_ids: by class name, an id that a rename preserves. It is not stored.
        entries: each labelled image's file by the image's name, with the latest written last.
        export_settings: the settings of the last export.
    """

    def __init__(self, directory: Path, image_paths: Mapping[str, Path]) -> None:
        results_directory = directory.parent if directory.name == "labelme" else directory
        if (results_directory / JOURNAL_NAME).exists():
            raise PcnetError(
                f"{directory} contains results of `pcnet segment`; choose another --out, and import them with --labels."
            )
        self.directory = directory
        self._image_paths = image_paths
        self._lock = _lock_directory(directory)
        self._metadata_path = directory / labelme.APP_METADATA
        metadata = files.read_json(self._metadata_path) if self._metadata_path.exists() else {}
        check_format_version(directory, metadata.get("format_version", 1), FORMAT_VERSION)

        self.label_files = LabelFileManager(directory, image_paths)
        self.classes: dict[str, str] = metadata.get("classes", {})
        self._new_class_ids = itertools.count(1)
        self.class_ids = dict(zip(self.classes, self._new_class_ids, strict=False))
        self.export_settings: ExportSettings = metadata.get("export", {})
        if metadata.get("renaming"):
            self._apply_rename(_ClassRename(*metadata["renaming"]))
        self.entries = self.label_files.attach_all()
        listed_classes = label_mapping.resolve_class_list(class_names.find_class_list(directory), IGNORE_INDEX)
        used_names = [name for entry in self.entries.values() for name in entry.counts]
        self._add_missing_classes([*listed_classes.values(), *used_names])

    def close(self) -> None:
        self._lock.release()

    @property
    def label_by_name(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes, start=1)} | {class_names.IGNORE: IGNORE_INDEX}

    def compute_fingerprint(self, name: str) -> str:
        """Returns a fingerprint of the image's content and its label file, for detecting external changes."""
        file = self.label_files.locate(name)
        return fingerprints.compute_fingerprint(
            image_hash=self.label_files.hash_image(name),
            state=file.state if file else None,
            label_file=file.path.read_bytes() if file else None,
        )

    def refresh_entry(self, name: str) -> bool:
        """Updates the image's entry after external changes to it or its label file. Returns whether the entry changed.

        A label file whose hash differs from the image's is detached.
        """
        previous = self.entries.get(name)
        image_hash = self.label_files.hash_image(name)
        file = self.label_files.read(name)
        while file and image_hash and file.image_hash not in ("", image_hash):
            self.label_files.detach(file)
            self.label_files.warn_replaced([name])
            file = self.label_files.read(name)
        if file:
            self.entries[name] = file
            self._add_missing_classes(list(file.counts))
        else:
            self.entries.pop(name, None)
        return file != previous

    def read_shapes(self, name: str) -> tuple[list[shapes.Shape], shapes.ImageShape]:
        """Returns the label file's shapes and stated image shape, without decoding the image."""
        file = self.label_files.locate(name)
        return labelme.read_shapes(file.path, self.label_by_name) if file else ([], (1, 1))

    def read(self, name: str, image: SourceImage, generate_masks: PromptMaskFn) -> ImageAnnotations:
        """Returns the stored annotations, or empty ones. `generate_masks` converts boxes drawn in LabelMe."""
        image_shape = image.pixels.shape[0], image.pixels.shape[1]
        if not (file := self.label_files.locate(name)):
            return ImageAnnotations(image_shape)
        self._add_missing_classes(sorted(labelme.read_class_names(file.path)))
        classes = {label: class_name for class_name, label in self.label_by_name.items()}
        stored_instances = shapes.build_instances(*read_labelme_shapes(file.path, image, classes, generate_masks))
        instances = [
            dataclasses.replace(instance, name=classes[instance.label])
            for instance in align_instances(stored_instances, image.source, image_shape, file.path, "its image")
        ]
        stored_shapes = files.read_json(file.path)["shapes"]
        suggested_ids = {shape.get("group_id") for shape in stored_shapes if shape.get("flags") == _SUGGESTED_FLAGS}
        return ImageAnnotations(image_shape, file.state, instances, frozenset(suggested_ids))

    def write(self, name: str, annotations: ImageAnnotations) -> None:
        """Saves a draft or a confirmed image. For any other state, deletes the image's label file."""
        stale_paths = [self.label_files.get_path(name, "draft"), self.label_files.get_path(name, "confirmed")]
        if annotations.state in ("draft", "confirmed"):
            path = self.label_files.get_path(name, annotations.state)
            image_link = get_relative_path(path.parent, self._image_paths[name])
            is_reviewed = annotations.state == "confirmed"
            document = labelme.build_document(annotations.instances, annotations.image_shape, image_link, is_reviewed)
            for shape in document["shapes"]:
                shape["flags"] = _SUGGESTED_FLAGS if shape["group_id"] in annotations.suggested_ids else {}
            files.write_bytes(path, json.dumps(document | {HASH_KEY: self.label_files.hash_image(name)}).encode())
            stale_paths.remove(path)
        for path in stale_paths:
            path.unlink(missing_ok=True)
        self.entries.pop(name, None)  # moves the entry to the end
        self.refresh_entry(name)

    def save_export_settings(self, settings: ExportSettings) -> None:
        self.export_settings = settings
        self._write_metadata()

    def _normalize_class_name(self, name: str, old_name: str = "") -> str:
        """Validates a new name for a class, and returns it as it is stored. `old_name` is the name that it replaces."""
        name = " ".join(name.split())
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise PcnetError(f"A class name must have 1 to {_MAX_NAME_LENGTH} printable characters, got {name!r}.")
        if not class_labels.filter_foreground_names([name]):
            raise PcnetError(f"{name} is reserved for pixels without a class; choose another name.")
        other_folded_names = {class_names.fold_name_case(other) for other in self.classes if other != old_name}
        if class_names.fold_name_case(name) in other_folded_names:
            raise PcnetError(f"A class named {name} already exists.")
        return class_names.parse_name(name)

    def add_class(self, name: str) -> str:
        """Adds a class, and returns its normalized name."""
        name = self._normalize_class_name(name)
        self._add_missing_classes([name])
        return name

    def _add_missing_classes(self, names: Sequence[str]) -> None:
        """Adds the names that are not classes yet, each with the least used color."""
        new_names = [name for name in dict.fromkeys(names) if name not in self.classes]
        classes = dict(self.classes)  # other threads may be iterating over the original
        for name in new_names:
            classes[name] = min(_CLASS_COLORS, key=list(classes.values()).count)
            self.class_ids[name] = next(self._new_class_ids)
        if new_names:
            self.classes = classes
            self._write_metadata()

    def set_color(self, name: str, colour: str) -> None:
        self.classes = self.classes | {name: colour}
        self._write_metadata()

    def rename_class(self, old_name: str, new_name: str) -> str:
        """Renames a class in every label file, and returns the normalized new name."""
        new_name = self._normalize_class_name(new_name, old_name)
        self._replace_class(old_name, new_name)
        return new_name

    def remove_class(self, name: str) -> None:
        """Removes the class and its instances, and keeps a copy of each changed file."""
        self._replace_class(name, None)

    def _replace_class(self, old_name: str, new_name: str | None) -> None:
        """Records the rename before it changes any label file, so that the next start completes it after a crash."""
        backup_directory = files.find_unused_path(lambda number: self.directory / _BACKUP_DIRECTORY / str(number))
        rename = _ClassRename(old_name, new_name, backup_directory.name)
        self._write_metadata(pending_rename=rename)
        self._apply_rename(rename)
        self.entries = {name: file for name in self.entries if (file := self.label_files.read(name))}

    def _apply_rename(self, rename: _ClassRename) -> None:
        """Updates every label file and then the metadata. It is idempotent."""
        for file in self.label_files.list_all():
            with contextlib.suppress(*files.MALFORMED_DATA_ERRORS):  # the error is reported when its image is opened
                self._rename_in_file(file.path, rename)
        old_name, new_name = rename.old_name, rename.new_name
        if new_name and old_name in self.class_ids:
            self.class_ids[new_name] = self.class_ids[old_name]
        renamed = ((new_name if name == old_name else name, colour) for name, colour in self.classes.items())
        self.classes = {name: colour for name, colour in renamed if name is not None}
        self._write_metadata()

    def _rename_in_file(self, path: Path, rename: _ClassRename) -> None:
        document = files.read_json(path)
        matching = [shape for shape in document["shapes"] if class_names.parse_name(shape["label"]) == rename.old_name]
        if not matching:
            return
        if rename.new_name is None:
            backup_path = self.directory / _BACKUP_DIRECTORY / rename.backup_name / path.relative_to(self.directory)
            files.write_bytes(backup_path, path.read_bytes())
        for shape in matching:
            shape["label"] = rename.new_name
        document["shapes"] = [shape for shape in document["shapes"] if shape["label"] is not None]
        files.rewrite_bytes(path, json.dumps(document).encode())

    def _write_metadata(self, pending_rename: _ClassRename | None = None) -> None:
        files.write_bytes(self.directory / CLASS_LIST, tables.encode_class_list(dict(enumerate(self.classes, start=1))))
        metadata = {"format_version": FORMAT_VERSION, "classes": self.classes, "export": self.export_settings}
        if pending_rename:
            metadata["renaming"] = pending_rename
        files.write_json(self._metadata_path, metadata)
