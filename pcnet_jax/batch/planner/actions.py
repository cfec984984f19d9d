"""The changes that a plan makes to a results directory, as plain data. `executor.action_runner` applies them."""

import dataclasses
from collections.abc import Mapping, Sequence

from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.data.result_paths import ResultFileKind


@dataclasses.dataclass(frozen=True)
class SaveMetadata:
    """Updates these keys of the directory's metadata."""

    metadata: Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class WriteFiles:
    """Writes `contents`, which is keyed by file name."""

    contents: Mapping[str, bytes]


@dataclasses.dataclass(frozen=True)
class DeleteFiles:
    """Deletes the unmodified files among `file_names`."""

    file_names: Sequence[str]


@dataclasses.dataclass(frozen=True)
class SaveRecord:
    """Appends `record` to the journal."""

    record: ResultRecord


@dataclasses.dataclass(frozen=True)
class DropRecord:
    """Deletes a result's record, but not its files."""

    name: str


@dataclasses.dataclass(frozen=True)
class ClearResult:
    """Saves `record`, which is not done, and removes its files except `preserved_kind`. Edited files are backed up."""

    record: ResultRecord
    preserved_kind: ResultFileKind | None = None


@dataclasses.dataclass(frozen=True)
class ArchiveResult:
    """Moves a result's files to the backup directory, with a copy of the class list, and drops its record."""

    record: ResultRecord


@dataclasses.dataclass(frozen=True)
class RenameResult:
    """Renames a result's files and record."""

    record: ResultRecord
    new_name: str


@dataclasses.dataclass(frozen=True)
class RelinkLabelFile:
    """Updates the image path in a result's LabelMe file."""

    record: ResultRecord


Action = (
    SaveMetadata
    | WriteFiles
    | DeleteFiles
    | SaveRecord
    | DropRecord
    | ClearResult
    | ArchiveResult
    | RenameResult
    | RelinkLabelFile
)
