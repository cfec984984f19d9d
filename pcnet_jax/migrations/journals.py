"""Upgrades the journal of a results directory to `storage.journal.FORMAT_VERSION`.

Version 1 has no metadata. A record has its image's absolute path and stat fingerprint but no content hash, and a
settings fingerprint that no later release can recompute. Version 2 has no video frames, instance files or host
journals.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.journal import FORMAT_VERSION, OutputDirectory
from pcnet_jax.storage.paths import get_relative_path

# The settings fingerprint of a migrated version 1 record, and the `source` column of its rows in results.csv.
VERSION_1_SETTINGS = ""
VERSION_1_SOURCE = "earlier release"

_CLASS_LIST_NAME = "classes.txt"
_YOLO_PATH_PATTERNS = ("yolo/images/{}.jpg", "yolo/labels/{}.txt")


def migrate_journal(directory: OutputDirectory, to_portable_name: Callable[[str], str]) -> None:
    """Upgrades `directory` in place. The journal is rewritten atomically, and only if its version changes.

    Args:
        directory: a results directory, which may be new.
        to_portable_name: maps a result's name to the name of its YOLO files.
    """
    if not directory.metadata:
        _migrate_version_1(directory)
    # Some releases raised the version without adding these keys to the records of version 2.
    for record in directory.records.values():
        record.setdefault("frame", None)
        record.setdefault("time", None)
    if directory.metadata.get("format_version") != FORMAT_VERSION:
        directory.metadata["format_version"] = FORMAT_VERSION
        directory.compact()
    _rename_yolo_files(directory, to_portable_name)


def has_version_1_classes(
    labels: Iterable[int], stored_classes: Mapping[int, str], requested_classes: Mapping[int, str]
) -> bool:
    """Returns whether a version 1 result with `labels` was predicted for exactly `requested_classes`.

    This replaces the comparison of settings fingerprints. `stored_classes` are those of the results directory.
    """
    return {label: stored_classes.get(label) for label in labels} == requested_classes


def _migrate_version_1(directory: OutputDirectory) -> None:
    """Converts the records, and derives the directory's classes from the most recent one.

    Version 1 kept the results of previous settings, although its class list describes only the most recent settings.
    """
    directory.metadata = {"classes": []}
    if not directory.records:
        return
    class_names = []
    if directory.is_unmodified(_CLASS_LIST_NAME):
        class_names = files.read_text(directory.path / _CLASS_LIST_NAME).splitlines()
    latest_record = next(reversed(directory.records.values()))
    labels = [label for label, *_ in latest_record["found"] if label < len(class_names)]
    directory.metadata["classes"] = [(label, class_names[label]) for label in labels]
    directory.records = {
        name: _migrate_version_1_record(directory, record, latest_record["settings"])
        for name, record in directory.records.items()
    }


def _migrate_version_1_record(
    directory: OutputDirectory, record: Mapping[str, Any], latest_settings: str
) -> dict[str, Any]:
    """Returns the record in version 2. One with superseded settings keeps its fingerprint, which matches no request."""
    image_path = Path(record["photo"])
    is_unchanged = image_path.is_file() and fingerprints.compute_stat_fingerprint([image_path]) == record["state"]
    return {
        "name": record["name"],
        "photo": get_relative_path(directory.path, image_path),
        "content": fingerprints.hash_file(image_path) if is_unchanged else "",
        "state": record["state"],
        "done": True,
        "settings": VERSION_1_SETTINGS if record["settings"] == latest_settings else record["settings"],
        "build": "",
        "found": record["found"],
        "correction": None,
        "edit": "",
        "labelme": "written" if directory.is_tracked(f"labelme/{record['name']}.json") else None,
    }


def _rename_yolo_files(directory: OutputDirectory, to_portable_name: Callable[[str], str]) -> None:
    """Renames YOLO files that a previous release named after their result even where Ultralytics cannot use that."""
    for name in list(directory.records):
        portable_name = to_portable_name(name)
        if portable_name == name:
            continue
        moves = {}
        for pattern in _YOLO_PATH_PATTERNS:
            source, target = pattern.format(name), pattern.format(portable_name)
            if directory.has_file(source) and not directory.has_file(target):
                moves[source] = target
        if moves:
            directory.move_files(moves, {})
