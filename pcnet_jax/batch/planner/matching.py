"""Matches inputs with the records of previous runs, even if the inputs or the results directory have moved."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pcnet_jax.batch.inputs.listing import BatchInput
from pcnet_jax.batch.planner import naming
from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.state.records import UNKNOWN_HASH, ResultRecord


class InputMatch(NamedTuple):
    """An input, its record with this run's name and source, and the journal's record for it, if there is one."""

    batch_input: BatchInput
    record: ResultRecord
    previous_record: ResultRecord | None

    @property
    def has_new_content(self) -> bool:
        """Whether the previous result was computed from different content."""
        return self.previous_record is not None and not _has_content_hash(
            self.previous_record, self.record.content_hash
        )


class MatchResult(NamedTuple):
    """The inputs of a run, and the previous records that match no input.

    Attributes:
        matches: one for each input, except skipped frames without a previous record.
        unlisted: records whose source is unchanged, but is not an input of this run.
        missing: records whose source no longer exists or cannot be read.
        replaced: records whose source path now has different content.
    """

    matches: list[InputMatch]
    unlisted: list[ResultRecord]
    missing: list[ResultRecord]
    replaced: list[ResultRecord]


def _has_content_hash(record: ResultRecord, content_hash: str) -> bool:
    """Returns whether the record's source had this content. An unknown hash matches any content."""
    return record.content_hash in (UNKNOWN_HASH, content_hash)


class _RecordPairer:
    """Pairs each record with at most one input, and each input with at most one record.

    The criteria are, in order: location and content, name and content, content alone, and location alone.

    Attributes:
        previous_records: the record of each input that has one.
        unpaired_records: the other records.
    """

    def __init__(self, records: Sequence[ResultRecord], inputs: Sequence[BatchInput], file_view: FileView) -> None:
        self.previous_records: dict[BatchInput, ResultRecord] = {}
        self.unpaired_records = list(records)
        self._file_view = file_view
        self._input_by_location = {(file_view.get_location(item.path), item.frame_index): item for item in inputs}
        self._inputs_by_hash: dict[tuple[str, int | None], list[BatchInput]] = collections.defaultdict(list)
        self._inputs_by_file_name: dict[tuple[str, int | None], list[BatchInput]] = collections.defaultdict(list)

        self._pair_by(self._find_unchanged_input)
        if self.unpaired_records:  # otherwise new inputs need not be hashed
            self._index_unpaired_inputs(inputs)
            self._pair_by(self._find_moved_input)
            self._pair_by(self._find_renamed_input)
            self._pair_by(self._find_input_at_location)

    def _pair_by(self, find_input: Callable[[ResultRecord], BatchInput | None]) -> None:
        records, self.unpaired_records = self.unpaired_records, []
        for record in records:
            batch_input = find_input(record)
            if batch_input and batch_input not in self.previous_records:
                self.previous_records[batch_input] = record
            else:
                self.unpaired_records.append(record)

    def _index_unpaired_inputs(self, inputs: Sequence[BatchInput]) -> None:
        for batch_input in self._filter_unpaired(inputs):
            if content_hash := self._file_view.hash_content(batch_input.path):
                self._inputs_by_hash[content_hash, batch_input.frame_index].append(batch_input)
                self._inputs_by_file_name[batch_input.path.name, batch_input.frame_index].append(batch_input)

    def _filter_unpaired(self, inputs: Sequence[BatchInput]) -> Iterator[BatchInput]:
        return (batch_input for batch_input in inputs if batch_input not in self.previous_records)

    def _find_input_at_location(self, record: ResultRecord) -> BatchInput | None:
        """Returns the readable input at the record's source path, whatever its content."""
        location = self._file_view.get_location(self._file_view.resolve_link(record.source_link))
        batch_input = self._input_by_location.get((location, record.frame_index))
        return batch_input if batch_input and self._file_view.hash_content(batch_input.path) else None

    def _find_unchanged_input(self, record: ResultRecord) -> BatchInput | None:
        batch_input = self._find_input_at_location(record)
        if batch_input and _has_content_hash(record, self._file_view.hash_content(batch_input.path)):
            return batch_input
        return None

    def _find_moved_input(self, record: ResultRecord) -> BatchInput | None:
        """Returns an input with the record's name and content, or with its file name if the content is unknown."""
        source_path = self._file_view.resolve_link(record.source_link)
        if content_hash := record.content_hash or self._file_view.hash_content(source_path):
            candidates = self._inputs_by_hash[content_hash, record.frame_index]
        else:
            candidates = self._inputs_by_file_name[source_path.name, record.frame_index]
        return next((item for item in self._filter_unpaired(candidates) if naming.is_named_after(record, item)), None)

    def _find_renamed_input(self, record: ResultRecord) -> BatchInput | None:
        """Returns an input with the record's content, unless the source still exists and the input is only a copy."""
        source_path = self._file_view.resolve_link(record.source_link)
        if self._file_view.hash_content(source_path) == record.content_hash:
            return None
        return next(self._filter_unpaired(self._inputs_by_hash[record.content_hash, record.frame_index]), None)


def _build_record(
    batch_input: BatchInput, previous_record: ResultRecord | None, source_name: str, file_view: FileView
) -> ResultRecord:
    """Returns the input's previous record, or a new one, with the current name, link and fingerprints."""
    name = naming.format_result_name(source_name, batch_input.frame_index)
    source_link = file_view.get_link(batch_input.path)
    record = previous_record or ResultRecord(name=name, source_link=source_link, frame_index=batch_input.frame_index)
    if not previous_record and not batch_input.is_frame:
        return record  # a new image is hashed when it is read
    stat_fingerprint, content_hash = file_view.get_fingerprint(batch_input.path)
    return record.replace(
        name=name, source_link=source_link, stat_fingerprint=stat_fingerprint, content_hash=content_hash
    )


def match_inputs(records: Sequence[ResultRecord], inputs: Sequence[BatchInput], file_view: FileView) -> MatchResult:
    """Matches `inputs` with the journal's `records`. Inputs that resolve to the same file and frame count once."""
    inputs = list({(file_view.get_location(item.path), item.frame_index): item for item in inputs}.values())
    pairer = _RecordPairer(records, inputs, file_view)

    unlisted, missing, replaced = [], [], []
    input_locations = {file_view.get_location(batch_input.path) for batch_input in inputs}
    for record in pairer.unpaired_records:
        source_path = file_view.resolve_link(record.source_link)
        content_hash = file_view.hash_content(source_path)
        if content_hash == UNKNOWN_HASH:
            missing.append(record)
        elif file_view.get_location(source_path) not in input_locations and _has_content_hash(record, content_hash):
            unlisted.append(record)
        else:
            replaced.append(record)

    source_names = naming.assign_names(inputs, pairer.previous_records, [*unlisted, *missing], file_view)
    matches = []
    for batch_input in inputs:
        previous_record = pairer.previous_records.get(batch_input)
        if previous_record or not batch_input.is_skipped:
            record = _build_record(batch_input, previous_record, source_names[batch_input.path], file_view)
            matches.append(InputMatch(batch_input, record, previous_record))
    return MatchResult(matches, unlisted, missing, replaced)
