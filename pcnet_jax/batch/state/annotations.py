"""The annotation of one image, and readers for the masks and LabelMe files that users edit."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt

from pcnet_jax.data import class_names
from pcnet_jax.data.dataset import PromptMasks, Sample
from pcnet_jax.data.formats import labelme, shapes
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.data.orientation import align_instances, align_label_map
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference.result import get_mask_dtype
from pcnet_jax.structures import components
from pcnet_jax.structures.instances import Instance, assign_instance_ids
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

if TYPE_CHECKING:
    from pcnet_jax.inference.support import Support

# Generates a mask for each box and point of a sample.
PromptMaskFn = Callable[[Sample], PromptMasks]


class SourceImage(NamedTuple):
    """An input image: its path, encoded bytes or array, and the upright 8-bit pixels that the model receives."""

    source: Path | bytes | np.ndarray
    pixels: RgbImage


class Annotation(NamedTuple):
    """The predicted or hand-drawn segmentation of one image.

    Attributes:
        label_map: the label of each pixel, with 0 for background.
        peak_probabilities: the maximum probability by label, also for the support's classes that are absent.
        instances: the objects, in the order of their ids.
        is_reviewed: whether a user drew or confirmed the annotation.
    """

    label_map: UInt[np.ndarray, "h w"]
    peak_probabilities: Mapping[int, float]
    instances: Sequence[Instance]
    is_reviewed: bool = False


class LabelMeShapes(NamedTuple):
    """A LabelMe file's shapes, the (height, width) that it declares, and a mask for each of its boxes and points."""

    shapes: list[shapes.Shape]
    image_shape: tuple[int, int]
    prompt_masks: PromptMasks


def index_labels_by_name(classes: Mapping[int, str]) -> dict[str, int]:
    """Returns the lowest label of each class name, with names parsed as they are in LabelMe files."""
    return {class_names.parse_name(name): label for label, name in sorted(classes.items(), reverse=True)}


def read_edited_mask(path: Path, classes: Mapping[int, str]) -> LabelMap:
    """Reads a result's mask, in which an image editor may have replaced the palette indices with their colors.

    Raises:
        PcnetError: if a pixel is neither background nor one of `classes`.
    """
    raw_mask = mask_files.read_raw_mask(path)
    labels = (0, *classes)
    if raw_mask.is_color:
        palette = mask_files.pack_rgb(class_names.build_palette(max(labels) + 1))
        label_by_value = {int(palette[label]): label for label in labels}
    else:
        label_by_value = {label: label for label in labels}
    values, value_indices = np.unique(raw_mask.values, return_inverse=True)
    if unknown_values := [value for value in values.tolist() if value not in label_by_value]:
        raise PcnetError(
            f"The edited mask {path} has pixel values that match no class "
            f"({format_truncated_list(unknown_values, 3)}); paint with the class colours and without antialiasing, or "
            "remove the file."
        )
    value_labels = np.array([label_by_value[value] for value in values.tolist()], np.uint16)
    return value_labels[value_indices].reshape(raw_mask.values.shape)


def read_mask_annotation(
    path: Path, image: SourceImage | None, classes: Mapping[int, str], support: "Support", min_area: int
) -> Annotation:
    """Reads an edited mask. Its pixels are kept as they are, and its connected components become the instances.

    Args:
        path: the mask file.
        image: the image to which the mask is aligned, or None if it is missing.
        classes: the class names by label.
        support: provides the classes to report, and the default minimum areas.
        min_area: the minimum area of an instance in pixels, or 0 for the support's minimum for each class.
    """
    label_map = read_edited_mask(path, classes)
    if image:
        label_map = align_label_map(label_map, image.source, image.pixels.shape[:2], path, "its image")
    min_areas = dict.fromkeys(classes, min_area) if min_area else support.compute_min_areas(label_map.shape)
    instances = components.find_instances(label_map, classes, min_areas)
    return _build_reviewed_annotation(label_map, instances, classes, support.classes)


def read_labelme_shapes(
    path: Path, image: SourceImage | None, classes: Mapping[int, str], prompt_mask_fn: PromptMaskFn | None
) -> LabelMeShapes:
    """Reads a LabelMe file. Its boxes and points get masks only if neither `image` nor `prompt_mask_fn` is None."""
    file_shapes, image_shape = labelme.read_shapes(path, index_labels_by_name(classes))
    if not (image and prompt_mask_fn and shapes.extract_prompts(file_shapes, image_shape)):
        return LabelMeShapes(file_shapes, image_shape, ())
    sample = shapes.build_sample(path.stem, lambda: (file_shapes, image_shape), lambda: image.source, None, path)
    return LabelMeShapes(file_shapes, image_shape, prompt_mask_fn(sample))


def read_labelme_annotation(
    path: Path,
    image: SourceImage | None,
    classes: Mapping[int, str],
    support: "Support",
    prompt_mask_fn: PromptMaskFn | None,
) -> Annotation:
    """Reads an edited LabelMe file. Each instance keeps all its pixels, even where another instance covers it.

    An `__ignore__` shape is background in the label map. One without a group also erases the instances under it; the
    labelling app gives all of its shapes a group.

    Args:
        path: the LabelMe file.
        image: the image to which the shapes are aligned, or None if it is missing.
        classes: the class names by label.
        support: provides the classes to report.
        prompt_mask_fn: converts boxes and points to masks. If it is None, they are filled as drawn.
    """
    file_shapes, image_shape, prompt_masks = read_labelme_shapes(path, image, classes, prompt_mask_fn)
    label_map = shapes.rasterize_label_map(file_shapes, image_shape, prompt_masks)
    label_map[label_map == IGNORE_INDEX] = 0

    instance_shapes = [shape._replace(label=0) if _is_eraser(shape) else shape for shape in file_shapes]
    instances = shapes.build_instances(instance_shapes, image_shape, prompt_masks)
    instances = [instance for instance in instances if instance.label != IGNORE_INDEX]
    if image:
        label_map = align_label_map(label_map, image.source, image.pixels.shape[:2], path, "its image")
        height, width = label_map.shape
        instances = align_instances(instances, image.source, (height, width), path, "its image")
    instances = [dataclasses.replace(instance, name=classes[instance.label]) for instance in instances]
    return _build_reviewed_annotation(label_map, instances, classes, support.classes)


def _is_eraser(shape: shapes.Shape) -> bool:
    return shape.label == IGNORE_INDEX and shape.group is None


def _build_reviewed_annotation(
    label_map: LabelMap, instances: Sequence[Instance], classes: Mapping[int, str], support_labels: Container[int]
) -> Annotation:
    """Returns an annotation with probability 1 for the present classes, and 0 for the support's other classes."""
    present_labels = {*mask_files.count_values(label_map), *(instance.label for instance in instances)}
    reported_labels = [label for label in classes if label in present_labels or label in support_labels]
    return Annotation(
        label_map=label_map.astype(get_mask_dtype(classes)),
        peak_probabilities={label: float(label in present_labels) for label in reported_labels},
        instances=assign_instance_ids(instances),
        is_reviewed=True,
    )
