"""Detects corrections: a result's LabelMe file or mask that the user has edited, which replaces the prediction."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pcnet_jax.batch.state import annotations
from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data import review
from pcnet_jax.data.formats import labelme
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.result_paths import ResultFileKind
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files, fingerprints

_EDITABLE_KINDS: tuple[ResultFileKind, ...] = ("labelme", "mask")
_RESERVED_LABEL = 255  # mask readers treat it as the ignore index


class Correction(NamedTuple):
    """An edited file of a result.

    Attributes:
        kind: "labelme" or "mask".
        content_hash: the file's content hash.
        class_names: the classes in a LabelMe file, which has no numeric labels.
        labels: the labels in a mask.
        error_message: why the file cannot be read, or an empty string.
    """

    kind: ResultFileKind
    content_hash: str
    class_names: frozenset[str] = frozenset()
    labels: frozenset[int] = frozenset()
    error_message: str = ""


def find_correction(store: ResultStore, record: ResultRecord) -> Correction | None:
    """Returns the correction of a result, or None if it has none.

    If both the LabelMe file and the mask are edited, the more recent edit applies, which is the one that `record` does
    not yet refer to.
    """
    candidates = [
        Correction(kind, _hash_edited_file(store.get_path(record, kind)))
        for kind in _list_edited_kinds(store, record)
        if kind == "mask" or review.is_approved(store.directory, record.name)
    ]
    if not candidates:
        return None
    new_edits = [candidate for candidate in candidates if candidate.content_hash != record.correction_hash]
    correction = (new_edits or candidates)[0]
    path = store.get_path(record, correction.kind)
    try:
        if correction.kind == "labelme":
            return correction._replace(class_names=labelme.read_class_names(path))
        label_map = annotations.read_edited_mask(path, store.classes)
        return correction._replace(labels=frozenset(mask_files.count_values(label_map)))
    except PcnetError as error:
        return correction._replace(error_message=str(error))


def is_correction_older(store: ResultStore, record: ResultRecord, label_file: Path) -> bool:
    """Returns whether every edited file of `record` was last modified before `label_file`."""
    edited_paths = [store.get_path(record, kind) for kind in _list_edited_kinds(store, record)]
    return all(path.stat().st_mtime_ns < label_file.stat().st_mtime_ns for path in edited_paths)


def _list_edited_kinds(store: ResultStore, record: ResultRecord) -> list[ResultFileKind]:
    return [kind for kind in _EDITABLE_KINDS if store.directory.is_user_modified(record.get_file_name(kind))]


def _hash_edited_file(path: Path) -> str:
    """Returns the content hash. It excludes a LabelMe file's `imagePath`, which `ResultStore` rewrites."""
    if path.suffix == ".json":
        with contextlib.suppress(*files.MALFORMED_DATA_ERRORS):
            return fingerprints.compute_stored_fingerprint(files.read_json(path) | {"imagePath": ""})
    return fingerprints.hash_file(path)


def merge_classes(
    requested_classes: Mapping[int, str],
    previous_classes: Mapping[int, str],
    corrections: Iterable[Correction],
    directory: Path,
) -> dict[int, str]:
    """Returns `requested_classes`, extended by the classes that occur only in `corrections`.

    Args:
        requested_classes: the support's class names by label.
        previous_classes: the directory's class names by label, which define the labels in corrected masks.
        corrections: the corrections that remain in effect.
        directory: the results directory, for the error message.

    Raises:
        PcnetError: if `requested_classes` conflicts with a label in a corrected mask.
    """
    classes = dict(requested_classes)
    labelme_names: set[str] = set()
    for correction in corrections:
        labelme_names |= correction.class_names
        for label in correction.labels:
            name = previous_classes[label]
            if classes.get(label) != name and (label in classes or name in classes.values()):
                raise PcnetError(
                    f"{directory} has corrected masks in which label {label} is {name}, but the support set assigns "
                    "its labels differently; choose another --out."
                )
            classes[label] = name
    new_names = sorted(labelme_names - annotations.index_labels_by_name(classes).keys())
    unused_labels = (label for label in itertools.count(max(classes) + 1) if label != _RESERVED_LABEL)
    return dict(sorted(classes.items())) | dict(zip(unused_labels, new_names, strict=False))
