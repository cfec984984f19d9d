"""The edits that use SAM: new instances from a click or a box, refined suggestions, and corrective clicks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy import ndimage

from pcnet_jax.app.annotations import ImageAnnotations, InstancePrompt, Point
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.prompts.outline import MAX_POINTS, CropLogits, Outline
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, merge_instances

# `PromptSegmenter.segment`, bound to its image.
SegmentFn = Callable[..., Outline]

_CONFIDENT_LOGIT = 6.0
_WHOLE_SCENE_FRACTION = 0.6  # of the crop's area, above which a mask counts as the whole scene
_MAX_REFINED_COUNT = 8
_MIN_REFINEMENT_IOU = 0.7


class InstanceUpdate(NamedTuple):
    """The result of editing one instance.

    Attributes:
        instance: None if it was deleted, or if no pixel remains.
        prompt: None unless the prompt alone produces the instance's mask.
    """

    instance: Instance | None
    prompt: InstancePrompt | None


def _apply_prompt(instance: Instance, prompt: InstancePrompt) -> InstanceUpdate:
    """Gives `instance` the mask of the prompt's first candidate."""
    predicted = prompt.candidates[0].instance
    return InstanceUpdate(predicted and instance.replace_mask(predicted.cropped_mask, predicted.bounds), prompt)


def segment_new_instance(
    segment: SegmentFn, crop: Box, class_name: str, point: Point | None, box: Sequence[float] | None
) -> tuple[Instance, InstancePrompt]:
    """Returns the instance that SAM predicts for a click or a box, and its prompt.

    Args:
        segment: SAM, bound to the image.
        crop: the region that SAM embeds for a click. If the mask is truncated by it, the whole image is used instead.
        class_name: the new instance's class.
        point: (x, y) in pixels.
        box: (x0, y0, x1, y1) in pixels.
    """
    points = [point] if point else []
    outline = segment(points=points, box=box, within=crop.xyxy if point else None)
    if point and outline.is_truncated:
        outline = segment(points=points, within=(0, 0, *outline.shape[::-1]))
    candidates = [candidate for candidate in (outline, *outline.alternatives) if candidate.instance]
    if point:  # SAM gives the whole scene the highest score, but a click never refers to it
        candidates.sort(key=lambda candidate: bool(np.mean(candidate.logits.grid > 0) > _WHOLE_SCENE_FRACTION))
    if not candidates or not candidates[0].instance:
        raise PcnetError("No object was found there. Try a box, zoom in, or use the brush.")
    prompt = InstancePrompt(points, [1] * len(points), box, candidates)
    return dataclasses.replace(candidates[0].instance, name=class_name), prompt


def refine_suggestion(segment: SegmentFn, suggestion: ImageAnnotations) -> ImageAnnotations:
    """Replaces the largest instances' masks with SAM's masks for their boxes, where the two have a high IoU.

    SAM's boundaries are more accurate than the few-shot model's.
    """
    whole_image = Box(0, 0, *suggestion.image_shape)
    instances, prompts = list(suggestion.instances), {}
    for index, instance in enumerate(instances[:_MAX_REFINED_COUNT]):
        outline = segment(box=instance.box, within=whole_image.xyxy)
        coverage = _downsample_mask(instance, whole_image, len(outline.logits.grid))
        candidates = [outline, *outline.alternatives]
        distances = [abs((candidate.logits.grid > 0) - coverage).sum() for candidate in candidates]
        prompt = InstancePrompt([], [], instance.box, [candidates[i] for i in np.argsort(distances, kind="stable")])
        refined = _apply_prompt(instance, prompt).instance
        if refined and refined.compute_iou(instance) >= _MIN_REFINEMENT_IOU:
            instances[index] = refined
            prompts[instance.id] = prompt
    instances.sort(key=lambda instance: -instance.area)
    return dataclasses.replace(suggestion, instances=instances, prompts=prompts)


def select_next_candidate(instance: Instance, prompt: InstancePrompt | None) -> InstanceUpdate:
    """Cycles through SAM's masks for an ambiguous prompt, such as a part and the whole object."""
    if not prompt:
        raise PcnetError("Only an outline from clicks or a box has alternatives.")
    current, *alternatives = prompt.candidates
    non_empty_alternatives = [candidate for candidate in alternatives if candidate.instance]
    return _apply_prompt(instance, prompt._replace(candidates=[*non_empty_alternatives, current]))


def apply_click(
    segment: SegmentFn,
    crop: Box,
    grid_size: int,
    instance: Instance,
    prompt: InstancePrompt | None,
    point: Point,
    is_positive: bool,
) -> InstanceUpdate:
    """Corrects an instance with one more click.

    If `prompt` can take another point, SAM predicts the whole mask again. Otherwise, as for a suggested or painted
    mask, only the connected region at the click changes, because the rest may be correct already.

    Args:
        segment: SAM, bound to the image.
        crop: the region of the image that SAM embeds, if `prompt` cannot be extended.
        grid_size: the height and width of SAM's low-resolution logits.
        instance: the instance to correct.
        prompt: the prompt that produced `instance`, if any.
        point: (x, y) in pixels.
        is_positive: whether the point is foreground.
    """
    if prompt and len(prompt.points) < MAX_POINTS and prompt.candidates[0].logits.crop.contains(point):
        logits = prompt.candidates[0].logits
        points, labels = [*prompt.points, point], [*prompt.labels, int(is_positive)]
        outline = segment(points=points, labels=labels, box=prompt.box, logits=logits, within=logits.crop.xyxy)
        return _apply_prompt(instance, InstancePrompt(points, labels, prompt.box, [outline, *outline.alternatives]))

    coverage = _downsample_mask(instance, crop, grid_size)
    anchor_points = _find_anchor_points(coverage, crop, point)
    proposal = segment(
        points=[*anchor_points, point],
        labels=[1] * len(anchor_points) + [int(is_positive)],
        logits=CropLogits(crop, _CONFIDENT_LOGIT * (2 * coverage - 1)),
        within=crop.xyxy,
    ).instance
    if is_positive:
        difference = proposal.subtract(instance) if proposal else None
    else:
        difference = instance.subtract(proposal) if proposal else instance
    region = _find_component_at(difference, point) if difference else None
    if not region:
        raise PcnetError("That click does not change the mask. Use the brush or the eraser.")
    return InstanceUpdate(merge_instances([instance, region]) if is_positive else instance.subtract(region), None)


def _downsample_mask(instance: Instance, crop: Box, grid_size: int) -> Float[np.ndarray, "g g"]:
    """Returns the fraction of each cell of SAM's logit grid over `crop` that the instance covers."""
    mask = Image.fromarray(instance.crop_mask(crop) * np.uint8(255))
    return np.asarray(mask.resize((grid_size, grid_size), Image.Resampling.BOX), np.float32) / 255


def _find_anchor_points(coverage: Float[np.ndarray, "g g"], crop: Box, click: Point) -> list[Point]:
    """Returns at most one interior point far from `click`, which identifies the instance to SAM."""
    cell_size = np.divide(crop.shape, len(coverage))
    cell_centers_yx = (np.indices(coverage.shape).transpose(1, 2, 0) + 0.5) * cell_size + (crop.top, crop.left)
    boundary_distances = ndimage.distance_transform_edt(coverage > 0.5)
    click_distances = np.linalg.norm(cell_centers_yx - click[::-1], axis=-1)
    scores = boundary_distances * np.sqrt(click_distances)
    y, x = cell_centers_yx[np.unravel_index(scores.argmax(), scores.shape)].tolist()
    return [(x, y)] if scores.any() else []


def _find_component_at(instance: Instance, point: Point) -> Instance | None:
    """Returns the connected component of the instance that contains `point`, if any."""
    if not instance.bounds.contains(point):
        return None
    component_map, _ = components.label_components(instance.cropped_mask)
    component_id = component_map[int(point[1]) - instance.bounds.top, int(point[0]) - instance.bounds.left]
    return instance.replace_mask(component_map == component_id) if component_id else None
