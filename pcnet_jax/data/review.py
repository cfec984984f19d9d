"""Separates unreviewed predictions from ground truth, using the journal of the results directory that has them."""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
from pathlib import Path

from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.data.formats import labelme, shapes
from pcnet_jax.data.result_paths import COCO_FILE_NAME, ResultFileKind, get_result_path, parse_result_name
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files
from pcnet_jax.storage.journal import JOURNAL_NAME, OutputDirectory

_log = logging.getLogger(__name__)

_LABEL_FILE_KINDS: tuple[ResultFileKind, ...] = ("mask", "labelme", "yolo_labels")


def _has_predicted_instances(directory: OutputDirectory, name: str) -> bool:
    """Returns whether a result's LabelMe file has exactly the predicted instances, however it is formatted."""
    label_by_name = {class_name: label for label, class_name in dict(directory.metadata["classes"]).items()}
    predicted_instances = files.read_json(directory.path / get_result_path("objects", name))["objects"]
    labelme_file = directory.path / get_result_path("labelme", name)
    labelme_instances = shapes.build_instances(*labelme.read_shapes(labelme_file, label_by_name))
    expected_masks = collections.Counter((instance["label"], instance["runs"]) for instance in predicted_instances)
    return expected_masks == collections.Counter((instance.label, instance.rle) for instance in labelme_instances)


def is_approved(directory: OutputDirectory, name: str) -> bool:
    """Returns whether the modified LabelMe file of the result `name` counts as a human annotation.

    It does not if it is marked as rejected, or if an editor only saved the prediction again. A file that cannot be read
    counts as approved, so that its error is reported where it is used.
    """
    with contextlib.suppress(PcnetError, OSError, *files.MALFORMED_DATA_ERRORS):
        document = files.read_json(directory.path / get_result_path("labelme", name))
        if labelme.is_rejected(document):
            return False
        if labelme.is_accepted(document) or directory.records[name]["correction"]:
            return True
        return not _has_predicted_instances(directory, name)
    return True


def _list_reviewed_images(directory: OutputDirectory) -> set[str]:
    """Returns the real paths of the images whose result is reviewed, and of their copies in the results directory."""
    real_paths = set()
    for name, record in directory.records.items():
        is_reviewed = bool(record.get("correction"))
        with contextlib.suppress(OSError):
            is_reviewed |= files.read_json(directory.path / get_result_path("objects", name))["reviewed"]
        if is_reviewed and record.get("done"):
            relative_paths = record["photo"], get_result_path("frame", name), get_result_path("yolo_image", name)
            real_paths |= {os.path.realpath(directory.path / path) for path in relative_paths}
    return real_paths


def _contains_predictions(directory: OutputDirectory, relative_path: str) -> bool:
    """Returns whether a file is a label file of the results directory that no person has edited or accepted."""
    is_label_file = relative_path.startswith(COCO_FILE_NAME) or any(
        parse_result_name(kind, relative_path) is not None for kind in _LABEL_FILE_KINDS
    )
    if is_label_file and directory.is_unmodified(relative_path):
        return True
    labelme_name = parse_result_name("labelme", relative_path)
    return labelme_name is not None and not is_approved(directory, labelme_name)


def select_reviewed(dataset: Dataset) -> Dataset:
    """Returns the dataset without the predictions of `pcnet segment` that nobody has corrected or accepted."""
    list_reviewed_images = functools.cache(_list_reviewed_images)

    @functools.cache
    def find_results_directory(path: Path) -> OutputDirectory | None:
        if (path / JOURNAL_NAME).is_file():
            return OutputDirectory(path)
        return None if path.parent == path else find_results_directory(path.parent)

    @functools.cache
    def find_prediction_source(label_file: Path) -> OutputDirectory | None:
        """Returns the results directory whose predictions the file still contains, if any."""
        path = label_file.resolve()
        directory = find_results_directory(path.parent)
        if directory and _contains_predictions(directory, path.relative_to(directory.path).as_posix()):
            return directory
        return None

    def is_reviewed(sample: Sample) -> bool:
        directory = find_prediction_source(sample.label_file) if sample.label_file else None
        return not directory or os.path.realpath(sample.image_file or "") in list_reviewed_images(directory)

    return dataclasses.replace(dataset, samples=list(filter(is_reviewed, dataset.samples)))


def require_reviewed(dataset: Dataset, override_option: str) -> Dataset:
    """Returns `select_reviewed(dataset)`, and logs how many samples it skips.

    Raises:
        PcnetError: if no sample is reviewed. The message suggests `override_option`.
    """
    reviewed = select_reviewed(dataset)
    if not reviewed.samples:
        raise PcnetError(
            f"{dataset.name} contains only predictions that nobody has reviewed; correct some in LabelMe or set "
            f"their `reviewed` flag, or pass {override_option}."
        )
    if unreviewed_count := len(dataset.samples) - len(reviewed.samples):
        _log.warning("Skipped in %s: %d predictions that nobody has reviewed.", dataset.name, unreviewed_count)
    return reviewed
