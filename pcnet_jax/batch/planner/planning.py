"""Plans a run: the actions that update the previous results, and the inputs to process. Planning changes no file.

A plan removes outdated files before any new file is written, so the directory is consistent whenever a run ends.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from pcnet_jax.batch.inputs.listing import BatchInput
from pcnet_jax.batch.planner import actions
from pcnet_jax.batch.planner.actions import Action
from pcnet_jax.batch.planner.classification import TEMPORARY_NAME_PREFIX, Decision, ResultClassifier, ResultStatus
from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.planner.matching import match_inputs
from pcnet_jax.batch.planner.request import BatchRequest, DirectoryState
from pcnet_jax.batch.reports import summaries, tables
from pcnet_jax.batch.state.corrections import Correction
from pcnet_jax.batch.state.records import CLASS_LIST, LABELME_CLASS_LIST, LabelMeState, ResultRecord
from pcnet_jax.batch.state.result_store import CLASSES_KEY
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage.paths import normalize_name


class BatchPlan(NamedTuple):
    """The work of a run.

    Attributes:
        actions: the changes to apply first, in order.
        records_to_segment: the results to predict afterwards.
        records_to_correct: the results to derive from their edited file afterwards.
        input_names: the result names of the run's inputs.
        orphaned_records: the results that are kept although their source is missing.
        error_messages: one for each edited file that cannot be read.
    """

    actions: list[Action]
    records_to_segment: list[ResultRecord]
    records_to_correct: list[ResultRecord]
    input_names: list[str]
    orphaned_records: list[ResultRecord]
    error_messages: list[str]


class _Move(NamedTuple):
    """A result's record in the journal, before its last rename, and after it."""

    previous_record: ResultRecord
    staged_record: ResultRecord
    final_record: ResultRecord


def plan_actions(
    state: DirectoryState, inputs: Sequence[BatchInput], file_view: FileView, request: BatchRequest
) -> BatchPlan:
    """Returns the plan that takes a results directory from `state` to the results of `inputs` under `request`.

    Raises:
        PcnetError: if the run would overwrite a user's file, or conflict with results that it cannot recompute.
    """
    match_result = match_inputs(state.records, inputs, file_view)
    classifier = ResultClassifier(state, match_result, file_view, request)
    class_lists = _encode_class_lists(classifier.classes, file_view, request)
    file_view.check_writable(class_lists)
    # The app, which passes label files, accepts no further inputs, so its conflicting results are archived.
    if not request.label_files:
        _check_unlisted_results(match_result.unlisted, classifier, file_view)

    input_decisions = [classifier.classify_input(match) for match in match_result.matches]
    missing_decisions = [
        classifier.classify_without_input(record, is_source_missing=True) for record in match_result.missing
    ]
    decisions = [
        *(classifier.discard_result(record) for record in match_result.replaced),
        *(classifier.classify_without_input(record, is_source_missing=False) for record in match_result.unlisted),
        *missing_decisions,
        *input_decisions,
    ]
    records_to_segment, records_to_correct, error_messages = [], [], []
    for decision in decisions:
        if decision.status in (ResultStatus.NEW, ResultStatus.OUTDATED):
            records_to_segment.append(_build_pending_record(decision, classifier))
        elif decision.status is ResultStatus.CORRECTED:
            records_to_correct.append(_build_pending_record(decision, classifier))
        elif decision.status is ResultStatus.UNREADABLE and decision.correction:
            error_messages.append(decision.correction.error_message)

    has_new_classes = state.classes != classifier.classes
    planned_actions: list[Action] = [actions.SaveMetadata({summaries.PENDING_FORMATS_KEY: sorted(request.formats)})]
    if has_new_classes or any(map(_is_summary_outdated, decisions)):
        planned_actions.append(actions.DeleteFiles(summaries.SUMMARY_FILE_NAMES))
    for decision in decisions:
        planned_actions += _plan_clearing(decision)
    planned_actions += _plan_moves(decisions, used_names={record.name for record in state.records})
    outdated_videos = {record.overlay_name for record in (*records_to_segment, *records_to_correct) if record.is_frame}
    planned_actions.append(actions.DeleteFiles(sorted(outdated_videos)))
    if has_new_classes:
        planned_actions.append(actions.SaveMetadata({CLASSES_KEY: list(classifier.classes.items())}))
    planned_actions.append(actions.WriteFiles(class_lists))

    return BatchPlan(
        actions=planned_actions,
        records_to_segment=records_to_segment,
        records_to_correct=records_to_correct,
        input_names=[
            decision.record.name for decision in input_decisions if decision.status is not ResultStatus.DISCARDED
        ],
        orphaned_records=[
            decision.record for decision in missing_decisions if decision.status is ResultStatus.UP_TO_DATE
        ],
        error_messages=error_messages,
    )


def _encode_class_lists(classes: Mapping[int, str], file_view: FileView, request: BatchRequest) -> dict[str, bytes]:
    """Returns the content of each class list file to write, by file name."""
    file_names = [CLASS_LIST]
    # LabelMe files contain class names, not labels, so an edited LabelMe class list is harmless and is kept.
    is_requested = "labelme" in request.formats and not file_view.is_user_modified(LABELME_CLASS_LIST)
    if is_requested or file_view.is_unmodified(LABELME_CLASS_LIST):
        file_names.append(LABELME_CLASS_LIST)
    return dict.fromkeys(file_names, tables.encode_class_list(classes))


def _check_unlisted_results(records: Sequence[ResultRecord], classifier: ResultClassifier, file_view: FileView) -> None:
    """Raises `PcnetError` if a result whose source is not an input was predicted with other settings."""
    source_links = dict.fromkeys(record.source_link for record in records if classifier.has_other_settings(record))
    if source_links:
        raise PcnetError(
            f"{file_view.directory} has results from another support set or other settings, for images that are not "
            f"inputs of this run ({format_truncated_list(source_links, 3)}); add those images to the inputs, or "
            "choose another --out."
        )


def _mark_cleared(record: ResultRecord, correction: Correction | None) -> ResultRecord:
    """Returns `record` as it is after clearing. A LabelMe file that clearing removes becomes pending."""
    is_labelme_preserved = correction is not None and correction.kind == "labelme"
    if record.labelme_state is LabelMeState.WRITTEN and not is_labelme_preserved:
        record = record.replace(labelme_state=LabelMeState.PENDING)
    return record.replace(is_done=False)


def _build_final_record(decision: Decision) -> ResultRecord:
    """Returns the record as it is after the plan's actions, and before any input is processed."""
    if decision.status in (ResultStatus.UP_TO_DATE, ResultStatus.NEW):
        return decision.record
    return _mark_cleared(decision.record, decision.correction)


def _build_pending_record(decision: Decision, classifier: ResultClassifier) -> ResultRecord:
    """Returns the record from which the executor renders a result."""
    record, correction = _build_final_record(decision), decision.correction
    if not correction:
        return record.replace(correction_kind=None, correction_hash="")
    return record.replace(
        correction_kind=correction.kind,
        correction_hash=correction.content_hash,
        settings_fingerprint=classifier.compute_correction_fingerprint(correction),
    )


def _is_summary_outdated(decision: Decision) -> bool:
    """Returns whether the decision changes a result that the summary files list."""
    record, previous_record = decision.record, decision.previous_record
    if not previous_record:
        return False
    is_cleared = previous_record.is_done and decision.status is not ResultStatus.UP_TO_DATE
    return is_cleared or record.name != previous_record.name or record.source_link != previous_record.source_link


def _plan_clearing(decision: Decision) -> Iterator[Action]:
    """Yields the actions that remove a result's outdated files, which still have their previous name."""
    previous_record, correction = decision.previous_record, decision.correction
    if not previous_record or decision.status is ResultStatus.UP_TO_DATE:
        return
    if decision.status is ResultStatus.ARCHIVED:
        yield actions.ArchiveResult(previous_record)
        return
    cleared_record = _mark_cleared(previous_record.replace(labelme_state=decision.record.labelme_state), correction)
    yield actions.ClearResult(cleared_record, preserved_kind=correction.kind if correction else None)
    if decision.status is ResultStatus.DISCARDED:
        yield actions.DropRecord(previous_record.name)


def _plan_moves(decisions: Sequence[Decision], used_names: Collection[str]) -> Iterator[Action]:
    """Yields the actions that give each remaining result its final name, link and record.

    A result whose previous name is another result's final name first moves to a temporary name that is not in
    `used_names`.
    """
    removed_statuses = (ResultStatus.DISCARDED, ResultStatus.ARCHIVED)
    decisions = [decision for decision in decisions if decision.status not in removed_statuses]
    final_names = {normalize_name(decision.record.name) for decision in decisions}
    numbered_names = (f"{TEMPORARY_NAME_PREFIX}{number}" for number in itertools.count())
    temporary_names = (name for name in numbered_names if name not in used_names)

    moves = []
    for decision in decisions:
        previous_record, final_record = decision.previous_record, _build_final_record(decision)
        if not previous_record or final_record == previous_record:
            continue
        staged_record = final_record.replace(
            name=previous_record.name,
            source_link=previous_record.source_link,
            stat_fingerprint=previous_record.stat_fingerprint,
            content_hash=previous_record.content_hash,
        )
        if staged_record.name != final_record.name:
            if staged_record.is_frame:
                yield actions.DeleteFiles([staged_record.overlay_name])
            if normalize_name(staged_record.name) in final_names:
                temporary_name = next(temporary_names)
                yield actions.RenameResult(staged_record, temporary_name)
                staged_record = staged_record.replace(name=temporary_name)
        moves.append(_Move(previous_record, staged_record, final_record))
    for move in moves:
        yield from _plan_final_move(move)


def _plan_final_move(move: _Move) -> Iterator[Action]:
    previous_record, staged_record, final_record = move
    if staged_record.name != final_record.name:
        yield actions.RenameResult(staged_record, final_record.name)
    if (
        previous_record.name != final_record.name
        or previous_record.source_link != final_record.source_link
        or previous_record.stat_fingerprint != final_record.stat_fingerprint
    ):
        # Without a stat fingerprint, the result is relinked again after a kill, even if its source has moved back.
        yield actions.SaveRecord(staged_record.replace(name=final_record.name, stat_fingerprint=""))
        yield actions.RelinkLabelFile(final_record)
    yield actions.SaveRecord(final_record)
