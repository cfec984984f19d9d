"""Writes a run's metrics to metrics.jsonl and to TensorBoard event files."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from PIL import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

from pcnet_jax.data.io.image_encoding import encode_image
from pcnet_jax.storage import files

_METRICS_FILE_NAME = "metrics.jsonl"
_FLUSH_INTERVAL_SECONDS = 30


def _read_lines_up_to(path: epath.Path, last_step: int) -> list[bytes]:
    """Returns the complete lines of a metrics file for steps up to `last_step`, without their newlines."""
    if not last_step or not path.exists():
        return []
    # Any text after the last newline was truncated by a kill or a full disk.
    *complete_lines, _ = path.read_bytes().split(b"\n")
    return [line for line in complete_lines if json.loads(line)["step"] <= last_step]


class MetricLog:
    """The metric files of one run. Opening them discards the steps after `resume_step`, which the run will repeat.

    Objects in a bucket cannot be appended to, so a remote run writes to a local staging directory and uploads whole
    files.
    """

    def __init__(self, workdir: epath.Path, resume_step: int) -> None:
        self._workdir = workdir
        self._staging_directory = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None
        self._local_directory = Path(self._staging_directory.name if self._staging_directory else workdir)
        self._last_flush_time = time.monotonic()

        lines = _read_lines_up_to(workdir / _METRICS_FILE_NAME, resume_step)
        files.write_bytes(self._local_directory / _METRICS_FILE_NAME, b"".join(line + b"\n" for line in lines))

        tensorboard_directory = self._local_directory / "tensorboard"
        tensorboard_directory.mkdir(exist_ok=True)
        # `SummaryWriter` is not used: on a full disk its background thread dies, and the run then blocks forever.
        self._events_writer = EventsWriter(str(tensorboard_directory / "events"), f".{resume_step}")
        self._write_event(resume_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def _write_event(self, step: int, **event_fields: Any) -> None:
        self._events_writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **event_fields))

    def write_preview(self, step: int, image: Image.Image) -> None:
        """Writes `image` to TensorBoard under the tag "predictions"."""
        png = encode_image(image, "PNG")
        image_proto = summary.Summary.Image(height=image.height, width=image.width, encoded_image_string=png)
        value = summary.Summary.Value(tag="predictions", image=image_proto)
        self._write_event(step, summary=summary.Summary(value=[value]))

    def write_scalars(self, step: int, metrics: Mapping[str, float], tensorboard_metrics: Mapping[str, float]) -> None:
        """Writes `metrics` to both logs, and `tensorboard_metrics` only to TensorBoard.

        Timings belong in `tensorboard_metrics`, so that metrics.jsonl is identical for all runs of one config.
        """
        with (self._local_directory / _METRICS_FILE_NAME).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        for name, value in {**metrics, **tensorboard_metrics}.items():
            self._write_event(step, summary=summary.scalar(name, value))
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._events_writer.flush()
        self._upload_staged_files()
        self._last_flush_time = time.monotonic()

    def close(self) -> None:
        self._events_writer.close()
        self._upload_staged_files()
        if self._staging_directory:
            self._staging_directory.cleanup()

    def _upload_staged_files(self) -> None:
        if not self._staging_directory:
            return
        for path in self._local_directory.rglob("*"):
            if path.is_file():
                (self._workdir / path.relative_to(self._local_directory)).write_bytes(path.read_bytes())
