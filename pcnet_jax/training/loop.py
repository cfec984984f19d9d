"""The training loop, for any `Task`."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from tqdm import tqdm

from pcnet_jax.errors import PcnetError
from pcnet_jax.models.base import Metrics, Params
from pcnet_jax.runtime import hosts
from pcnet_jax.training.examples import RawExample
from pcnet_jax.training.initialization import initialize_params
from pcnet_jax.training.input_pipeline import open_batches
from pcnet_jax.training.optimization import build_learning_rate_schedule, build_optimizer, stop_frozen_gradients
from pcnet_jax.training.run_writer import RunWriter
from pcnet_jax.training.step import TrainState, make_step, replicate_on_devices
from pcnet_jax.training.task import Task, ValidationResult


class TrainingResult(NamedTuple):
    """The result of one `pcnet train` command.

    Attributes:
        start_step: the step from which the command resumed, or 0.
        end_step: the step that it reached, which is below `total_steps` if it was interrupted.
        total_steps: `train.steps`.
        initial_validation: the validation of the warm start, if the run has one.
        latest_validation: the last validation that this command ran.
        best_step: the step of the best checkpoint; 0 is the warm start.
        best_miou: the validation mIoU of the best checkpoint, in per cent.
    """

    start_step: int
    end_step: int
    total_steps: int
    initial_validation: ValidationResult | None = None
    latest_validation: ValidationResult | None = None
    best_step: int | None = None
    best_miou: float | None = None


@contextlib.contextmanager
def _capture_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM or SIGINT sets. A repeated signal goes to the previous handler."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def request_stop(number: int, _frame: Any) -> None:
        stop_event.set()
        signal.signal(number, previous_handlers[signal.Signals(number)])

    for number in signal_numbers:
        signal.signal(number, request_stop)
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _fetch_finite[T](tree: T, step: int) -> T:
    """Transfers a pytree to the host, and raises `PcnetError` if it contains NaN or infinity."""
    tree = jax.device_get(tree)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise PcnetError(
            f"The loss, its gradient or the parameters became non-finite by step {step}. No checkpoint contains these "
            "values; lower optimizer.learning_rate or set optimizer.clip_norm, in a new --workdir."
        )
    return tree


def _average_metrics(step_metrics: Sequence[Metrics]) -> dict[str, float]:
    return {name: float(np.mean([metrics[name] for metrics in step_metrics])) for name in step_metrics[0]}


def _is_interval_end(step: int, total_steps: int, interval: int) -> bool:
    return step % interval == 0 or step == total_steps


def _run_validation(task: Task, writer: RunWriter, step: int, device_params: Params) -> ValidationResult | None:
    """Validates the parameters, saves them if they are the best so far, and logs a preview of their predictions."""
    # On a CPU, `device_get` aliases the buffers that the next step overwrites, so they are copied.
    params = jax.tree.map(np.array, _fetch_finite(device_params, step))
    validation = task.validate(params)
    if validation:
        writer.save_if_best(step, params, validation)
        writer.log_preview(step, functools.partial(task.render_preview, params))
    return validation


def run_training_loop(
    task: Task, config: ConfigDict, workdir: epath.Path, warm_start_params: Params | None = None
) -> TrainingResult:
    """Trains until `train.steps` or a stop signal, and writes checkpoints and metrics to `workdir`.

    Training resumes from the latest checkpoint if there is one. Otherwise it starts from `warm_start_params`, or from
    `initialize_params` if they are None. Every host must call this function.
    """
    train_config = config.train
    total_steps = train_config.steps
    optimizer = build_optimizer(config.optimizer, total_steps)
    learning_rate_schedule = build_learning_rate_schedule(config.optimizer, total_steps)

    def loss_fn(params: Params, backbone_params: Params, example: RawExample) -> tuple[Float[Array, ""], Metrics]:
        return task.compute_loss(stop_frozen_gradients(config.optimizer, params), backbone_params, example)

    train_step = make_step(loss_fn, optimizer)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(contextlib.closing(RunWriter(workdir)))
        step = writer.resume_step
        # The input workers start first, so that their start-up overlaps with compilation.
        batches = stack.enter_context(open_batches(task, train_config, step))
        params = initialize_params(task, config, warm_start_params)
        state = writer.restore_state(TrainState(params=params, optimiser=optimizer.init(params)))
        if warm_start_params is not None and step == 0:
            initial_validation = task.validate(warm_start_params)
            if initial_validation:
                writer.save_warm_start(warm_start_params, initial_validation)

        stop_event = stack.enter_context(_capture_stop_signals())
        is_true_on_any_host = hosts.AsyncAllReduceAny()
        progress_bar = stack.enter_context(
            tqdm(
                initial=step,
                total=total_steps,
                unit="step",
                mininterval=1,
                smoothing=0.05,
                disable=not hosts.is_leader(),
            )
        )
        state, backbone_params = replicate_on_devices((state, task.backbone.params))
        latest_validation = None
        unlogged_metrics: list[Metrics] = []
        last_log_time = time.perf_counter()
        for microbatches in batches:
            state, metrics = train_step(state, backbone_params, microbatches)
            # Waiting for the previous step keeps the host at most one step ahead of the devices.
            jax.block_until_ready(unlogged_metrics[-1:])
            unlogged_metrics.append(metrics)
            step += 1
            progress_bar.update()

            should_stop = is_true_on_any_host(stop_event.is_set() or writer.has_failed_save())
            should_validate = _is_interval_end(step, total_steps, config.validation.every)
            if should_validate or _is_interval_end(step, total_steps, train_config.log_every):
                mean_metrics = _average_metrics(_fetch_finite(unlogged_metrics, step))
                example_count = len(unlogged_metrics) * train_config.batch_size
                examples_per_second = example_count / (time.perf_counter() - last_log_time)
                if should_validate:
                    latest_validation = _run_validation(task, writer, step, state.params)
                    if latest_validation:
                        mean_metrics["validation_miou"] = latest_validation.miou
                tensorboard_metrics = {
                    "learning_rate": float(learning_rate_schedule(step - 1)),
                    "episodes_per_second": examples_per_second,
                }
                writer.log_metrics(step, mean_metrics, tensorboard_metrics)
                unlogged_metrics, last_log_time = [], time.perf_counter()
                progress_bar.set_postfix(loss=mean_metrics["loss"], best_miou=writer.best_miou, refresh=False)
            if should_stop or _is_interval_end(step, total_steps, train_config.checkpoint_every):
                _fetch_finite(unlogged_metrics, step)
                writer.save_checkpoint(step, _fetch_finite(state, step))
            if should_stop:
                break

        writer.wait_for_checkpoint()
        return TrainingResult(
            start_step=writer.resume_step,
            end_step=step,
            total_steps=total_steps,
            initial_validation=writer.initial_validation,
            latest_validation=latest_validation,
            best_step=writer.best_step,
            best_miou=writer.best_miou,
        )
