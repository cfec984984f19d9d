"""Rasterizes the polygons, RLE masks, boxes and keypoints of COCO and YOLO files with pycocotools."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from pycocotools import mask as coco_mask

from pcnet_jax.data.dataset import Prompt, PromptAnnotations, PromptMasks, Sample, count_class_areas, make_constant_fn
from pcnet_jax.data.formats.shapes import MAX_COORDINATE_RATIO, POINT_RADIUS, ImageShape, parse_coordinates
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, apply_erasers, to_label_map
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap
from pcnet_jax.structures.rle import parse_run_lengths

# Merging RLE masks is faster than decoding them, but takes time quadratic in their count.
_MAX_MERGED_MASK_COUNT = 64


class RasterizedAnnotation(NamedTuple):
    """One annotation of a label file.

    Attributes:
        instance: its geometry, filled as drawn. An instance with label 0 erases the instances before it.
        prompt: the box or points from which SAM can generate a mask, if the annotation has no mask.
    """

    instance: Instance
    prompt: Prompt | None = None


def _compress_rle(segmentation: dict[str, Any], image_shape: ImageShape) -> str:
    """Validates a compressed or uncompressed RLE, and returns its compressed `counts`."""
    height, width = image_shape
    if tuple(segmentation["size"]) != image_shape:
        raise ValueError(f"an RLE mask has size {segmentation['size']}, but its image has size {list(image_shape)}")
    counts = segmentation["counts"]
    run_lengths = parse_run_lengths(counts) if isinstance(counts, str) else np.array(counts)
    if run_lengths.sum() != height * width or run_lengths.min() < 0:
        raise ValueError(f"the `counts` of an RLE mask must be non-negative and sum to {height * width}")
    if isinstance(counts, str):
        return counts
    return coco_mask.frPyObjects(segmentation, height, width)["counts"].decode()


def _rasterize_polygons(segmentation: Any, image_shape: ImageShape) -> str | None:
    """Returns the compressed RLE of one flat polygon or a list of polygons, or None if none has three vertices."""
    height, width = image_shape
    is_flat = len(segmentation) and np.isscalar(segmentation[0])
    coordinates = [
        parse_coordinates(values, "segmentation") for values in ([segmentation] if is_flat else segmentation)
    ]
    # pycocotools would interpret a polygon of four numbers as a box.
    polygons = [values.reshape(-1, 2) for values in coordinates if values.size >= 6]
    if not polygons:
        return None
    # pycocotools allocates memory in proportion to the perimeter.
    max_coordinate = max(np.abs(polygon).max() for polygon in polygons)
    if max_coordinate > MAX_COORDINATE_RATIO * max(image_shape):
        raise ValueError(f"a polygon extends to {max_coordinate:g}, far outside its {width} × {height} image")
    rles = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], height, width)
    return coco_mask.merge(rles)["counts"].decode()


def parse_segmentation(label: int, segmentation: Any, image_shape: ImageShape) -> RasterizedAnnotation | None:
    """Parses a COCO `segmentation`: polygons, or a compressed or uncompressed RLE.

    Returns:
        The annotation, or None if it covers no pixel.

    Raises:
        ValueError: if `segmentation` is malformed.
    """
    encode_rle = _compress_rle if isinstance(segmentation, dict) else _rasterize_polygons
    rle = encode_rle(segmentation, image_shape)
    if not rle:
        return None
    instance = Instance.from_rle(rle, image_shape, label)
    return RasterizedAnnotation(instance) if instance.area else None


def _attach_prompt(annotation: RasterizedAnnotation, prompt: Prompt) -> RasterizedAnnotation:
    """Adds the prompt, except to erasers and ignored regions, which are always used as drawn."""
    return annotation if annotation.instance.label in (0, IGNORE_INDEX) else annotation._replace(prompt=prompt)


def _to_polygon(box: Box) -> list[int]:
    x0, y0, x1, y1 = box.xyxy
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def parse_prompt(label: int, prompt: Prompt, image_shape: ImageShape) -> RasterizedAnnotation | None:
    """Returns an annotation that fills the box, or a square around each point."""
    if isinstance(prompt, Box):
        boxes = [prompt]
    else:
        boxes = [
            Box.from_points([point - POINT_RADIUS, point + POINT_RADIUS], image_shape) for point in np.array(prompt)
        ]
    annotation = parse_segmentation(label, [_to_polygon(box) for box in boxes], image_shape)
    return _attach_prompt(annotation, prompt) if annotation else None


def parse_rotated_box(
    label: int, corners: Float[np.ndarray, "4 2"], image_shape: ImageShape
) -> RasterizedAnnotation | None:
    """Returns an annotation that fills the (x, y) `corners`, and has their bounding box as its prompt."""
    annotation = parse_segmentation(label, [corners], image_shape)
    return _attach_prompt(annotation, annotation.instance.bounds) if annotation else None


def _sort_back_to_front(instances: Sequence[Instance]) -> list[Instance]:
    """Puts ignored regions first, and then instances by decreasing area, so that small objects stay visible."""
    return sorted(instances, key=lambda instance: (instance.label != IGNORE_INDEX, -instance.area))


def _build_instances(annotations: Sequence[RasterizedAnnotation], prompt_masks: PromptMasks = ()) -> list[Instance]:
    """Returns the instances in back-to-front order. Ids count from 1 in the order of `annotations`."""
    remaining_masks = iter(prompt_masks)
    instances = []
    for instance_id, (filled, prompt) in enumerate(annotations, start=1):
        prompt_mask = next(remaining_masks, None) if prompt else None
        if prompt_mask and isinstance(prompt, Box):
            # SAM's mask is clipped to the filled box, which is smaller than the prompt if it is rotated.
            prompt_mask = prompt_mask.replace_mask(prompt_mask.cropped_mask & filled.crop_mask(prompt_mask.bounds))
        instance = prompt_mask or filled
        instances.append(dataclasses.replace(instance, label=filled.label, score=filled.score, id=instance_id))
    return _sort_back_to_front(apply_erasers(instances))


def _count_visible_pixels(instances: Sequence[Instance], image_shape: ImageShape) -> dict[int, int]:
    """Returns each label's area in the label map of `instances`, which are in back-to-front order."""
    if len(instances) > _MAX_MERGED_MASK_COUNT:
        return count_class_areas(to_label_map(instances, image_shape))
    class_areas: collections.Counter[int] = collections.Counter()
    union: list[Any] = []  # The RLE of all instances in front of the current one, once there is one.
    for instance in reversed(instances):
        if instance.label != IGNORE_INDEX:
            union = [coco_mask.merge([*union, {"size": list(image_shape), "counts": instance.rle}])]
            class_areas[instance.label] += int(coco_mask.area(union[0])) - class_areas.total()
    return {label: area for label, area in class_areas.items() if area > 0}


def build_sample(
    name: str, annotations: Sequence[RasterizedAnnotation], image_shape: ImageShape, image_file: Path, label_file: Path
) -> Sample:
    """Builds a sample whose masks stay run-length encoded until they are read."""

    def build_label_map(prompt_masks: PromptMasks = ()) -> LabelMap:
        return to_label_map(_build_instances(annotations, prompt_masks), image_shape)

    build_instances = functools.partial(_build_instances, annotations)
    prompts = [annotation.prompt for annotation in annotations if annotation.prompt]
    prompt_annotations = PromptAnnotations(prompts, image_shape, build_label_map, build_instances) if prompts else None
    filled_instances = _sort_back_to_front(apply_erasers([annotation.instance for annotation in annotations]))
    return Sample(
        name=name,
        get_image_source=make_constant_fn(image_file),
        read_label_map=build_label_map,
        read_instances=build_instances,
        class_areas=_count_visible_pixels(filled_instances, image_shape),
        pixel_count=math.prod(image_shape),
        image_file=image_file,
        label_file=label_file,
        prompt_annotations=prompt_annotations,
    )
