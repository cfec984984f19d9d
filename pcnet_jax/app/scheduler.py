"""Runs the app's background work in order of priority, and owns its results.

The worker thread loads the models, encodes the support set and predicts suggestions. Foreground tasks serve the image
on screen and the next ones; background tasks serve the others, and are cancelled when a foreground task appears.
Adaptation and export take many seconds, so each has a thread, which pauses for foreground tasks. All of them pause
while a user request is in progress.

Every change to the confirmed labels increments the generation. Work for an older generation is cancelled.
"""

import contextlib
import functools
import itertools
import logging
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from pcnet_jax.app.adaptation_schedule import ConfirmedClasses, count_pending_confirmations
from pcnet_jax.app.model_service import ModelService, SupportSelection, UnreadableImageError
from pcnet_jax.app.suggestions import Suggestion
from pcnet_jax.errors import Cancelled, PcnetError
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.runtime import devices

if TYPE_CHECKING:
    from pcnet_jax import Support

_log = logging.getLogger(__name__)

MAX_ADAPTATION_EXAMPLES = 30
_MAX_SUPPORT_EXAMPLES = 8
_PRECOMPILED_SHOT_COUNTS = (2, 6)
_MAX_PRECOMPILED_CLASS_COUNT = 4
_IDLE_POLL_SECONDS = 0.5
_CANCELLATION_POLL_SECONDS = 0.2


class LabelSource(Protocol):
    """The methods of `Workspace` that the scheduler calls."""

    def count_classes(self) -> int: ...
    def get_confirmed_classes(self) -> ConfirmedClasses: ...
    def is_labelled(self, index: int) -> bool: ...
    def select_examples(self, max_count: int) -> SupportSelection: ...
    def mark_changed(self, index: int) -> None: ...


class ScheduledTask(NamedTuple):
    """One unit of work for the worker thread.

    Attributes:
        description: the text for the page's status line.
        image_index: the image to which an error is attributed, if any.
    """

    description: str
    run: Callable[[], object]
    image_index: int | None = None
    is_foreground: bool = True


class SchedulerStatus(NamedTuple):
    """The scheduler's progress, for the page's status line.

    Attributes:
        activity: the running task's description, or "".
        error: the last error that is not attributed to one image, or "".
        current_suggestion_count: the number of unlabelled images with a suggestion of the current generation.
        pending_confirmation_count: the confirmations until the next adaptation, or None if there is no support set.
    """

    activity: str
    error: str
    is_adapting: bool
    current_suggestion_count: int
    pending_confirmation_count: int | None


class _EmbeddingKey(NamedTuple):
    model: Literal["sam", "segmenter"]
    image_index: int


class _CompilationKey(NamedTuple):
    class_count: int
    shot_count: int


_TaskKey = _EmbeddingKey | _CompilationKey


class Scheduler:
    """Computes the support set and the suggestions. Its state is private; other classes change it through methods."""

    def __init__(self, models: ModelService, labels: LabelSource) -> None:
        self._models = models
        self._labels = labels
        self._condition = threading.Condition()
        self._threads: list[threading.Thread] = []

        # Results.
        self._support: Support | None = None
        self._adapted_support: Support | None = None
        self._adapted_images: ConfirmedClasses = {}
        self._suggestions: dict[int, Suggestion] = {}
        self._image_errors: dict[int, str] = {}
        self._error = ""
        self._started_keys: set[_TaskKey] = set()

        # Generations.
        self._generation = 1
        self._support_generation = 0  # the generation that `_support` was encoded from
        self._class_list_generation = 0  # the generation at which a class was last renamed or removed

        # Priorities.
        self._active_indices: Sequence[int] = (0, 1)[: len(models.image_paths)]
        self._visible_indices: Sequence[int] = ()
        self._request_count = 0

        # Progress.
        self._activity = ""
        self._is_running_foreground_task = False
        self._is_adapting = False
        self._is_exporting = False
        self._is_closed = False

    # Threads.

    def start(self) -> None:
        """Starts the worker thread."""
        self.run_in_background(self._run_worker)

    def run_in_background(self, function: Callable[[], None]) -> None:
        """Calls `function` on a new thread, which `close` joins."""
        thread = threading.Thread(target=function, daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self, timeout_seconds: float = 30) -> None:
        """Cancels all work, and waits up to `timeout_seconds` for each thread."""
        with self._lock_and_notify():
            self._is_closed = True
        for thread in self._threads:
            thread.join(timeout_seconds)

    @contextlib.contextmanager
    def _lock_and_notify(self) -> Iterator[None]:
        with self._condition:
            yield
            self._condition.notify_all()

    # Results.

    @property
    def support(self) -> "Support | None":
        """The last encoded support set, or None if no confirmed image has an instance."""
        return self._support

    @property
    def suggestions(self) -> Mapping[int, Suggestion]:
        """A read-only view of each image's last suggestion, of any generation, by image index."""
        return types.MappingProxyType(self._suggestions)

    @property
    def image_errors(self) -> Mapping[int, str]:
        """A read-only view of each unreadable image's error message, by image index."""
        return types.MappingProxyType(self._image_errors)

    def get_status(self) -> SchedulerStatus:
        unlabelled_indices = [index for index in list(self._suggestions) if not self._labels.is_labelled(index)]
        return SchedulerStatus(
            activity=self._activity,
            error=self._error,
            is_adapting=self._is_adapting,
            current_suggestion_count=sum(map(self.has_current_suggestion, unlabelled_indices)),
            pending_confirmation_count=self._count_pending_confirmations() if self._support else None,
        )

    def has_current_suggestion(self, index: int) -> bool:
        suggestion = self._suggestions.get(index)
        return suggestion is not None and suggestion.generation == self._generation

    def get_valid_suggestion(self, index: int) -> Suggestion | None:
        """Returns the image's suggestion, or discards it for recomputation if the image file has changed."""
        suggestion = self._suggestions.get(index)
        if suggestion and suggestion.file_version != self._models.get_file_version(index):
            self._suggestions.pop(index, None)
            self._labels.mark_changed(index)
            return None
        return suggestion

    def wait_for_support(self, cancellation_token: CancellationToken) -> "Support | None":
        """Returns the support set, once the current labels are encoded and no adaptation is pending or running."""

        def is_ready() -> bool:
            return self._support_generation == self._generation and not (self._is_adapting or self._should_adapt())

        while True:
            cancellation_token()
            with self._condition:
                if self._condition.wait_for(is_ready, _CANCELLATION_POLL_SECONDS):
                    return self._support

    # Notifications.

    def prioritize_images(
        self, active_indices: Sequence[int] | None = None, visible_indices: Sequence[int] | None = None
    ) -> None:
        """Sets the images that are processed first. An argument of None keeps its previous value.

        Args:
            active_indices: the image in the editor, followed by those that the user will open next.
            visible_indices: the images whose thumbnails are visible in the overview.
        """
        with self._lock_and_notify():
            if active_indices:
                self._active_indices = active_indices
            if visible_indices is not None:
                self._visible_indices = visible_indices
            # An inactive image's embeddings may be evicted, so they are requested again when it becomes active.
            self._started_keys = {
                key
                for key in self._started_keys
                if isinstance(key, _CompilationKey) or key.image_index in self._active_indices
            }

    def notify_labels_changed(self) -> None:
        """Starts a new generation. Existing suggestions stay available until they are recomputed."""
        with self._lock_and_notify():
            self._generation += 1
            self._error = ""

    def notify_class_list_changed(self) -> None:
        """Starts a new generation and discards all results, whose class names and labels are no longer valid."""
        with self._lock_and_notify():
            self.notify_labels_changed()
            self._class_list_generation = self._generation
            self._support = self._adapted_support = None
            self._adapted_images = {}
            self._suggestions = {}

    def clear_image_error(self, index: int) -> None:
        """Makes an image eligible for tasks again, after it has been read successfully."""
        if self._image_errors.pop(index, None):
            self._labels.mark_changed(index)
            if self._labels.is_labelled(index):
                self.notify_labels_changed()

    # Pausing and cancellation.

    @contextlib.contextmanager
    def pause_for_request(self) -> Iterator[None]:
        """Pauses all work at its next cancellation point while the `with` block serves a user request."""
        with self._lock_and_notify():
            self._request_count += 1
        try:
            yield
        finally:
            with self._lock_and_notify():
                self._request_count -= 1

    @contextlib.contextmanager
    def pause_for_export(self) -> Iterator[None]:
        """Schedules no background task other than adaptation while the `with` block exports the results."""
        with self._lock_and_notify():
            self._is_exporting = True
        try:
            yield
        finally:
            with self._lock_and_notify():
                self._is_exporting = False

    def wait_for_idle(self) -> None:
        """Blocks while a user request or a foreground task runs. It is the cancellation token of other threads.

        Raises:
            Cancelled: if the scheduler is closed.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._is_closed or not (self._request_count or self._is_running_foreground_task)
            )
        if self._is_closed:
            raise Cancelled

    def _create_cancellation_token(self, generation: int, *, is_foreground: bool) -> CancellationToken:
        """Returns a token that blocks during user requests, and cancels a task that is outdated or preempted."""

        def check_cancelled() -> None:
            with self._condition:
                self._condition.wait_for(lambda: self._is_closed or not self._request_count)
                if self._is_closed or generation != self._generation:
                    raise Cancelled
                if not is_foreground and next(self._iter_foreground_tasks(), None):
                    raise Cancelled

        return check_cancelled

    # The worker loop.

    def _run_worker(self) -> None:
        while not self._is_closed:
            with self._lock_and_notify():
                task = None
                if not self._request_count:  # the activity stays during a request, so the status line does not flicker
                    task = self.get_next_task()
                    self._activity = task.description if task else ""
                self._is_running_foreground_task = task is not None and task.is_foreground
                if task is None:
                    self._condition.notify_all()
                    self._condition.wait(_IDLE_POLL_SECONDS)
                    continue
            self.run_task(task)

    def get_next_task(self) -> ScheduledTask | None:
        """Returns the pending task with the highest priority. Tasks are derived from the state; there is no queue."""
        return next(itertools.chain(self._iter_foreground_tasks(), self._iter_background_tasks()), None)

    def run_task(self, task: ScheduledTask) -> None:
        """Runs `task` on the calling thread, and records an exception as an image's or the scheduler's error."""
        try:
            task.run()
        except Cancelled:
            pass
        except UnreadableImageError as error:
            self._set_image_error(error.image_index, error)
            self.notify_labels_changed()  # encodes the support set again, without that image
        except Exception as error:
            if not isinstance(error, PcnetError | OSError):
                _log.exception("%s failed.", task.description)
            if task.image_index is None:
                self._error = str(error)
            else:
                self._set_image_error(task.image_index, error)

    def _set_image_error(self, index: int, error: Exception) -> None:
        self._image_errors[index] = str(error)
        self._labels.mark_changed(index)

    # Task selection.

    def _iter_foreground_tasks(self) -> Iterator[ScheduledTask]:
        """Yields the pending tasks for the active images, in order of priority."""
        models = self._models
        active_indices = [index for index in self._active_indices if index not in self._image_errors]
        if not models.sam.done():
            yield ScheduledTask("Loading the model for clicks; the first time, 150 MB are downloaded", models.load_sam)
        if active_indices:
            yield from self._iter_sam_embedding_task(active_indices[0])
        if not models.segmenter.done():
            description = "Loading the model for suggestions; the first time, 90 MB are downloaded"
            yield ScheduledTask(description, models.load_segmenter)
        if self._support_generation != self._generation:
            yield ScheduledTask("Encoding the confirmed images", self._encode_support)
        for index in active_indices:
            if self._needs_suggestion(index):
                yield self._create_suggestion_task(index, is_foreground=True)
            yield from self._iter_sam_embedding_task(index)
            key = _EmbeddingKey("segmenter", index)
            if key not in self._started_keys and not models.segmenter.exception():
                yield ScheduledTask(
                    "Preparing", self._wrap_once(key, functools.partial(models.embed_image, index)), index
                )

    def _iter_sam_embedding_task(self, index: int) -> Iterator[ScheduledTask]:
        """Yields the task that computes the image's SAM embedding, if that is pending."""
        key = _EmbeddingKey("sam", index)
        if key not in self._started_keys and not self._models.sam.exception():
            embed = functools.partial(self._models.prepare_segment_fn, index)
            yield ScheduledTask("Preparing for clicks", self._wrap_once(key, embed), index)

    def _iter_background_tasks(self) -> Iterator[ScheduledTask]:
        """Yields the other pending tasks, in order of priority."""
        adaptation_task = ScheduledTask("Adapting", self._start_adaptation, is_foreground=False)
        if self._is_exporting:
            if self._should_adapt():
                yield adaptation_task
            return
        if self._models.segmenter.exception():
            return
        if not self._support:
            yield from self._iter_compilation_tasks()

        # In each list, the images without any suggestion come before those with an outdated one.
        visible_indices = sorted(self._visible_indices, key=self._suggestions.__contains__)
        yield from self._iter_suggestion_batches(filter(self._needs_suggestion, visible_indices))
        if self._should_adapt():
            yield adaptation_task
        if self._support and not self._is_adapting:
            start = self._active_indices[0]
            all_indices = [*range(start, len(self._models.image_paths)), *range(start)]
            for has_suggestion in (False, True):
                indices = (index for index in all_indices if (index in self._suggestions) == has_suggestion)
                yield from self._iter_suggestion_batches(filter(self._needs_suggestion, indices))

    def _iter_compilation_tasks(self) -> Iterator[ScheduledTask]:
        """Yields tasks that compile the inference programs while the user annotates the first image."""
        class_count = self._labels.count_classes()
        if not 0 < class_count <= _MAX_PRECOMPILED_CLASS_COUNT:
            return
        token = self._create_cancellation_token(self._generation, is_foreground=False)
        for shot_count in _PRECOMPILED_SHOT_COUNTS:
            key = _CompilationKey(class_count, shot_count)
            if key not in self._started_keys:
                precompile = functools.partial(self._models.compile_programs, class_count, shot_count, token)
                yield ScheduledTask("Compiling", self._wrap_once(key, precompile), is_foreground=False)

    def _wrap_once(self, key: _TaskKey, function: Callable[[], object]) -> Callable[[], None]:
        """Returns `function`, wrapped so that `key` is not scheduled again unless the call is cancelled."""

        def run_once() -> None:
            self._started_keys.add(key)
            try:
                function()
            except Cancelled:
                self._started_keys.discard(key)
                raise

        return run_once

    # Suggestions.

    def _needs_suggestion(self, index: int) -> bool:
        if not self._support or index in self._image_errors:
            return False
        return not (self.has_current_suggestion(index) or self._labels.is_labelled(index))

    def _create_suggestion_task(self, index: int, *, is_foreground: bool) -> ScheduledTask:
        support, generation = self._support, self._support_generation
        token = self._create_cancellation_token(generation, is_foreground=is_foreground)

        def predict() -> None:
            assert support
            suggestion = self._models.predict_suggestion(index, support, generation, token)
            if generation >= self._class_list_generation:
                self._suggestions[index] = suggestion
                self._labels.mark_changed(index)

        return ScheduledTask("Suggesting", predict, index, is_foreground)

    def _iter_suggestion_batches(self, indices: Iterator[int]) -> Iterator[ScheduledTask]:
        """Yields background tasks that predict in parallel on half of the devices; the rest stay free for clicks."""
        if not self._support:
            return

        def run_in_parallel(tasks: Sequence[ScheduledTask]) -> None:
            for get_result in devices.map_on_devices(lambda task: task, self.run_task, tasks):
                get_result()

        batch_size = max(1, len(devices.get_worker_devices()) // 2)
        for batch in itertools.batched(indices, batch_size):
            tasks = [self._create_suggestion_task(index, is_foreground=False) for index in batch]
            if len(tasks) == 1:
                yield tasks[0]
            else:
                yield ScheduledTask("Suggesting", functools.partial(run_in_parallel, tasks), is_foreground=False)

    # The support set.

    def _encode_support(self) -> None:
        generation, support = self._generation, None
        try:
            selection = self._labels.select_examples(_MAX_SUPPORT_EXAMPLES)
            if selection.classes:
                token = self._create_cancellation_token(generation, is_foreground=True)
                support = self._models.encode_support(selection, adapt=False, cancellation_token=token)
        except UnreadableImageError:
            self.notify_labels_changed()  # makes this generation outdated, so the suggestions are not discarded
            raise
        finally:
            self._set_support(support, generation)

    def _set_support(self, support: "Support | None", generation: int) -> None:
        """Stores `support` unless `generation` is outdated. None also discards all suggestions."""
        with self._lock_and_notify():
            if generation != self._generation:
                return
            if support and self._adapted_support:
                support = support.with_adaptation_from(self._adapted_support)
            self._support, self._support_generation = support, generation
            if not support:
                for index in list(self._suggestions):
                    del self._suggestions[index]
                    self._labels.mark_changed(index)

    def _count_pending_confirmations(self) -> int:
        return count_pending_confirmations(self._labels.get_confirmed_classes(), self._adapted_images)

    def _should_adapt(self) -> bool:
        return bool(self._support) and not self._is_adapting and not self._count_pending_confirmations()

    def _start_adaptation(self) -> None:
        """Adapts the model on a new thread, and then starts a generation that uses the adapted parameters."""
        with self._lock_and_notify():
            class_list_generation = self._class_list_generation
            self._is_adapting = True
            self._adapted_images = self._labels.get_confirmed_classes()

        def adapt() -> None:
            selection, support = self._labels.select_examples(MAX_ADAPTATION_EXAMPLES), None
            if selection.classes:
                support = self._models.encode_support(selection, adapt=True, cancellation_token=self.wait_for_idle)
            if class_list_generation == self._class_list_generation:
                self._adapted_support = support
                self.notify_labels_changed()

        def run_adaptation() -> None:
            self.run_task(ScheduledTask("Adapting", adapt))
            with self._lock_and_notify():
                self._is_adapting = False

        self.run_in_background(run_adaptation)
