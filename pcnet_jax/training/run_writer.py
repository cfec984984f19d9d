"""Writes a run's metrics, latest checkpoints and best parameters to its work directory."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from pcnet_jax.evaluation.metrics import DetectionErrors
from pcnet_jax.migrations import work_directories
from pcnet_jax.models.base import Params
from pcnet_jax.runtime import hosts
from pcnet_jax.storage import arrays, files
from pcnet_jax.training.metric_log import MetricLog
from pcnet_jax.training.step import TrainState
from pcnet_jax.training.task import ValidationResult
from pcnet_jax.training.work_directory import BEST_CHECKPOINTS, LATEST_CHECKPOINTS

_WARM_START_FILE_NAME = "start.json"


def _serialize_validation(validation: ValidationResult) -> dict[str, Any]:
    return {"score": validation.miou, "photos": validation.image_count, "errors": validation.errors}


def _deserialize_validation(document: Mapping[str, Any]) -> ValidationResult:
    document = work_directories.migrate_warm_start_scores(document)
    errors = DetectionErrors(*document["errors"]) if document["errors"] else None
    return ValidationResult(document["score"], document["photos"], errors)


class RunWriter:
    """Every host must make the same calls in the same order, but only the leader accesses the files.

    Attributes:
        resume_step: the step of the latest checkpoint when the writer was opened, or 0.
        best_step: the step of the best checkpoint, if there is one.
        best_miou: its validation mIoU, in per cent.
        initial_validation: the validation of the warm start, if the run has one.
    """

    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        self._exit_stack = contextlib.ExitStack()
        self._save_error: OSError | None = None
        self.resume_step = hosts.run_on_leader(lambda: arrays.find_latest_step(workdir / LATEST_CHECKPOINTS) or 0)
        self.best_step = hosts.run_on_leader(lambda: arrays.find_latest_step(workdir / BEST_CHECKPOINTS))
        hosts.run_on_leader(self._open_files)
        self.best_miou = hosts.run_on_leader(self._read_best_miou)
        warm_start_scores = hosts.run_on_leader(self._read_warm_start_scores)
        self.initial_validation = _deserialize_validation(warm_start_scores) if warm_start_scores else None

    def _open_files(self) -> None:
        self._latest_checkpoints = arrays.CheckpointManager(self._workdir / LATEST_CHECKPOINTS, max_to_keep=2)
        self._exit_stack.callback(self._latest_checkpoints.close)
        self._best_checkpoints = arrays.CheckpointManager(self._workdir / BEST_CHECKPOINTS, max_to_keep=1)
        self._exit_stack.callback(self._best_checkpoints.close)
        self._metric_log = MetricLog(self._workdir, self.resume_step)
        self._exit_stack.callback(self._metric_log.close)

    def _read_best_miou(self) -> float | None:
        if self.best_step is None:
            return None
        return float(arrays.load_checkpoint(self._workdir / BEST_CHECKPOINTS, self.best_step)["score"])

    def _read_warm_start_scores(self) -> dict[str, Any] | None:
        path = self._workdir / _WARM_START_FILE_NAME
        return files.read_json(path) if self.resume_step and path.exists() else None

    def restore_state(self, initial_state: TrainState) -> TrainState:
        """Returns the latest checkpoint, or the leader's `initial_state` if there is none, on every host."""
        state = initial_state
        with hosts.propagate_errors():
            if self.resume_step and hosts.is_leader():
                state = self._latest_checkpoints.restore(self.resume_step, initial_state)
        return hosts.broadcast_from_leader(state)

    def log_metrics(self, step: int, metrics: Mapping[str, float], tensorboard_metrics: Mapping[str, float]) -> None:
        hosts.run_on_leader(lambda: self._metric_log.write_scalars(step, metrics, tensorboard_metrics))

    def log_preview(self, step: int, render_fn: Callable[[], Image.Image]) -> None:
        """Logs the image from `render_fn`, which only the leader calls."""
        hosts.run_on_leader(lambda: self._metric_log.write_preview(step, render_fn()))

    def save_warm_start(self, params: Params, validation: ValidationResult) -> None:
        """Saves the warm start as the best checkpoint so far, so that fine-tuning never exports a worse model."""
        path = self._workdir / _WARM_START_FILE_NAME
        hosts.run_on_leader(lambda: files.write_json(path, _serialize_validation(validation)))
        self.initial_validation = validation
        self.save_if_best(0, params, validation)

    def save_if_best(self, step: int, params: Params, validation: ValidationResult) -> None:
        """Replaces the best checkpoint if `validation` has a higher mIoU, and is not worse than the warm start."""

        def save() -> None:
            self._best_checkpoints.save(step, {"params": params, "score": np.array(validation.miou)})
            # This must finish before the step's checkpoint, because a run that resumes from it skips this validation.
            self._best_checkpoints.wait_until_finished()

        if self.initial_validation and validation.is_worse_than(self.initial_validation):
            return
        if step != self.best_step and (self.best_miou is None or validation.miou > self.best_miou):
            hosts.run_on_leader(save)
            self.best_step, self.best_miou = step, validation.miou

    def has_failed_save(self) -> bool:
        """Returns whether a background save on this host failed. The next `save_checkpoint` then raises its error.

        It does not synchronize the hosts.
        """
        if hosts.is_leader():
            try:
                self._latest_checkpoints.check_for_errors()
            except OSError as error:
                self._save_error = error
        return self._save_error is not None

    def save_checkpoint(self, step: int, state: TrainState) -> None:
        """Starts saving `state` in the background."""

        def save() -> None:
            if self._save_error:
                raise self._save_error
            self._metric_log.flush()  # A run that resumes from this checkpoint does not log these steps again.
            self._latest_checkpoints.save(step, state)

        hosts.run_on_leader(save)

    def wait_for_checkpoint(self) -> None:
        hosts.run_on_leader(lambda: self._latest_checkpoints.wait_until_finished())

    def close(self) -> None:
        self._exit_stack.close()
