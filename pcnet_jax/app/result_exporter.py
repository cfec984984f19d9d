"""Exports every image's result with the same `BatchJob` as `pcnet segment`."""

import dataclasses
import logging
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pcnet_jax.app.workspace import Workspace
from pcnet_jax.batch.reports.tables import PixelSize
from pcnet_jax.errors import Cancelled, PcnetError, format_truncated_list

if TYPE_CHECKING:
    from pcnet_jax.batch.executor.batch_job import BatchReport

_log = logging.getLogger(__name__)

_MAX_LISTED_FAILURES = 20
_SUPPORT_FILE_NAME = "support.safetensors"


class _ExportOptions(NamedTuple):
    threshold: float
    formats: Sequence[str]
    pixel_size: PixelSize | None


@dataclasses.dataclass
class ExportStatus:
    """The progress or the outcome of the last export. Its fields are the JSON keys of `ExportStatus` in api.js.

    Attributes:
        state: `finished` means that the tables were written, possibly without the images in `failures`.
        done: the number of images that have a result.
        failures: the first few of `failure_count` error messages.
        notices: what happened to files that were edited in the results directory.
        command: applies the same examples and settings to new images.
    """

    directory: str
    state: Literal["idle", "running", "finished", "cancelled", "failed"] = "idle"
    done: int = 0
    total: int = 0
    failure_count: int = 0
    failures: Sequence[str] = ()
    notices: Sequence[str] = ()
    command: str = ""


class ResultExporter:
    """Runs one export at a time in the background, and reports its progress in `status`.

    Args:
        workspace: provides the images, their labels and the support set.
        image_directory: results are named by the images' paths relative to it.
        output_directory: the results directory.
        model_flags: the app's command-line flags that a later `pcnet segment` needs to use the same support set.
    """

    def __init__(
        self, workspace: Workspace, image_directory: Path, output_directory: Path, model_flags: Sequence[str] = ()
    ) -> None:
        self._workspace = workspace
        self._image_directory = image_directory
        self._output_directory = output_directory
        self._model_flags = model_flags
        self._cancel_requested = threading.Event()
        self.status = ExportStatus(str(output_directory))

    def start(self, threshold_percent: int, formats: Sequence[str], pixel_size: str) -> None:
        """Starts an export. `formats` and `pixel_size` are as for `pcnet segment`; a blank `pixel_size` means none."""
        options = _ExportOptions(
            threshold=threshold_percent / 100,
            formats=formats,
            pixel_size=PixelSize.parse(pixel_size) if pixel_size.strip() else None,
        )
        if self.status.state == "running":
            raise PcnetError("The results are already being written.")
        if not any(self._workspace.get_confirmed_classes().values()):
            raise PcnetError("Confirm an image with an object first.")
        self._workspace.save_export_settings({"formats": list(formats), "pixel_size": pixel_size})
        self._cancel_requested.clear()
        self.status = ExportStatus(str(self._output_directory), "running")
        self._workspace.scheduler.run_in_background(lambda: self._run_export(options))

    def cancel(self) -> None:
        """Stops the export at its next cancellation point. The next export continues from there."""
        self._cancel_requested.set()

    def _check_cancelled(self) -> None:
        """Raises `Cancelled` after `cancel`, and blocks while the user waits for other work."""
        if self._cancel_requested.is_set():
            raise Cancelled
        self._workspace.scheduler.wait_for_idle()

    def _report_progress(self, done_count: int, total_count: int) -> None:
        self.status.done, self.status.total = done_count, total_count
        self._check_cancelled()

    def _run_export(self, options: _ExportOptions) -> None:
        try:
            with self._workspace.scheduler.pause_for_export():
                report = self._write_results(options)
            self.status = self._build_final_status(report, options)
        except Cancelled:
            self.status = dataclasses.replace(self.status, state="cancelled")
        except Exception as error:
            if not isinstance(error, PcnetError | OSError):
                _log.exception("Writing the results failed.")
            self.status = dataclasses.replace(self.status, state="failed", failures=[str(error)])

    def _write_results(self, options: _ExportOptions) -> "BatchReport":
        """Writes the support set and every image's result. A confirmed image's result is its label file."""
        # Importing this at module level would delay the server's start.
        from pcnet_jax.batch.executor.batch_job import BatchJob  # noqa: PLC0415

        workspace = self._workspace
        image_paths = workspace.models.image_paths
        for index in filter(workspace.is_labelled, range(len(image_paths))):
            workspace.refresh_image(index)
        support = workspace.scheduler.wait_for_support(self._check_cancelled)
        if support is None:
            raise PcnetError(workspace.scheduler.get_status().error or "No confirmed image can be read.")
        support = dataclasses.replace(support, colours=workspace.store.classes)

        label_files = {}
        for name, image_path in zip(workspace.names, image_paths, strict=True):
            entry = workspace.store.entries.get(name)
            if entry and entry.state == "confirmed":
                label_files[image_path] = entry.path
        job = BatchJob(
            workspace.models.segmenter.result().with_threshold(options.threshold),
            support,
            self._output_directory,
            options.formats,
            pixel_size=options.pixel_size,
            label_files=label_files,
            mask_generator=workspace.models.create_mask_generator(),
            on_progress=self._report_progress,
            cancellation_token=self._check_cancelled,
        )
        report = job.run_images({path: path.relative_to(self._image_directory) for path in image_paths})
        support.save(self._output_directory / _SUPPORT_FILE_NAME)
        return report

    def _build_final_status(self, report: "BatchReport", options: _ExportOptions) -> ExportStatus:
        notices = []
        if report.reviewed_count:
            notices.append(f"Images whose result is a file that you edited in that directory: {report.reviewed_count}.")
        if report.backed_up_files:
            file_list = format_truncated_list(report.backed_up_files, 3)
            notices.append(f"Outdated files were moved to set-aside/ there: {file_list}.")
        return ExportStatus(
            str(self._output_directory),
            "finished",
            done=report.segmented_count + report.up_to_date_count,
            total=len(self._workspace.names),
            failure_count=len(report.failures),
            failures=report.failures[:_MAX_LISTED_FAILURES],
            notices=notices,
            command=self._format_segment_command(options),
        )

    def _format_segment_command(self, options: _ExportOptions) -> str:
        """Returns the shell command that segments new images with the same support set and options."""
        support_path = self._output_directory / _SUPPORT_FILE_NAME
        flags = [f"--support={support_path}", f"--threshold={options.threshold:g}", *self._model_flags]
        if options.formats:
            flags.append(f"--format={','.join(options.formats)}")
        if options.pixel_size:
            flags.append(f"--pixel_size={options.pixel_size.length:g}{options.pixel_size.unit}")
        return shlex.join(["pcnet", "segment", *flags, "--out=NEW_RESULTS", "NEW_IMAGES"])
