"""Classifies each result as up to date, outdated, corrected and so on."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.planner.matching import InputMatch, MatchResult
from pcnet_jax.batch.planner.request import BatchRequest, DirectoryState
from pcnet_jax.batch.state.corrections import Correction, merge_classes
from pcnet_jax.batch.state.records import LabelMeState, ResultRecord
from pcnet_jax.data.result_paths import ResultFileKind
from pcnet_jax.migrations import journals
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint

# The prefix of the name that a result has while it is renamed in two steps, for example when two names are swapped.
TEMPORARY_NAME_PREFIX = ".moving-"


class ResultStatus(enum.Enum):
    """What a run does with a result. To clear a result is to remove its files and mark its record as not done."""

    UP_TO_DATE = "The result is kept."
    NEW = "The input has no result, and is segmented."
    OUTDATED = "The result is cleared, and its input is segmented again."
    CORRECTED = "The result's other files are derived from its edited file."
    UNREADABLE = "The edited file cannot be read, so the other files are cleared."
    SUSPENDED = "The result is cleared, and its record is kept until its source is an input again."
    DISCARDED = "The result is cleared, and its record is dropped."
    ARCHIVED = "The result is outdated and cannot be recomputed, so it is moved to the backup directory."


class Decision(NamedTuple):
    """The classification of one result.

    Attributes:
        status: what happens to the result.
        record: the record with the result's final name.
        previous_record: the journal's record, under whose name the files exist.
        correction: the edited file, if the status is CORRECTED or UNREADABLE.
    """

    status: ResultStatus
    record: ResultRecord
    previous_record: ResultRecord | None
    correction: Correction | None = None


class ResultClassifier:
    """Makes a `Decision` for each input and each previous record.

    Attributes:
        classes: the directory's class names by label after the run.
    """

    def __init__(
        self, state: DirectoryState, match_result: MatchResult, file_view: FileView, request: BatchRequest
    ) -> None:
        self._state, self._file_view, self._request = state, file_view, request
        self._corrections = self._find_corrections(match_result)
        self._superseded_names = set(self._find_superseded_names(match_result.matches))
        for name in self._superseded_names:
            del self._corrections[name]
        # A class that other classes always cover is in the app's label files, but not in the support.
        app_labels = [
            Correction("labelme", content_hash="", class_names=file_view.read_class_names(label_file))
            for label_file in request.label_files.values()
        ]
        corrections = [*self._corrections.values(), *app_labels]
        self.classes = merge_classes(request.classes, state.classes, corrections, file_view.directory)

    def _find_corrections(self, match_result: MatchResult) -> dict[str, Correction]:
        """Returns the corrections by previous result name, except those of images whose content has changed."""
        records = [match.previous_record for match in match_result.matches if not match.has_new_content]
        corrections = {}
        for record in (*records, *match_result.unlisted, *match_result.missing):
            if record and (correction := self._file_view.find_correction(record)):
                corrections[record.name] = correction
        return corrections

    def _find_superseded_names(self, matches: Sequence[InputMatch]) -> Iterator[str]:
        """Yields the previous name of each result whose correction is older than its label file in the app."""
        for match in matches:
            if match.previous_record and match.previous_record.name in self._corrections:
                source_path = self._file_view.resolve_link(match.record.source_link).resolve()
                label_file = self._request.label_files.get(source_path)
                if label_file and self._file_view.is_correction_older(match.previous_record, label_file):
                    yield match.previous_record.name

    def has_other_settings(self, record: ResultRecord) -> bool:
        """Returns whether `record` is a finished prediction with a support or settings other than the request's."""
        if not record.is_done or record.correction_kind or record.name in self._corrections:
            return False
        request = self._request
        if record.settings_fingerprint == journals.VERSION_1_SETTINGS:
            labels = [statistics.label for statistics in record.class_statistics]
            return not journals.has_version_1_classes(labels, self._state.classes, request.classes)
        return record.settings_fingerprint not in (request.settings_fingerprint, *request.equivalent_fingerprints)

    def compute_correction_fingerprint(self, correction: Correction) -> str:
        """Returns the `settings_fingerprint` of a result that is derived from `correction`."""
        return compute_stored_fingerprint(
            correction.content_hash, sorted(self.classes.items()), self._request.correction_fingerprint
        )

    def classify_input(self, match: InputMatch) -> Decision:
        """Classifies the result of an input of this run."""
        request, previous_record = self._request, match.previous_record
        record = self._update_labelme_state(match.record, previous_record, has_input=True)
        build_id = f"{request.build_id} converted" if match.batch_input.needs_display_conversion else request.build_id
        if not previous_record:
            return Decision(ResultStatus.NEW, record.replace(build_id=build_id), None)
        if previous_record.name in self._corrections:
            return self._classify_correction(record, previous_record, is_source_missing=False)

        has_same_settings = previous_record.settings_fingerprint == request.settings_fingerprint
        if match.batch_input.is_skipped and (match.has_new_content or not has_same_settings):
            return self.discard_result(previous_record)
        if (
            match.has_new_content
            or record.build_id != build_id
            or self._is_invalid(previous_record)
            or not self._is_complete(record, previous_record, is_source_missing=False)
        ):
            return Decision(ResultStatus.OUTDATED, record.replace(build_id=build_id), previous_record)
        if record.settings_fingerprint in request.equivalent_fingerprints:
            record = record.replace(settings_fingerprint=request.settings_fingerprint)
        return Decision(ResultStatus.UP_TO_DATE, record, previous_record)

    def classify_without_input(self, previous_record: ResultRecord, is_source_missing: bool) -> Decision:
        """Classifies a previous result whose source is not an input of this run."""
        if previous_record.name.startswith(TEMPORARY_NAME_PREFIX):
            # A kill interrupted its rename, and no input determines its final name.
            return Decision(ResultStatus.ARCHIVED, previous_record, previous_record)
        record = self._update_labelme_state(previous_record, previous_record, has_input=False)
        if previous_record.name in self._corrections:
            return self._classify_correction(record, previous_record, is_source_missing)
        if self.has_other_settings(previous_record):
            return Decision(ResultStatus.ARCHIVED, previous_record, previous_record)
        if not self._is_invalid(previous_record):
            return Decision(ResultStatus.UP_TO_DATE, record, previous_record)
        # The record of a removed LabelMe file is kept, so that the file stays removed if the source reappears.
        if is_source_missing and record.labelme_state is not LabelMeState.REMOVED:
            return Decision(ResultStatus.DISCARDED, record, previous_record)
        return Decision(ResultStatus.SUSPENDED, record, previous_record)

    def discard_result(self, previous_record: ResultRecord) -> Decision:
        record = self._update_labelme_state(previous_record, previous_record, has_input=False)
        return Decision(ResultStatus.DISCARDED, record, previous_record)

    def _classify_correction(
        self, record: ResultRecord, previous_record: ResultRecord, is_source_missing: bool
    ) -> Decision:
        correction = self._corrections[previous_record.name]
        if correction.error_message:
            return Decision(ResultStatus.UNREADABLE, record, previous_record, correction)
        is_applied = record.settings_fingerprint == self.compute_correction_fingerprint(correction)
        if is_applied and self._is_complete(record, previous_record, is_source_missing):
            return Decision(ResultStatus.UP_TO_DATE, record, previous_record)
        return Decision(ResultStatus.CORRECTED, record, previous_record, correction)

    def _update_labelme_state(
        self, record: ResultRecord, previous_record: ResultRecord | None, has_input: bool
    ) -> ResultRecord:
        """Returns `record` with a `labelme_state` that reflects whether the file exists or is requested."""
        if previous_record and self._file_view.has_file(previous_record.get_file_name("labelme")):
            return record.replace(labelme_state=LabelMeState.WRITTEN)
        state = LabelMeState.REMOVED if record.labelme_state is LabelMeState.WRITTEN else record.labelme_state
        if state is LabelMeState.REMOVED:
            is_requested = self._request.restore_removed
        else:
            is_requested = "labelme" in self._request.formats
        return record.replace(labelme_state=LabelMeState.PENDING if has_input and is_requested else state)

    def _is_complete(self, record: ResultRecord, previous_record: ResultRecord, is_source_missing: bool) -> bool:
        """Returns whether every file that `record` requires exists under the name of `previous_record`."""
        if not previous_record.is_done or record.labelme_state is LabelMeState.PENDING:
            return False
        kinds: list[ResultFileKind] = ["mask", "objects"]
        if not is_source_missing:
            kinds += record.list_image_derived_kinds(self._request.formats)
        return all(self._file_view.has_file(previous_record.get_file_name(kind)) for kind in kinds)

    def _is_invalid(self, previous_record: ResultRecord) -> bool:
        """Returns whether a result with no correction in effect lacks its mask or conflicts with the request."""
        return (
            not previous_record.is_done
            or not self._file_view.has_file(previous_record.get_file_name("mask"))
            or previous_record.correction_kind is not None  # its correction was removed
            or previous_record.name in self._superseded_names
            or self.has_other_settings(previous_record)
        )
