"""The edits that the page requests, as functions from annotations to annotations. Nothing here is saved."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pcnet_jax.app import prompt_edits
from pcnet_jax.app.annotations import ImageAnnotations, ImageState, Point, apply_brush, apply_eraser, rasterize_stroke
from pcnet_jax.app.prompt_edits import InstanceUpdate, SegmentFn
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.prompts.outline import select_crop_around
from pcnet_jax.structures.boxes import Box

Action = Literal["outline", "add", "remove", "alternative", "brush", "erase", "delete", "reclass", "confirm", "nothing"]

_MIN_CROP_SIZE = 168  # pixels
_CROP_TO_VIEWPORT_RATIO = 1.25


class PreparedSam(NamedTuple):
    """SAM, bound to one image. `grid_size` is the height and width of its low-resolution logits."""

    segment: SegmentFn
    grid_size: int


# Computes the embedding of a crop of the image.
PrepareSamFn = Callable[[Box], PreparedSam]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edit:
    """One user action, as the page sends it. Coordinates are in pixels, after EXIF orientation.

    Attributes:
        action: `outline` creates an instance with SAM; `add` and `remove` are positive and negative clicks on the
            selected instance; `alternative` selects SAM's next mask; `nothing` confirms the image as a negative.
        version: the version of the snapshot that the user saw.
        selected: the selected instance's id.
        name: the class for `outline`, `brush` and `reclass`.
        points: the click, or the path of a stroke.
        box: the box prompt for `outline`, as (x0, y0, x1, y1).
        radius: the radius of a stroke.
        visible: the part of the image on screen, as (x0, y0, x1, y1).
    """

    action: Action
    version: str
    selected: int | None = None
    name: str = ""
    points: tuple[Point, ...] = ()
    box: tuple[float, float, float, float] | None = None
    radius: float = 1.0
    visible: tuple[float, float, float, float] | None = None


def select_prompt_crop(visible_xyxy: Sequence[float] | None, image_shape: tuple[int, int]) -> Box:
    """Returns the crop that SAM embeds, which is slightly larger than the part of the image on screen."""
    viewport = Box.from_points(visible_xyxy or (0, 0, *image_shape[::-1]), image_shape)
    centre = Box(viewport.top + viewport.height // 2, viewport.left + viewport.width // 2, 1, 1)
    return select_crop_around(centre, image_shape, max(_MIN_CROP_SIZE, _CROP_TO_VIEWPORT_RATIO * max(viewport.shape)))


def _apply_stroke(annotations: ImageAnnotations, edit: Edit) -> ImageState:
    max_size = max(annotations.image_shape)
    points = np.clip(edit.points, -max_size, 2 * max_size).tolist()
    stroke = rasterize_stroke(points, min(edit.radius, max_size), annotations.image_shape)
    if not stroke:
        return ImageState(annotations, edit.selected)
    if edit.action == "brush":
        return apply_brush(annotations, edit.selected, edit.name, stroke)
    return ImageState(apply_eraser(annotations, edit.selected, stroke), edit.selected)


def _add_prompted_instance(annotations: ImageAnnotations, edit: Edit, prepare_sam: PrepareSamFn) -> ImageState:
    crop = select_prompt_crop(edit.visible, annotations.image_shape)
    point = edit.points[0] if edit.points else None
    instance, prompt = prompt_edits.segment_new_instance(prepare_sam(crop).segment, crop, edit.name, point, edit.box)
    return ImageState(annotations.add_outline(instance, prompt), annotations.next_id)


def _edit_selected_instance(annotations: ImageAnnotations, edit: Edit, prepare_sam: PrepareSamFn) -> ImageState:
    instance = annotations.get_instance(edit.selected)
    prompt = annotations.prompts.get(instance.id)
    if edit.action == "delete":
        update = InstanceUpdate(None, None)
    elif edit.action == "reclass":
        update = InstanceUpdate(dataclasses.replace(instance, name=edit.name), prompt)
    elif edit.action == "alternative":
        update = prompt_edits.select_next_candidate(instance, prompt)
    else:
        crop = select_prompt_crop(edit.visible, annotations.image_shape)
        sam = prepare_sam(crop)
        update = prompt_edits.apply_click(
            sam.segment, crop, sam.grid_size, instance, prompt, edit.points[0], is_positive=edit.action == "add"
        )
    return ImageState(annotations.set_instance(instance.id, update.instance, update.prompt), instance.id)


def apply_edit(annotations: ImageAnnotations, edit: Edit, prepare_sam: PrepareSamFn) -> ImageState:
    """Applies one user action. `prepare_sam` is called only if the action needs SAM.

    Returns:
        The edited annotations, which are the same object if nothing changes, and the instance to select.
    """
    action = edit.action
    if action == "confirm":
        if annotations.state == "new":
            raise PcnetError("Nothing is marked yet. Mark the objects, or choose “Nothing here”.")
        return ImageState(annotations.confirm(), None)
    if action == "nothing":
        return ImageState(dataclasses.replace(annotations, instances=(), prompts={}).confirm(), None)

    has_position = bool(edit.points or (action == "outline" and edit.box))
    if action in ("outline", "add", "remove", "brush", "erase") and not has_position:
        raise PcnetError(f"edit.points must not be empty for the action {action}.")
    if action in ("brush", "erase"):
        return _apply_stroke(annotations, edit)
    if action == "outline":
        return _add_prompted_instance(annotations, edit, prepare_sam)
    return _edit_selected_instance(annotations, edit, prepare_sam)
