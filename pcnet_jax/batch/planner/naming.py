"""Assigns each input file a unique result name, which stays the same across runs where possible."""

import collections
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pcnet_jax.batch.inputs.listing import BatchInput
from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.storage.paths import normalize_name

_FRAME_NAME_PATTERN = re.compile(r"(?P<video_name>.*)/\d{6,}")
# The number of candidate names that derive from a file's path alone, without a counter.
_PATH_DERIVED_NAME_COUNT = 3


def format_result_name(source_name: str, frame_index: int | None) -> str:
    """Returns the result name of an image, or of a frame of the video called `source_name`."""
    return source_name if frame_index is None else f"{source_name}/{frame_index:06}"


def _generate_candidate_names(batch_input: BatchInput) -> Iterator[str]:
    """Yields names in order of preference: for `in/x/a.png`, `x/a`, `x/a.png`, `in/x/a.png`, `x/a.png-2` and so on."""
    relative_path = batch_input.relative_path
    yield relative_path.with_suffix("").as_posix()
    yield relative_path.as_posix()
    input_directory = batch_input.path.parents[len(relative_path.parts) - 1]
    yield (input_directory.name / relative_path).as_posix()
    for number in itertools.count(2):
        yield f"{relative_path.as_posix()}-{number}"


def is_named_after(record: ResultRecord, batch_input: BatchInput) -> bool:
    """Returns whether the record's name derives from the input's path."""
    return record.source_name in itertools.islice(_generate_candidate_names(batch_input), _PATH_DERIVED_NAME_COUNT)


class _NameRegistry:
    """The names in use. A video called `clip` conflicts with images called `clip/000000`, `clip/000001` and so on."""

    def __init__(self) -> None:
        self._image_names: set[str] = set()
        self._video_names: set[str] = set()
        self._blocked_video_names: set[str] = set()

    def try_register(self, name: str, is_video: bool) -> bool:
        """Registers `name` and returns True, or returns False if it conflicts with a registered name."""
        name = normalize_name(name)
        if is_video:
            if name in self._video_names or name in self._blocked_video_names:
                return False
            self._video_names.add(name)
            return True
        frame_match = _FRAME_NAME_PATTERN.fullmatch(name)
        if name in self._image_names or (frame_match and frame_match["video_name"] in self._video_names):
            return False
        self._image_names.add(name)
        if frame_match:
            self._blocked_video_names.add(frame_match["video_name"])
        return True


def _can_keep_name(record: ResultRecord, batch_input: BatchInput, file_view: FileView) -> bool:
    """Returns whether the name of an input's previous record still describes the input."""
    previous_path = file_view.resolve_link(record.source_link)
    is_unmoved = file_view.get_location(previous_path) == file_view.get_location(batch_input.path)
    has_stem = os.path.basename(record.source_name).startswith(batch_input.path.stem)
    return (is_unmoved and has_stem) or is_named_after(record, batch_input)


def assign_names(
    inputs: Sequence[BatchInput],
    previous_records: Mapping[BatchInput, ResultRecord],
    other_records: Sequence[ResultRecord],
    file_view: FileView,
) -> dict[Path, str]:
    """Returns the source name of each input file, by path.

    A file keeps its previous name if that still describes it and is available. Otherwise it gets its first available
    candidate name, skipping any that is the first choice of several files.

    Args:
        inputs: the inputs of the run.
        previous_records: the previous record of each input that has one.
        other_records: the records that stay without an input, whose names are unavailable.
        file_view: resolves the records' links.
    """
    registry = _NameRegistry()
    for record in other_records:
        registry.try_register(record.source_name, record.is_frame)

    names: dict[Path, str] = {}
    for batch_input in sorted(previous_records, key=lambda batch_input: not batch_input.is_frame):  # videos first
        record = previous_records[batch_input]
        if batch_input.path in names or not _can_keep_name(record, batch_input, file_view):
            continue
        if registry.try_register(record.source_name, batch_input.is_frame):
            names[batch_input.path] = record.source_name

    sources = {batch_input.path: batch_input for batch_input in inputs}.values()  # one input for each file
    unnamed_sources = [source for source in sources if source.path not in names]
    if not unnamed_sources:
        return names
    first_choice_counts = collections.Counter(
        (normalize_name(next(_generate_candidate_names(source))), source.is_frame) for source in sources
    )
    for source in sorted(unnamed_sources, key=lambda source: source.is_frame):  # images first
        for name in _generate_candidate_names(source):
            is_ambiguous = first_choice_counts[normalize_name(name), source.is_frame] > 1
            if not is_ambiguous and registry.try_register(name, source.is_frame):
                names[source.path] = name
                break
    return names
