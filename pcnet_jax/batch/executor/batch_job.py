"""Segments many images and videos into a results directory, and resumes where a previous run stopped.

A run lists its inputs, plans its work against the journal, applies the plan's actions, computes the pending results,
and writes the summary files.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pcnet_jax import __version__
from pcnet_jax.batch.executor import multihost
from pcnet_jax.batch.executor.action_runner import execute_actions
from pcnet_jax.batch.executor.failures import collect_failure, wrap_unexpected_errors
from pcnet_jax.batch.executor.multihost import ShardReport
from pcnet_jax.batch.executor.result_processor import ResultProcessor
from pcnet_jax.batch.inputs.discovery import find_input_files
from pcnet_jax.batch.inputs.listing import BatchInput, list_inputs
from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.planner.planning import BatchPlan, plan_actions
from pcnet_jax.batch.planner.request import BatchRequest, DirectoryState
from pcnet_jax.batch.reports import overlay_videos, summaries
from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.reports.tables import PixelSize
from pcnet_jax.batch.state.records import LabelMeState, group_by_video
from pcnet_jax.batch.state.result_store import ResultStore, open_result_store
from pcnet_jax.errors import Cancelled, format_truncated_list
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.inference.support import Support
from pcnet_jax.runtime import hosts
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint, hash_file

_log = logging.getLogger(__name__)


class BatchReport(NamedTuple):
    """The outcome of a run. Each count is of images and video frames.

    Attributes:
        segmented_count: the inputs that this run segmented.
        up_to_date_count: the other inputs that have a finished result.
        reviewed_count: the inputs whose result is a correction.
        failures: an error message for each file that could not be processed.
        backed_up_files: the original names of the files that were moved to `set-aside/`.
    """

    segmented_count: int
    up_to_date_count: int
    reviewed_count: int
    failures: list[str]
    backed_up_files: Sequence[str] = ()


@dataclasses.dataclass(eq=False)
class BatchJob:
    """The job that `pcnet segment` and the labelling app's export run. An error in one file does not stop it.

    Attributes:
        segmenter: the model and its inference settings.
        support: the encoded support set.
        output_directory: the results directory, which may contain previous results.
        formats: the export formats to add, among coco, labelme and yolo. Existing formats are always updated.
        restore_removed: whether to write again the LabelMe files that the user has removed.
        pixel_size: adds measurements in physical units to the tables and the gallery.
        frame_step: only video frames whose index is a multiple of this are segmented.
        boxes: "outline" converts the boxes and points in LabelMe files to masks, and "fill" keeps them as drawn.
        label_files: by image path, the app's LabelMe file that is used instead of a prediction.
        on_progress: called with the finished and the total image count. It may raise `Cancelled`.
        mask_generator: converts boxes and points to masks.
        cancellation_token: passed to `Segmenter.segment`.
    """

    segmenter: Segmenter
    support: Support
    output_directory: Path
    formats: Collection[str] = ()
    restore_removed: bool = False
    pixel_size: PixelSize | None = None
    frame_step: int = 1
    boxes: str = "outline"
    label_files: Mapping[Path, Path] = dataclasses.field(default_factory=dict)
    on_progress: Callable[[int, int], None] = lambda *_: None
    mask_generator: PromptMaskGenerator = dataclasses.field(default_factory=PromptMaskGenerator)
    cancellation_token: CancellationToken | None = None

    def __post_init__(self) -> None:
        self._request = self._build_request()
        self._processor = ResultProcessor(
            segmenter=self.segmenter,
            support=self.support,
            settings_fingerprint=self._request.settings_fingerprint,
            label_files=self._request.label_files,
            prompt_mask_fn=self.mask_generator.generate_instances if self.boxes == "outline" else None,
            on_progress=self.on_progress,
            cancellation_token=self.cancellation_token,
        )

    def run(self, inputs: Sequence[Path], mask_files: Collection[Path] = ()) -> BatchReport:
        """Segments the files in `inputs`, and the contents of its directories except for `mask_files`."""
        return self._run(lambda: find_input_files(inputs, mask_files))

    def run_images(self, relative_paths: Mapping[Path, Path]) -> BatchReport:
        """Segments exactly the files that are keys of `relative_paths`, and names each result after its value."""
        return self._run(lambda: relative_paths)

    def _build_request(self) -> BatchRequest:
        """Returns the request. Journals store its fingerprints, so their parts and order must not change."""
        support, segmenter = self.support, self.segmenter
        classes, colours = list(support.classes.items()), sorted(support.colours.items())
        label_hashes = [hash_file(label_file) for _, label_file in sorted(self.label_files.items())]

        def compute_settings_fingerprint(model_fingerprint: str) -> str:
            return compute_stored_fingerprint(
                model_fingerprint, support.examples_fingerprint, classes, segmenter.settings, *label_hashes
            )

        equivalent_fingerprints = []
        if support.model_fingerprint == segmenter.model_fingerprint:
            equivalent_fingerprints.append(compute_settings_fingerprint(segmenter.legacy_model_fingerprint))
        build_id = f"{__version__} {segmenter.dtype}"
        if colours:
            build_id += f" {compute_stored_fingerprint(colours)}"
        return BatchRequest(
            classes=dict(classes),
            settings_fingerprint=compute_settings_fingerprint(support.model_fingerprint),
            equivalent_fingerprints=equivalent_fingerprints,
            build_id=build_id,
            correction_fingerprint=compute_stored_fingerprint(
                sorted(support.classes), self.boxes, colours, segmenter.min_area
            ),
            label_files={image_path.resolve(): label_file for image_path, label_file in self.label_files.items()},
            restore_removed=self.restore_removed,
        )

    def _run(self, find_files: Callable[[], Mapping[Path, Path]]) -> BatchReport:
        """Runs the job on every host. Only host 0 calls `find_files` and plans."""
        hosts.require_equal_across_hosts(
            {"examples or settings": self._request.settings_fingerprint, "release or precision": self._request.build_id}
        )
        if not hosts.is_leader():
            return self._run_worker()
        with contextlib.ExitStack() as stack:
            with hosts.propagate_errors():
                relative_paths = find_files()
                store = stack.enter_context(open_result_store(self.output_directory))
                options = OutputOptions(summaries.resolve_formats(store, self.formats), self.support.colours)
                listing = list_inputs(relative_paths, self.frame_step)
                plan = self._prepare_directory(store, listing.inputs, options)
            segmented_count, failures = self._process_plan(store, plan, options, listing.error_messages)
            return _build_report(store, plan, segmented_count, failures)

    def _run_worker(self) -> BatchReport:
        with hosts.propagate_errors():
            pass  # host 0 prepares the directory
        report = multihost.run_worker(self.output_directory, self._processor.segment_records)
        with hosts.propagate_errors():
            pass  # host 0 writes the summary files, and JAX would abort it soon after another host exits
        return BatchReport(report.segmented_count, up_to_date_count=0, reviewed_count=0, failures=report.failures)

    def _prepare_directory(self, store: ResultStore, inputs: Sequence[BatchInput], options: OutputOptions) -> BatchPlan:
        """Plans the run, and applies the plan's actions to the previous results."""
        state = DirectoryState(store.list_records(), store.classes)
        plan = plan_actions(state, inputs, FileView(store), self._request._replace(formats=options.formats))
        execute_actions(store, plan.actions)
        _log_side_effects(store, plan)
        return plan

    def _process_plan(
        self, store: ResultStore, plan: BatchPlan, options: OutputOptions, input_errors: Sequence[str]
    ) -> ShardReport:
        """Writes the pending results and the summary files, and returns the report of all hosts."""
        try:
            correction_errors = self._processor.apply_corrections(store, plan.records_to_correct, options)
            previous_failures = [*input_errors, *plan.error_messages, *correction_errors]
            segmented_count, failures = multihost.run_coordinator(
                store, plan.records_to_segment, options, self._processor.segment_records, previous_failures
            )
            with hosts.propagate_errors():
                failures += _write_overlay_videos(store, options)
                with collect_failure(failures):
                    summaries.write_summaries(store, options, self.pixel_size)
                    store.directory.update_metadata({summaries.PENDING_FORMATS_KEY: []})
                store.directory.compact()
        except (KeyboardInterrupt, Cancelled):
            summaries.write_summaries(store, options, self.pixel_size)
            raise
        return ShardReport(segmented_count, failures)


def _write_overlay_videos(store: ResultStore, options: OutputOptions) -> list[str]:
    """Writes the overlay of each video that still exists, and returns an error message for each failure."""
    failures: list[str] = []
    for frame_records in group_by_video(record for record in store.list_records() if record.is_done):
        video_path = store.get_source_path(next(iter(frame_records.values())))
        with collect_failure(failures), wrap_unexpected_errors(video_path):
            if video_path.exists():
                overlay_videos.write_overlay_video(store, frame_records, options)
    return failures


def _build_report(store: ResultStore, plan: BatchPlan, segmented_count: int, failures: Sequence[str]) -> BatchReport:
    finished_records = [record for record in map(store.get_record, plan.input_names) if record and record.is_done]
    return BatchReport(
        segmented_count=segmented_count,
        up_to_date_count=len(finished_records) - segmented_count,
        reviewed_count=sum(record.correction_kind is not None for record in finished_records),
        failures=list(dict.fromkeys(failures)),  # several steps or hosts may report the same damaged video
        backed_up_files=store.backed_up_files,
    )


def _log_side_effects(store: ResultStore, plan: BatchPlan) -> None:
    if store.backed_up_files:
        _log.warning(
            "Moved files that no longer match their image or the other results to %s: %s.",
            store.backup_directory,
            format_truncated_list(store.backed_up_files, 3),
        )
    if missing_sources := dict.fromkeys(record.source_link for record in plan.orphaned_records):
        _log.info(
            "Keeping the results of missing images until their masks are removed: %s.",
            format_truncated_list(missing_sources, 3),
        )
    if removed_count := sum(record.labelme_state is LabelMeState.REMOVED for record in store.list_records()):
        _log.info("Skipped %d LabelMe files that were removed; --restore_removed writes them again.", removed_count)
