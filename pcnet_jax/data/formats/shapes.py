"""Vector shapes in the style of LabelMe and CVAT, and their rasterization. Later shapes occlude previous ones."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image, ImageDraw

from pcnet_jax.data.dataset import Prompt, PromptAnnotations, PromptMasks, Sample, count_class_areas
from pcnet_jax.data.io.images import ImageSource
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, apply_erasers, merge_instances, to_label_map
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

# In pixels, as in LabelMe's own converter.
LINE_WIDTH = 10
POINT_RADIUS = 5
MASK_DESCRIPTION = f"later shapes are in front; lines are {LINE_WIDTH} pixels wide"
# A coordinate's magnitude may be at most this multiple of the image's longer side.
MAX_COORDINATE_RATIO = 4

_ROTATED_BOX_KINDS = ("oriented_rectangle", "rotation")
_POLYGON_KINDS = ("polygon", "quadrilateral", *_ROTATED_BOX_KINDS)
_LINE_KINDS = ("line", "linestrip")
_PROMPT_KINDS = ("rectangle", *_ROTATED_BOX_KINDS, "point")
_KINDS = (*_POLYGON_KINDS, *_LINE_KINDS, "rectangle", "circle", "point", "mask")
# Two ungrouped shapes are one instance if their intersection exceeds this fraction of the smaller one's area.
_MIN_OVERLAP_FRACTION = 0.2
_ELLIPSE_VERTEX_COUNT = 180

ImageShape = tuple[int, int]  # (height, width)


class Shape(NamedTuple):
    """One drawn shape.

    Attributes:
        label: the class's value in label maps. A shape with label 0 erases the shapes before it.
        kind: a LabelMe `shape_type`.
        points: (x, y) in pixels.
        bitmap: the pixels of a "mask" shape, whose top-left corner is the first point.
        group: the file's `group_id`. Shapes with the same label and group are one instance.
    """

    label: int
    kind: str
    points: Float[np.ndarray, "n 2"]
    bitmap: Bool[np.ndarray, "h w"] | None = None
    group: Any = None

    @property
    def is_prompt(self) -> bool:
        """Whether this is a box or point for SAM to segment. Erasers and ignored regions are always used as drawn."""
        return self.kind in _PROMPT_KINDS and self.label not in (0, IGNORE_INDEX)

    @property
    def bitmap_box(self) -> Box:
        """The region that `bitmap` covers, which may extend beyond the image."""
        assert self.bitmap is not None
        left, top = self.points[0]
        return Box(int(top), int(left), *self.bitmap.shape)


def parse_coordinates(values: Any, field: str) -> Float[np.ndarray, "*shape"]:
    """Returns the numbers of a label file's `field`. Raises ValueError if any is null, NaN or infinite."""
    coordinates = np.asarray(values, float)
    if not np.isfinite(coordinates).all():
        raise ValueError(f"`{field}` has a coordinate that is null, NaN or infinite")
    return coordinates


def build_ellipse(centre: np.ndarray, semi_axes: Float[np.ndarray, "2 2"]) -> Float[np.ndarray, "n 2"]:
    """Returns the (x, y) vertices of a polygon that approximates an ellipse. Each row of `semi_axes` is a vector."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return centre + np.stack([np.cos(angles), np.sin(angles)], axis=1) @ semi_axes


def build_rotation_matrix(degrees: float) -> Float[np.ndarray, "2 2"]:
    """Returns the matrix that rotates (x, y) row vectors clockwise on the screen, like CVAT's `rotation`."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cosine, sine], [-sine, cosine]])


def rotate_box(corners: Float[np.ndarray, "2 2"], degrees: float) -> Float[np.ndarray, "4 2"]:
    """Rotates the box with two opposite (x, y) `corners` clockwise about its center, and returns all four corners."""
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (corners[1] - corners[0]) / 2
    return corners.mean(axis=0) + offsets @ build_rotation_matrix(degrees)


def validate_shape(shape: Shape, image_shape: ImageShape) -> None:
    """Raises ValueError if `shape` cannot be rasterized."""
    if shape.kind not in _KINDS:
        raise ValueError(f"unknown shape type {shape.kind!r}")
    if not len(shape.points) or (shape.kind == "circle" and len(shape.points) != 2):
        raise ValueError(f"a {shape.kind} has {len(shape.points)} points")
    max_coordinate = np.abs(parse_coordinates(shape.points, "points")).max()
    if max_coordinate > MAX_COORDINATE_RATIO * max(image_shape):
        height, width = image_shape
        raise ValueError(f"a {shape.kind} extends to {max_coordinate:g}, far outside its {width} × {height} image")


def _fill_shape(shape: Shape, image_shape: ImageShape) -> Instance:
    """Rasterizes a shape as drawn, within a box that is clipped to the image. The mask may be empty."""
    if shape.bitmap is not None:
        unclipped = Instance(shape.bitmap_box, shape.bitmap, image_shape)
        box = Box.from_points(unclipped.box, image_shape)
        return Instance(box, unclipped.crop_mask(box), image_shape, shape.label)

    radius = math.dist(*shape.points) if shape.kind == "circle" else POINT_RADIUS
    margin = radius + LINE_WIDTH
    box = Box.from_points([shape.points.min(axis=0) - margin, shape.points.max(axis=0) + margin], image_shape)
    vertices = [tuple(point) for point in (shape.points - box.origin_xy).tolist()]
    canvas = Image.new("1", box.size_wh)
    draw = ImageDraw.Draw(canvas)
    if shape.kind in _POLYGON_KINDS:
        # Pillow needs at least two vertices.
        draw.polygon(vertices * 2 if len(vertices) == 1 else vertices, fill=1, outline=1)
    elif shape.kind == "rectangle":
        draw.rectangle([*np.min(vertices, axis=0), *np.max(vertices, axis=0)], fill=1)
    elif shape.kind in _LINE_KINDS:
        draw.line(vertices, fill=1, width=LINE_WIDTH)
    else:
        x, y = vertices[0]
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], fill=1)
    return Instance(box, np.asarray(canvas), image_shape, shape.label)


def _rasterize_shapes(shapes: Sequence[Shape], image_shape: ImageShape, prompt_masks: PromptMasks) -> list[Instance]:
    """Returns an instance for each shape that covers a pixel. Its id is the shape's index."""
    remaining_masks = iter(prompt_masks)
    instances = []
    for index, shape in enumerate(shapes):
        filled = dataclasses.replace(_fill_shape(shape, image_shape), id=index)
        mask, bounds = filled.cropped_mask, filled.bounds
        prompt_mask = next(remaining_masks, None) if shape.is_prompt else None
        if prompt_mask:
            mask, bounds = prompt_mask.cropped_mask, prompt_mask.bounds
            if shape.kind != "point":  # SAM's mask is clipped to the box.
                mask = mask & filled.crop_mask(bounds)
        if instance := filled.replace_mask(mask, bounds):
            instances.append(instance)
    return instances


def rasterize_label_map(shapes: Sequence[Shape], image_shape: ImageShape, prompt_masks: PromptMasks = ()) -> LabelMap:
    """Returns the label map of `shapes`. `prompt_masks` replace the boxes and points of `extract_prompts`, in order."""
    return to_label_map(_rasterize_shapes(shapes, image_shape, prompt_masks), image_shape)


def _group_parts(parts: Sequence[Instance], shapes: Sequence[Shape], image_shape: ImageShape) -> list[list[Instance]]:
    """Groups rasterized shapes by object, in the order of each object's first shape."""
    # An object's key is the index of its first shape plus 1.
    parts_by_key: dict[int, list[Instance]] = collections.defaultdict(list)
    key_by_group: dict[tuple[int, str], int] = {}
    key_map = np.zeros(image_shape, np.int32)  # The key of the last object that covered each pixel, or 0.
    for part in sorted(parts, key=lambda part: part.label):
        key = part.id + 1
        group = shapes[part.id].group
        covered_keys = key_map[part.bounds.slices]
        if group is not None:
            key = key_by_group.setdefault((part.label, str(group)), key)
        else:
            other_keys, overlap_areas = np.unique(covered_keys[part.cropped_mask], return_counts=True)
            for other_key, overlap_area in zip(other_keys.tolist(), overlap_areas, strict=True):
                if not other_key:
                    continue
                other = parts_by_key[other_key][0]
                if other.label == part.label and overlap_area > _MIN_OVERLAP_FRACTION * min(part.area, other.area):
                    key = other_key
        parts_by_key[key].append(part)
        covered_keys[part.cropped_mask] = key
    return [parts_by_key[key] for key in sorted(parts_by_key)]


def build_instances(shapes: Sequence[Shape], image_shape: ImageShape, prompt_masks: PromptMasks = ()) -> list[Instance]:
    """Converts shapes to instances, each with its whole mask, including occluded pixels.

    Shapes of one class are one instance if they have the same group, or if an ungrouped shape overlaps another. A shape
    with label 0 is subtracted from the shapes before it.

    Args:
        shapes: in back-to-front order.
        image_shape: the (height, width) that the coordinates refer to.
        prompt_masks: replace the boxes and points of `extract_prompts`, in order.

    Returns:
        The instances in back-to-front order. An instance's id is its group, if that is a positive integer that no
        previous instance has.
    """
    all_parts = apply_erasers(_rasterize_shapes(shapes, image_shape, prompt_masks))
    unused_group_ids = {shape.group for shape in shapes if type(shape.group) is int and shape.group > 0}
    new_ids = itertools.count(max(unused_group_ids, default=0) + 1)
    instances = []
    for parts in _group_parts(all_parts, shapes, image_shape):
        group = shapes[parts[0].id].group
        instance_id = group if type(group) is int and group in unused_group_ids else next(new_ids)
        unused_group_ids.discard(instance_id)
        instances.append(dataclasses.replace(merge_instances(parts), id=instance_id))
    return instances


def to_point_prompt(points: Any, image_shape: ImageShape) -> Prompt:
    """Returns N × 2 (x, y) `points` as a prompt, clipped to the image."""
    height, width = image_shape
    return tuple((x, y) for x, y in np.clip(points, 0, [width - 1, height - 1]).tolist())


def extract_prompts(shapes: Sequence[Shape], image_shape: ImageShape) -> list[Prompt]:
    """Returns a prompt for each box and point among `shapes`, in order."""
    return [
        to_point_prompt(shape.points, image_shape)
        if shape.kind == "point"
        else Box.from_points(shape.points, image_shape)
        for shape in shapes
        if shape.is_prompt
    ]


def build_sample(
    name: str,
    read_shapes: Callable[[], tuple[Sequence[Shape], ImageShape]],
    get_image_source: Callable[[], ImageSource],
    image_file: Path | None,
    label_file: Path | None,
) -> Sample:
    """Builds a sample that calls `read_shapes` on each access, so that a large dataset is never all in memory."""

    def read_label_map(prompt_masks: PromptMasks = ()) -> LabelMap:
        return rasterize_label_map(*read_shapes(), prompt_masks)

    def read_instances(prompt_masks: PromptMasks = ()) -> list[Instance]:
        return build_instances(*read_shapes(), prompt_masks)

    shapes, image_shape = read_shapes()
    prompts = extract_prompts(shapes, image_shape)
    return Sample(
        name=name,
        get_image_source=get_image_source,
        read_label_map=read_label_map,
        read_instances=read_instances,
        class_areas=count_class_areas(rasterize_label_map(shapes, image_shape)),
        pixel_count=math.prod(image_shape),
        image_file=image_file,
        label_file=label_file,
        prompt_annotations=PromptAnnotations(prompts, image_shape, read_label_map, read_instances) if prompts else None,
    )
