"""One image's instances as an immutable value, and the edits that need no model. Undo restores a previous value."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from pcnet_jax.data import class_names
from pcnet_jax.errors import PcnetError
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, merge_instances, to_label_map
from pcnet_jax.structures.label_maps import LabelMap

if TYPE_CHECKING:
    from pcnet_jax.inference.prompts.outline import Outline

AnnotationState = Literal["new", "suggested", "draft", "confirmed"]
Point = tuple[float, float]  # (x, y) in pixels

# A new instance replaces a suggested one if it covers more than this fraction of its area.
_MIN_COVERED_FRACTION = 0.8


class InstancePrompt(NamedTuple):
    """The SAM prompt that produced an instance's mask. It is dropped when another tool edits the mask.

    Attributes:
        labels: for each point, 1 for foreground and 0 for background.
        box: (x0, y0, x1, y1) in pixels.
        candidates: SAM's masks for the prompt. The first is the instance's mask.
    """

    points: Sequence[Point]
    labels: Sequence[int]
    box: Sequence[float] | None
    candidates: Sequence["Outline"]


def _get_depth(instance: Instance) -> float:
    """Returns the z-order key. A higher value is further back."""
    return math.inf if instance.name == class_names.IGNORE else instance.area


@dataclasses.dataclass(frozen=True, eq=False)
class ImageAnnotations:
    """One image's annotations. An instance's class is its `name`, since labels change with the class list.

    Attributes:
        instances: from back to front.
        suggested_ids: the instances that the model suggested, and the user has neither edited nor confirmed.
        prompts: the SAM prompts by instance id.
        max_used_id: the highest id so far, so that a deleted instance's id is not assigned again.
        suggestion: the suggestion that a draft started from.
    """

    image_shape: tuple[int, int]
    state: AnnotationState = "new"
    instances: Sequence[Instance] = ()
    suggested_ids: frozenset[int] = frozenset()
    prompts: Mapping[int, InstancePrompt] = dataclasses.field(default_factory=dict)
    max_used_id: int = 0
    suggestion: "ImageAnnotations | None" = None

    @property
    def next_id(self) -> int:
        return max([self.max_used_id, *(instance.id for instance in self.instances)]) + 1

    def get_instance(self, instance_id: int | None) -> Instance:
        for instance in self.instances:
            if instance.id == instance_id:
                return instance
        raise PcnetError("Select an object first.")

    def set_instance(
        self, instance_id: int, instance: Instance | None, prompt: InstancePrompt | None = None
    ) -> "ImageAnnotations":
        """Adds or replaces the instance with this id, or deletes it if `instance` is None.

        The instance is inserted in front of larger instances and ignored regions. An unconfirmed image becomes a draft,
        because other objects may still be unlabelled.
        """
        instances = [other for other in self.instances if other.id != instance_id]
        if instance:
            behind_indices = (i for i, other in enumerate(instances) if _get_depth(other) >= _get_depth(instance))
            instances.insert(max(behind_indices, default=-1) + 1, dataclasses.replace(instance, id=instance_id))
        prompts = {key: value for key, value in self.prompts.items() if key != instance_id}
        if instance and prompt:
            prompts[instance_id] = prompt
        return ImageAnnotations(
            image_shape=self.image_shape,
            state="confirmed" if self.state == "confirmed" else "draft",
            instances=instances,
            suggested_ids=self.suggested_ids - {instance_id},
            prompts=prompts,
            max_used_id=max(self.next_id - 1, instance_id),
            suggestion=self.get_suggestion(),
        )

    def add_outline(self, outline: Instance, prompt: InstancePrompt) -> "ImageAnnotations":
        """Adds an instance with `next_id`, and deletes the suggested instances that it covers."""
        annotations = self
        for instance in self.instances:
            is_suggested = instance.id in self.suggested_ids
            if is_suggested and outline.count_shared_pixels(instance) > _MIN_COVERED_FRACTION * instance.area:
                annotations = annotations.set_instance(instance.id, None)
        return annotations.set_instance(self.next_id, outline, prompt)

    def get_suggestion(self) -> "ImageAnnotations | None":
        """Returns the unedited suggestion that these annotations derive from, if any."""
        return self if self.state == "suggested" else self.suggestion

    def confirm(self) -> "ImageAnnotations":
        return dataclasses.replace(self, state="confirmed", suggested_ids=frozenset(), suggestion=None)

    def to_label_map(self, label_by_name: Mapping[str, int]) -> LabelMap:
        labelled = (dataclasses.replace(instance, label=label_by_name[instance.name]) for instance in self.instances)
        return to_label_map(labelled, self.image_shape)


class ImageState(NamedTuple):
    """An image's annotations together with the id of the selected instance, if any."""

    annotations: ImageAnnotations
    selected_id: int | None


def rasterize_stroke(points: Sequence[Point], radius: float, image_shape: tuple[int, int]) -> Instance | None:
    """Returns the pixels that a round brush covers along `points`, or None if all are outside the image."""
    box = Box.from_points([np.min(points, axis=0) - radius - 1, np.max(points, axis=0) + radius + 1], image_shape)
    canvas = Image.new("1", box.size_wh)
    draw = ImageDraw.Draw(canvas)
    pixel_radius = max(0, round(radius - 0.5))
    path = [(x, y) for x, y in (np.floor(points) - box.origin_xy).tolist()]
    draw.line(path, fill=1, width=2 * pixel_radius + 1)
    for x, y in path:
        draw.ellipse((x - pixel_radius, y - pixel_radius, x + pixel_radius, y + pixel_radius), fill=1)
    draw.point(path, fill=1)
    untrimmed = Instance(box, np.asarray(canvas), image_shape)
    return untrimmed.replace_mask(untrimmed.cropped_mask)


def apply_brush(
    annotations: ImageAnnotations, selected_id: int | None, class_name: str, stroke: Instance
) -> ImageState:
    """Adds `stroke` to the selected instance if its class is `class_name`, or else selects a new instance."""
    if selected_id is not None and (selected := annotations.get_instance(selected_id)).name == class_name:
        return ImageState(annotations.set_instance(selected_id, merge_instances([selected, stroke])), selected_id)
    new_id = annotations.next_id
    return ImageState(annotations.set_instance(new_id, dataclasses.replace(stroke, name=class_name)), new_id)


def apply_eraser(annotations: ImageAnnotations, selected_id: int | None, stroke: Instance) -> ImageAnnotations:
    """Erases from the selected instance, or from all if none is selected."""
    for instance in annotations.instances:
        if selected_id in (None, instance.id) and instance.count_shared_pixels(stroke):
            annotations = annotations.set_instance(instance.id, instance.subtract(stroke))
    return annotations


def compute_agreement(first: ImageAnnotations, second: ImageAnnotations) -> float:
    """Returns the IoU of the two label maps, in which pixels of different classes do not match; 1 if both are empty."""
    names = {instance.name for instance in (*first.instances, *second.instances)}
    label_by_name = {name: label for label, name in enumerate(names, start=1)}
    first_labels, second_labels = first.to_label_map(label_by_name), second.to_label_map(label_by_name)
    intersection_count = np.count_nonzero((first_labels == second_labels) & (first_labels > 0))
    union_count = np.count_nonzero(first_labels | second_labels)
    return intersection_count / union_count if union_count else 1.0
