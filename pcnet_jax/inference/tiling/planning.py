"""Chooses the scale at which each class is segmented, and the support and query crops for that scale.

Small or thin objects are magnified in one of three ways: tiling, a larger network input, or a refinement pass on a crop
around the initial prediction. Shapes are (height, width), and boxes are in image pixels. Where `tiling` may be None,
that means that images are processed whole.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from pcnet_jax.config import TilingConfig
from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap

Shape = tuple[int, ...]

_MAX_REFINED_COMPONENTS = 32
# A tile, or a refinement crop, with a larger fraction of the unmagnified crop's area magnifies too little to be useful.
_MAX_TILE_AREA_RATIO = 0.7
_MAX_REFINEMENT_AREA_RATIO = 0.8
_TILE_GROWTH_FACTOR = 1.05


class ScalePlan(NamedTuple):
    """How a class is magnified. The default is no magnification. Saved supports depend on the field order.

    Attributes:
        tile_size: the side of a tile in image pixels, or 0 for no tiling.
        tile_fraction: `tile_size` divided by the square root of the support image's area.
        upscale: whether the network's input is `tiling.upscale_factor` times as large.
        refine: whether a refinement pass follows the initial one.
    """

    tile_size: int = 0
    tile_fraction: float = 0.0
    upscale: bool = False
    refine: bool = False


def plan_scale(mask: Bool[np.ndarray, "h w"], image_size: int, tiling: TilingConfig | None) -> ScalePlan:
    """Returns the scale at which the network resolves the largest connected component of a non-empty mask.

    Args:
        mask: one class's pixels in a support example.
        image_size: the side of the network's input, in pixels.
        tiling: the size and thickness limits, which are in pixels of the network's input.
    """
    if tiling is None:
        return ScalePlan()
    component = np.pad(components.find_largest_component(mask).cropped_mask, 1)
    object_size, thickness = math.sqrt(np.count_nonzero(component)), _estimate_thickness(component)
    default_shape = _get_default_crop_shape(mask.shape, tiling)
    default_size = math.sqrt(math.prod(default_shape))

    candidate_sizes = []
    if object_size * image_size / default_size < tiling.small_object_size:
        candidate_sizes.append(object_size * image_size / tiling.target_object_size)
    if thickness * image_size / default_size < tiling.thin_object_thickness:
        candidate_sizes.append(thickness * image_size / tiling.target_object_thickness)
    tile_size = max(min(candidate_sizes, default=default_size), tiling.min_tile_size)
    tile_shape = _get_tile_shape(mask.shape, tile_size, tiling)
    is_tiled = tile_shape != default_shape

    # With tiles, each component gets its own refinement crop. Without them, one crop must contain all components.
    bounds = Box(0, 0, *component.shape) if is_tiled else Box.from_mask(mask)
    is_compact = _can_refine(bounds, tile_shape, mask.shape, tiling)
    input_thickness = thickness * image_size / math.sqrt(math.prod(tile_shape))
    refine = input_thickness < tiling.refinement_max_thickness and is_compact
    if is_tiled:
        return ScalePlan(round(tile_size), tile_size / math.sqrt(mask.size), refine=refine)
    return ScalePlan(upscale=input_thickness < tiling.upscale_max_thickness and not is_compact, refine=refine)


def group_labels_by_scale(example_scales: Mapping[int, Sequence[ScalePlan]]) -> dict[ScalePlan, list[int]]:
    """Assigns each class the median of its examples' scales, and merges similar scales so that they share tiles.

    Args:
        example_scales: by label, the scale of each example that contains the class.

    Returns:
        The sorted labels of each scale. Scales are merged if only their tile sizes differ, by a factor of up to 2.
    """

    def get_magnification_rank(scale: ScalePlan) -> tuple[float, bool, bool]:
        return scale.tile_size or math.inf, not scale.refine, not scale.upscale

    def can_merge(smaller: ScalePlan, larger: ScalePlan) -> bool:
        has_same_passes = (smaller.upscale, smaller.refine) == (larger.upscale, larger.refine)
        return has_same_passes and smaller.tile_size <= larger.tile_size <= 2 * smaller.tile_size

    median_scales = {
        label: sorted(scales, key=get_magnification_rank)[len(scales) // 2] for label, scales in example_scales.items()
    }
    labels_by_scale: dict[ScalePlan, list[int]] = {}
    for label in sorted(median_scales, key=median_scales.__getitem__):
        scale = median_scales[label]
        group_scale = next((existing for existing in labels_by_scale if can_merge(existing, scale)), scale)
        labels_by_scale.setdefault(group_scale, []).append(label)
    return {scale: sorted(labels) for scale, labels in labels_by_scale.items()}


def get_input_size(scale: ScalePlan, image_size: int, size_multiple: int, tiling: TilingConfig | None) -> int:
    """Returns the side of the network's input at `scale`: `image_size`, or an upscaled multiple of `size_multiple`."""
    if tiling is None or not scale.upscale:
        return image_size
    return size_multiple * round(tiling.upscale_factor * image_size / size_multiple)


def plan_query_tiles(image_shape: Shape, scale: ScalePlan, tiling: TilingConfig | None) -> Iterator[list[Box]]:
    """Yields grids of tiles that each cover a query image, from the smallest tile size to the largest.

    The first grid suits objects with as many pixels as in the support set. The others suit larger objects: tiles that
    are the same fraction of the image as in the support set, if those are over twice as large; then no magnification.
    """
    if tiling is None:
        yield [Box(0, 0, *image_shape)]
        return
    tile_sizes: list[float] = [scale.tile_size]
    proportional_size = scale.tile_fraction * math.sqrt(math.prod(image_shape))
    if proportional_size > 2 * scale.tile_size:
        tile_sizes.append(proportional_size)
    tile_sizes.append(0)
    for tile_shape in dict.fromkeys(_get_tile_shape(image_shape, size, tiling) for size in tile_sizes):
        yield _build_tile_grid(image_shape, tile_shape, tiling)


def select_refinement_crops(
    proposals: Sequence[Box], image_shape: Shape, scale: ScalePlan, tiling: TilingConfig, max_crop_count: int
) -> list[Box]:
    """Returns at most `max_crop_count` refinement crops around `proposals`, which are in descending priority.

    A proposal joins the first group whose crop stays small enough with it, and otherwise starts a new group.
    """
    requested_shape = _get_tile_shape(image_shape, scale.tile_size, tiling)
    tile_shape = _build_tile_grid(image_shape, requested_shape, tiling)[0].shape
    groups: list[Box] = []
    for proposal in proposals:
        for index, group in enumerate(groups):
            union = _compute_union(group, proposal)
            if _can_refine(union, tile_shape, image_shape, tiling):
                groups[index] = union
                break
        else:
            if len(groups) < max_crop_count:
                groups.append(proposal)
    crops = [_build_refinement_crop(group, tile_shape, image_shape, tiling) for group in groups]
    return [crop for crop in crops if math.prod(crop.shape) <= _MAX_REFINEMENT_AREA_RATIO * math.prod(tile_shape)]


def select_support_crops(
    read_pixels: Callable[[], RgbImage],
    label_map: LabelMap,
    labels: Sequence[int],
    scale: ScalePlan,
    tiling: TilingConfig | None,
) -> list[Box]:
    """Returns an example's crops for the initial pass: tiles centered on the largest components of each class.

    An example without any of `labels` gives its tile with the highest contrast, as a negative. `read_pixels` is called
    only in that case.
    """
    whole_image = [Box(0, 0, *label_map.shape)]
    if tiling is None:
        return whole_image
    tile_shape = _get_tile_shape(label_map.shape, scale.tile_size, tiling)
    if tile_shape == label_map.shape:
        return whole_image
    crops: list[Box] = []
    for label in labels:
        uncovered = label_map == label
        for _ in range(tiling.crops_per_class):
            for crop in crops:
                uncovered[crop.slices] = False
            if not uncovered.any():
                break
            crops.append(_build_centered_box(_find_central_pixel(uncovered), tile_shape, label_map.shape))
    if crops:
        return crops

    pixels, stride = read_pixels(), max(1, min(tile_shape) // 32)

    def measure_contrast(tile: Box) -> float:
        return pixels[tile.slices][::stride, ::stride].std(axis=(0, 1)).sum()

    return [max(_build_tile_grid(label_map.shape, tile_shape, tiling), key=measure_contrast)]


def select_support_refinement_crops(
    label_map: LabelMap, labels: Sequence[int], scale: ScalePlan, tiling: TilingConfig
) -> list[Box]:
    """Returns an example's distinct crops for the refinement pass, around the largest components of each class."""
    max_crop_count = tiling.crops_per_class if scale.tile_size else 1
    crops = []
    for label in labels:
        class_components = components.find_components(label_map == label)
        largest = heapq.nlargest(_MAX_REFINED_COMPONENTS, class_components, key=lambda component: component.area)
        proposals = [component.bounds for component in largest]
        crops += select_refinement_crops(proposals, label_map.shape, scale, tiling, max_crop_count)
    return list(dict.fromkeys(crops))


def select_close_up_crops(label_map: LabelMap, labels: Sequence[int], tiling: TilingConfig) -> list[Box]:
    """Returns distinct crops around the largest component of each class, which show the object in more detail."""
    default_shape = _get_default_crop_shape(label_map.shape, tiling)
    crops = []
    for label in labels:
        mask = label_map == label
        if mask.any():
            bounds = components.find_largest_component(mask).bounds
            crops.append(_build_refinement_crop(bounds, default_shape, label_map.shape, tiling))
    return list(dict.fromkeys(crops))


def _estimate_thickness(mask: Bool[np.ndarray, "h w"]) -> float:
    """Estimates the thickness in pixels of a zero-padded component, from its ratio of area to perimeter."""
    perimeter = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
    return 2.4 * int(np.count_nonzero(mask)) / int(perimeter)


def _find_central_pixel(mask: Bool[np.ndarray, "h w"]) -> tuple[int, int]:
    """Returns (y, x) of the largest component's pixel nearest to its centroid, which may lie outside it (a ring)."""
    component = components.find_largest_component(mask)
    points = np.argwhere(component.cropped_mask)
    y, x = points[np.abs(points - points.mean(axis=0)).sum(axis=1).argmin()]
    return component.bounds.top + int(y), component.bounds.left + int(x)


def _get_default_crop_shape(image_shape: Shape, tiling: TilingConfig) -> Shape:
    """Returns the crop shape without magnification: the whole image, or a section of a very wide or tall one."""
    if max(image_shape) <= tiling.max_aspect_ratio * min(image_shape):
        return image_shape
    max_length = max(2 * min(image_shape), 2 * tiling.min_tile_size)
    return tuple(min(length, max_length) for length in image_shape)


def _get_tile_shape(image_shape: Shape, tile_size: float, tiling: TilingConfig) -> Shape:
    """Returns a square of `tile_size` clipped to the image, or the default crop shape if that is 0 or too large."""
    default_shape = _get_default_crop_shape(image_shape, tiling)
    if not tile_size or tile_size**2 > _MAX_TILE_AREA_RATIO * math.prod(default_shape):
        return default_shape
    return tuple(min(length, round(tile_size)) for length in image_shape)


def _build_tile_grid(image_shape: Shape, tile_shape: Shape, tiling: TilingConfig) -> list[Box]:
    """Returns evenly spaced, overlapping tiles that cover the image. They grow until at most `max_tiles` suffice."""
    while True:
        counts = [
            math.ceil((image_length - tile_length) / (tile_length * (1 - tiling.overlap_ratio))) + 1
            for image_length, tile_length in zip(image_shape, tile_shape, strict=True)
        ]
        if math.prod(counts) <= tiling.max_tiles:
            break
        tile_shape = tuple(
            min(image_length, math.ceil(_TILE_GROWTH_FACTOR * tile_length))
            for image_length, tile_length in zip(image_shape, tile_shape, strict=True)
        )
    tops, lefts = (
        np.linspace(0, image_length - tile_length, count).round().astype(int).tolist()
        for image_length, tile_length, count in zip(image_shape, tile_shape, counts, strict=True)
    )
    return [Box(top, left, *tile_shape) for top in tops for left in lefts]


def _build_refinement_crop(bounds: Box, tile_shape: Shape, image_shape: Shape, tiling: TilingConfig) -> Box:
    """Returns a crop with context around `bounds`. It has the aspect ratio of a tile, so both passes distort alike."""
    tile_height, tile_width = tile_shape
    side_ratio = max(
        tiling.refinement_min_side_ratio,
        tiling.refinement_context_factor * bounds.height / tile_height,
        tiling.refinement_context_factor * bounds.width / tile_width,
    )
    crop_shape = [
        min(image_length, math.ceil(side_ratio * tile_length))
        for tile_length, image_length in zip(tile_shape, image_shape, strict=True)
    ]
    center_yx = bounds.top + bounds.height / 2, bounds.left + bounds.width / 2
    return _build_centered_box(center_yx, crop_shape, image_shape)


def _can_refine(bounds: Box, tile_shape: Shape, image_shape: Shape, tiling: TilingConfig) -> bool:
    """Returns whether the refinement crop around `bounds` is within `tiling.refinement_max_area_ratio` of a tile."""
    crop = _build_refinement_crop(bounds, tile_shape, image_shape, tiling)
    return math.prod(crop.shape) <= tiling.refinement_max_area_ratio * math.prod(tile_shape)


def _build_centered_box(center_yx: Sequence[float], box_shape: Sequence[int], image_shape: Shape) -> Box:
    """Returns a box of `box_shape` around `center_yx`, shifted as necessary to lie inside the image."""
    top, left = (
        int(np.clip(centre - box_length / 2, 0, image_length - box_length))
        for centre, box_length, image_length in zip(center_yx, box_shape, image_shape, strict=True)
    )
    return Box(top, left, *box_shape)


def _compute_union(first: Box, second: Box) -> Box:
    top, left = min(first.top, second.top), min(first.left, second.left)
    bottom = max(first.top + first.height, second.top + second.height)
    right = max(first.left + first.width, second.left + second.width)
    return Box(top, left, bottom - top, right - left)
