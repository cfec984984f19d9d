"""The two states that the planner compares: the results directory's, and the one that a run requests."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pcnet_jax.batch.state.records import ResultRecord


class DirectoryState(NamedTuple):
    """The journal's records, and the directory's class names by label."""

    records: Sequence[ResultRecord]
    classes: Mapping[int, str]


class BatchRequest(NamedTuple):
    """The settings of a run that determine which results are up to date.

    Attributes:
        classes: the support's class names by label.
        settings_fingerprint: covers everything that determines a predicted mask.
        equivalent_fingerprints: the values under which previous releases recorded the same settings.
        build_id: see `ResultRecord.build_id`.
        correction_fingerprint: covers what determines a correction's outputs, apart from its file and the classes.
        label_files: `BatchJob.label_files`, keyed by each image's resolved path.
        formats: the export formats to write, among coco, labelme and yolo.
        restore_removed: whether to write again the LabelMe files that the user has removed.
    """

    classes: Mapping[int, str]
    settings_fingerprint: str
    equivalent_fingerprints: Collection[str]
    build_id: str
    correction_fingerprint: str
    label_files: Mapping[Path, Path]
    formats: Collection[str] = ()
    restore_removed: bool = False
