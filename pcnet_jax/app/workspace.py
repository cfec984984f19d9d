"""The app's state and operations, independent of HTTP.

Concurrency is optimistic: an edit names the snapshot that the user saw, and fails if the files have changed since.
"""

import contextlib
import dataclasses
import functools
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

import cachetools
import numpy as np
from PIL import Image

from pcnet_jax.app import edits, example_selection, prompt_edits
from pcnet_jax.app.annotations import AnnotationState, ImageAnnotations, ImageState, compute_agreement
from pcnet_jax.app.edits import Edit, PreparedSam
from pcnet_jax.app.history import ClassChange, ClassCommand, Direction, History, ImageChange
from pcnet_jax.app.label_store import ExportSettings, LabelStore
from pcnet_jax.app.model_service import ModelService, SupportSelection, wrap_image_errors
from pcnet_jax.app.scheduler import MAX_ADAPTATION_EXAMPLES, Scheduler
from pcnet_jax.app.suggestions import DEFAULT_THRESHOLD_PERCENT
from pcnet_jax.batch.state.annotations import SourceImage
from pcnet_jax.data.formats import shapes
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.errors import PcnetError
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap

_LATEST_SNAPSHOT_COUNT = 20
_SERVED_SNAPSHOT_COUNT = 64
_CACHED_DESCRIPTOR_COUNT = 512
_DESCRIPTOR_IMAGE_SIZE = 64  # pixels


class EditConflictError(PcnetError):
    """The image or its labels have changed since the page received them."""


class Snapshot(NamedTuple):
    """One image's annotations as they were sent to a page.

    Attributes:
        version: a unique id, which the page sends back with an edit.
        fingerprint: `LabelStore.compute_fingerprint` of the image at that time.
    """

    version: str
    image_index: int
    fingerprint: str
    annotations: ImageAnnotations


class EditResult(NamedTuple):
    """The saved snapshot, and the id of the instance to select."""

    snapshot: Snapshot
    selected_id: int | None


class HistoryResult(NamedTuple):
    """The effect of an undo or a redo. A change to the class list has no `snapshot`."""

    message: str
    snapshot: Snapshot | None = None
    selected_id: int | None = None


class ImageRow(TypedDict):
    """One image's summary in the overview. It is `Row` in static/api.js."""

    index: int
    revision: int
    state: AnnotationState | Literal["unreadable"]
    counts: Mapping[str, int]
    file_version: str
    uncertainty: NotRequired[float]
    error: NotRequired[str]


class ChangedRows(NamedTuple):
    """The rows that changed up to `revision`, which the page sends with its next poll."""

    revision: int
    rows: list[ImageRow]


class LabelThumbnail(NamedTuple):
    """An image's labels or suggestion at a reduced size."""

    label_map: LabelMap
    is_confirmed: bool


class Workspace:
    """Combines the stored labels, the suggestions and the undo history. Images are identified by index in `names`."""

    def __init__(self, names: Sequence[str], store: LabelStore, models: ModelService) -> None:
        self.names = names
        self.store = store
        self.models = models
        self.scheduler = Scheduler(models, self)
        self.history = History()
        self._index_by_name = {name: index for index, name in enumerate(names)}
        self._lock = threading.RLock()
        # Each image's fingerprint after the last write. Its history applies only while that is current.
        self._written_fingerprints: dict[int, str] = {}
        # The last saved snapshot by image index. Unlike the label file, it has the SAM prompts.
        self._latest_snapshots: cachetools.LRUCache[int, Snapshot] = cachetools.LRUCache(_LATEST_SNAPSHOT_COUNT)
        # The snapshots that an edit may refer to, by version.
        self._served_snapshots: cachetools.LRUCache[str, Snapshot] = cachetools.LRUCache(_SERVED_SNAPSHOT_COUNT)
        self._read_example_cached = functools.lru_cache(2 * MAX_ADAPTATION_EXAMPLES)(self._read_example_from_disk)
        self._compute_descriptor_cached = functools.lru_cache(_CACHED_DESCRIPTOR_COUNT)(self._compute_descriptor)
        # A counter of all changes, and its value at each image's last change.
        self._revision = 1
        self._image_revisions = [1] * len(names)
        self._revision_lock = threading.Lock()

    # The `LabelSource` protocol, for the scheduler.

    def count_classes(self) -> int:
        return len(self.store.classes)

    def get_confirmed_classes(self) -> dict[int, set[str]]:
        """Returns the class names in each readable confirmed image, by image index, with the latest saved last."""
        entries = ((self._index_by_name[name], entry) for name, entry in self.store.entries.copy().items())
        return {
            index: set(entry.counts)
            for index, entry in entries
            if entry.state == "confirmed" and not entry.error and index not in self.scheduler.image_errors
        }

    def is_labelled(self, index: int) -> bool:
        """Returns whether the image is a draft or confirmed."""
        return self.names[index] in self.store.entries

    def mark_changed(self, index: int) -> None:
        """Includes the image's row in the page's next poll."""
        with self._revision_lock:
            self._image_revisions[index] = self._revision + 1
            self._revision += 1

    def select_examples(self, max_count: int) -> SupportSelection:
        """Selects up to about `max_count` confirmed images as the support set.

        Raises:
            UnreadableImageError: if one of them cannot be read.
        """

        def get_descriptor(index: int) -> example_selection.Descriptor:
            return self._compute_descriptor_cached(index, self._image_revisions[index])

        indices = example_selection.select_diverse_examples(self.get_confirmed_classes(), get_descriptor, max_count)
        annotations_by_index = {index: self._read_example(index) for index in indices}
        label_by_name = self.store.label_by_name
        readers = {
            index: functools.partial(annotations.to_label_map, label_by_name)
            for index, annotations in annotations_by_index.items()
            if annotations.state == "confirmed"
        }
        # A class whose instances are all occluded by others is absent from the label maps, so it is omitted.
        present_labels = {label for read in readers.values() for label in mask_files.count_values(read())}
        present_names = [name for name in self.store.classes if label_by_name.get(name) in present_labels]
        return SupportSelection(readers, {label_by_name[name]: name for name in present_names})

    def _read_example(self, index: int) -> ImageAnnotations:
        with wrap_image_errors(index):
            with self._lock:
                fingerprint = self.refresh_image(index)
                latest = self._latest_snapshots.get(index)
            if latest and latest.fingerprint == fingerprint:
                return latest.annotations
            return self._read_example_cached(index, fingerprint)

    def _read_example_from_disk(self, index: int, _fingerprint: str) -> ImageAnnotations:
        """Reads without the lock, and without evicting the decoded images that are on screen."""
        pixels = images.read_image(self.models.image_paths[index], bands=self.models.bands)
        return self._read_annotations(index, pixels)

    def _read_annotations(self, index: int, pixels: np.ndarray) -> ImageAnnotations:
        image = SourceImage(self.models.image_paths[index], pixels)
        return self.store.read(self.names[index], image, self.models.generate_prompt_masks)

    def _compute_descriptor(self, index: int, _revision: int) -> example_selection.Descriptor:
        with wrap_image_errors(index):
            pixels = images.read_thumbnail(self.models.image_paths[index], _DESCRIPTOR_IMAGE_SIZE, self.models.bands)
            thumbnail = self.read_label_thumbnail(index, DEFAULT_THRESHOLD_PERCENT, _DESCRIPTOR_IMAGE_SIZE)
            return example_selection.compute_descriptor(pixels, thumbnail.label_map > 0)

    # Queries from the page.

    def describe_image(self, index: int, threshold_percent: int) -> ImageRow:
        """Returns the image's row in the overview."""
        row = ImageRow(
            index=index,
            revision=self._image_revisions[index],
            state="new",
            counts={},
            file_version=self.models.get_file_version(index),
        )
        entry = self.store.entries.get(self.names[index])
        suggestion = self.scheduler.suggestions.get(index)
        if entry:
            row.update({"state": entry.state, "counts": entry.counts})
        elif suggestion:
            row.update({"state": "suggested", "counts": suggestion.counts[threshold_percent]})
            row["uncertainty"] = round(suggestion.uncertainty, 3)
        if error := self.scheduler.image_errors.get(index) or (entry.error if entry else ""):
            row.update({"state": "unreadable", "error": error})
        return row

    def list_changed_rows(self, since_revision: int, threshold_percent: int) -> ChangedRows:
        latest_revision = self._revision
        indices = (index for index, revision in enumerate(self._image_revisions) if revision > since_revision)
        return ChangedRows(latest_revision, [self.describe_image(index, threshold_percent) for index in indices])

    def read_label_thumbnail(self, index: int, threshold_percent: int, max_size: int) -> LabelThumbnail:
        """Returns the image's labels, or else its suggestion, with a longer side of `max_size` pixels."""
        name = self.names[index]
        suggestion = self.scheduler.suggestions.get(index)
        if suggestion and name not in self.store.entries:
            result = suggestion.to_result(threshold_percent, _scale_shape(suggestion.image_shape, max_size))
            return LabelThumbnail(result.mask.astype(np.uint16), is_confirmed=False)

        stored_shapes, image_shape = self.store.read_shapes(name)
        thumbnail_shape = _scale_shape(image_shape, max_size)
        entry = self.store.entries.get(name)
        if all(shape.kind == "polygon" for shape in stored_shapes):  # these can be rasterized at the reduced size
            scaled_shapes = [
                shape._replace(points=shape.points * thumbnail_shape[0] / image_shape[0]) for shape in stored_shapes
            ]
            label_map = shapes.rasterize_label_map(scaled_shapes, thumbnail_shape)
        else:
            full_size_map = Image.fromarray(shapes.rasterize_label_map(stored_shapes, image_shape))
            label_map = np.asarray(full_size_map.resize(thumbnail_shape[::-1], Image.Resampling.NEAREST))
        return LabelThumbnail(label_map, is_confirmed=entry is not None and entry.state == "confirmed")

    def refresh_image(self, index: int) -> str:
        """Detects external changes to an image and its label file, and returns their fingerprint."""
        with self._lock:
            if self.store.refresh_entry(self.names[index]):
                self.scheduler.notify_labels_changed()
                self.mark_changed(index)
            return self.store.compute_fingerprint(self.names[index])

    def _create_snapshot(self, index: int, fingerprint: str, annotations: ImageAnnotations) -> Snapshot:
        snapshot = Snapshot(uuid.uuid4().hex, index, fingerprint, annotations)
        with self._lock:
            self._served_snapshots[snapshot.version] = snapshot
        return snapshot

    def open_image(self, index: int, threshold_percent: int) -> Snapshot:
        """Returns the image's stored annotations, or else its suggestion."""
        with self.scheduler.pause_for_request():
            with self._lock:
                fingerprint = self.refresh_image(index)
                latest = self._latest_snapshots.get(index)
                if latest and latest.fingerprint == fingerprint and self.is_labelled(index):
                    annotations = latest.annotations
                else:
                    annotations = self._read_annotations(index, self.models.read_image(index))
            if annotations.state == "new" and (suggestion := self.scheduler.get_valid_suggestion(index)):
                annotations = self._refine_suggestion(index, suggestion.to_annotations(threshold_percent))
            self.scheduler.clear_image_error(index)
            return self._create_snapshot(index, fingerprint, annotations)

    def _refine_suggestion(self, index: int, suggestion: ImageAnnotations) -> ImageAnnotations:
        """Refines the suggestion's masks with SAM, if that has been loaded."""
        if suggestion.instances and self.models.sam.done() and not self.models.sam.exception():
            return prompt_edits.refine_suggestion(self.models.prepare_segment_fn(index), suggestion)
        return suggestion

    def prepare_viewport(self, index: int, visible_xyxy: Sequence[float] | None) -> None:
        """Computes SAM's embedding of the part of the image on screen, so that the next click is fast."""
        with self.scheduler.pause_for_request():
            crop = edits.select_prompt_crop(visible_xyxy, self.models.read_image(index).shape[:2])
            self.models.prepare_segment_fn(index, crop)

    # Changes.

    def _get_current_snapshot(self, index: int, version: str) -> Snapshot:
        """Returns the snapshot that the user saw, even if a newer suggestion exists.

        Raises:
            EditConflictError: if `version` is unknown, or the image or its label file has changed since.
        """
        with self._lock:
            snapshot = self._served_snapshots.get(version)
            if not snapshot or snapshot.image_index != index or snapshot.fingerprint != self.refresh_image(index):
                raise EditConflictError(
                    "This image was changed elsewhere, so your last change was not applied. It has been reloaded."
                )
            return snapshot

    def preview_edit(self, index: int, annotations: ImageAnnotations, edit: Edit) -> ImageState:
        """Returns the result of an edit without saving it."""

        def prepare_sam(crop: Box) -> PreparedSam:
            segment = self.models.prepare_segment_fn(index, crop)
            return PreparedSam(segment, grid_size=self.models.sam.result().image_size // 4)

        if edit.action in ("outline", "brush", "reclass") and edit.name not in self.store.classes:
            raise PcnetError("Name a class first.")
        return edits.apply_edit(annotations, edit, prepare_sam)

    def _save_annotations(self, index: int, annotations: ImageAnnotations) -> Snapshot:
        name = self.names[index]
        previous_entry = self.store.entries.get(name)
        self.store.write(name, annotations)
        fingerprint = self._written_fingerprints[index] = self.store.compute_fingerprint(name)
        snapshot = self._latest_snapshots[index] = self._create_snapshot(index, fingerprint, annotations)
        self.mark_changed(index)
        was_confirmed = previous_entry is not None and previous_entry.state == "confirmed"
        if was_confirmed or annotations.state == "confirmed":
            self.scheduler.notify_labels_changed()
        return snapshot

    def edit_image(self, index: int, edit: Edit) -> EditResult:
        """Applies `edit` to the snapshot that it names, saves the result, and records it in the history.

        Raises:
            EditConflictError: if that snapshot is outdated.
        """
        with self.scheduler.pause_for_request():
            base = self._get_current_snapshot(index, edit.version)
            before = ImageState(base.annotations, edit.selected)
            after = self.preview_edit(index, base.annotations, edit)
            if after.annotations is before.annotations:
                return EditResult(base, after.selected_id)
            suggestion = before.annotations.get_suggestion() if after.annotations.state == "confirmed" else None
            agreement = compute_agreement(suggestion, after.annotations) if suggestion else None
            with self._lock:
                self._get_current_snapshot(index, edit.version)  # checks again, because SAM ran without the lock
                if self._written_fingerprints.get(index) != base.fingerprint:
                    self.history.discard_image(index)
                snapshot = self._save_annotations(index, after.annotations)
                self.history.record(ImageChange(index, edit.action, before, after, agreement))
            return EditResult(snapshot, after.selected_id)

    def step_history(self, direction: Direction) -> HistoryResult:
        """Undoes or redoes the last action, in whichever image it was."""
        verb = "Undid" if direction == "undo" else "Redid"
        with self.scheduler.pause_for_request(), self._lock:
            change = self.history.peek(direction)
            if change is None:
                return HistoryResult(f"There is nothing to {direction}.")
            if isinstance(change, ClassChange):
                self._run_class_command(change.inverse if direction == "undo" else change.command)
                result = HistoryResult(f"{verb} {change.describe()}.")
            else:
                index, name = change.image_index, self.names[change.image_index]
                if self.refresh_image(index) != self._written_fingerprints[index]:
                    self.history.discard_image(index)
                    raise EditConflictError(
                        f"Cannot {direction} {change.describe(name)}, which was changed elsewhere since."
                    )
                annotations, selected_id = change.before if direction == "undo" else change.after
                max_used_id = max(annotations.next_id, change.after.annotations.next_id) - 1
                snapshot = self._save_annotations(index, dataclasses.replace(annotations, max_used_id=max_used_id))
                result = HistoryResult(f"{verb} {change.describe(name)}.", snapshot, selected_id)
            self.history.advance(direction)
            return result

    def save_export_settings(self, settings: ExportSettings) -> None:
        with self._lock:
            self.store.save_export_settings(settings)

    def change_class(self, command: ClassCommand) -> None:
        """Applies `command`. A removal cannot be undone, and clears the history, which may contain the class."""
        with self._lock:
            if inverse := self._run_class_command(command):
                self.history.record(ClassChange(command, inverse))
            else:
                self.history.clear()

    def _run_class_command(self, command: ClassCommand) -> ClassCommand | None:
        """Applies `command`, and returns its inverse, or None for a removal."""
        action, name, value = command
        if action == "add":
            return ClassCommand("remove", self.store.add_class(name))
        if name not in self.store.classes:
            raise EditConflictError(f"The class {name} no longer exists.")
        if action == "colour":
            inverse = ClassCommand("colour", name, self.store.classes[name])
            self.store.set_color(name, value)
            return inverse
        with self._rewrite_label_files():
            if action == "rename":
                return ClassCommand("rename", self.store.rename_class(name, value), name)
            self.store.remove_class(name)
        return None

    @contextlib.contextmanager
    def _rewrite_label_files(self) -> Iterator[None]:
        """Wraps a change to all label files: keeps their history valid, and invalidates snapshots and suggestions."""

        def compute_fingerprint(index: int) -> str:
            return self.store.compute_fingerprint(self.names[index])

        unmodified = [index for index, old in self._written_fingerprints.items() if old == compute_fingerprint(index)]
        yield
        self._written_fingerprints |= {index: compute_fingerprint(index) for index in unmodified}
        self._latest_snapshots.clear()
        self._served_snapshots.clear()
        self.scheduler.notify_class_list_changed()
        for index in range(len(self.names)):
            self.mark_changed(index)


def _scale_shape(shape: Sequence[int], max_size: int) -> tuple[int, int]:
    """Scales (height, width) so that the longer side is `max_size`."""
    return max(1, round(shape[0] * max_size / max(shape))), max(1, round(shape[1] * max_size / max(shape)))
