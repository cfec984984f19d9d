"""Infers which label each raw mask value stands for. One mapping is inferred for a whole dataset, never per file."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pcnet_jax.data import class_names
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.io.mask_files import MaskKind, MaskSummary, RawMask
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

VOC_IGNORE_COLOR = 0xE0E0C0
MASK_VALUES = ("auto", "binary", "labels")
_MASK_VALUES_HINT = (
    "pass --mask_values=binary or --mask_values=labels (mask_values= in Python, data.mask_values in a recipe)"
)
_COLOR_TOLERANCE = 48  # JPEG compression shifts a flat color by less than this in each channel
_MAX_COLOR_COUNT = 1000  # a dataset with more has photographs in place of masks


@dataclasses.dataclass(frozen=True)
class LabelMapping:
    """Converts the raw masks of one dataset to label maps.

    Attributes:
        description: the mapping in words, for `pcnet inspect`.
        table: the label of each raw value, or of each 0xRRGGBB color if `is_color`.
        classes: the class name of each label.
        is_color: whether the keys of `table` are colors.
    """

    description: str
    table: Mapping[int, int]
    classes: Mapping[int, str]
    is_color: bool = False

    def _get_label(self, value: int, summary: MaskSummary) -> int:
        return self.table[_to_color(value, summary) if self.is_color else value]

    def to_label_map(self, mask: RawMask, summary: MaskSummary) -> LabelMap:
        """Returns the (H, W) labels of `mask`, whose summary is `summary`."""
        if summary.kind is MaskKind.SOFT:
            foreground = mask_files.threshold_soft_mask(mask_files.compute_brightness(mask))
            return foreground * np.uint16(self._get_label(next(iter(summary.counts)), summary))
        values = sorted({0, *summary.counts})
        labels = np.array([self._get_label(value, summary) if value else 0 for value in values], np.uint16)
        if len(values) == 2 and values[0] == 0:
            return (mask.values != 0) * labels[1]
        if mask.values.dtype == np.uint8:
            lookup_table = np.zeros(256, np.uint16)
            lookup_table[values] = labels
            return lookup_table[mask.values]
        return labels[np.searchsorted(values, mask.values)]

    def compute_class_areas(self, summary: MaskSummary) -> dict[int, int]:
        """Returns the pixel count of each label in a mask, except the background and `IGNORE_INDEX`."""
        areas: collections.Counter[int] = collections.Counter()
        for value, count in summary.counts.items():
            areas[self._get_label(value, summary)] += count
        return {label: area for label, area in areas.items() if label not in (0, IGNORE_INDEX)}


def _to_color(value: int, summary: MaskSummary) -> int:
    return value if summary.is_color else value * 0x010101


def infer_label_mapping(
    summaries: Sequence[MaskSummary], mask_values: str = "auto", class_list: str | Mapping[int, str] = ""
) -> LabelMapping:
    """Infers whether a dataset's masks are binary, color-coded or label maps, by the rules in docs/data.md.

    Args:
        summaries: one for each mask of the dataset.
        mask_values: "binary" or "labels" to force an interpretation, or "auto".
        class_list: a file, the name of a built-in list, or class names by label.

    Raises:
        PcnetError: if the masks are ambiguous or contradict `class_list`.
    """
    if mask_values not in MASK_VALUES:
        raise PcnetError(f"mask_values must be one of {', '.join(MASK_VALUES)}, got {mask_values!r}.")
    values = {value for summary in summaries for value in summary.counts}
    binary_mapping = LabelMapping("one class, where the mask is not 0", dict.fromkeys(values, 1), {1: "object"})
    if mask_values == "binary":
        return _apply_class_list(binary_mapping, class_list)
    if any(summary.is_color for summary in summaries):
        if len(values) > 1:
            _reject_white_background(summaries, 0xFFFFFF)
        return _apply_class_list(_infer_color_mapping(summaries), class_list)

    listed_classes = resolve_class_list(class_list, max(values - {255, IGNORE_INDEX}, default=1))
    non_binary_masks = [summary for summary in summaries if not _is_binary(summary)]
    soft_masks = [summary for summary in summaries if summary.kind is MaskKind.SOFT]
    is_single_class = set(listed_classes) <= {1} or (soft_masks and len(listed_classes) == 1)
    if mask_values == "auto" and not non_binary_masks and is_single_class:
        return _apply_class_list(binary_mapping, dict(enumerate(listed_classes.values(), start=1)))
    if soft_masks:
        raise PcnetError(
            f"{soft_masks[0].name} has blended edges, but this dataset's masks hold class labels; save it without "
            "antialiasing, or read every mask as one class with --mask_values=binary."
        )
    if mask_values == "auto" and not listed_classes:
        _reject_ambiguous_white(summaries, non_binary_masks)
        _reject_instance_ids(non_binary_masks)
        _reject_nonzero_background(summaries)
        if 255 in values and mask_files.is_distinct_gray_scale(values):
            _reject_white_background(summaries, 255)
            if any(summary.has_white_regions for summary in summaries):  # so 255 is a class
                listed_classes = {value: str(value) for value in sorted(values)}
    return _build_identity_mapping(summaries, values, listed_classes)


def _build_identity_mapping(
    summaries: Sequence[MaskSummary], values: Collection[int], listed_classes: Mapping[int, str]
) -> LabelMapping:
    """Maps each value to itself. Negative values are ignored, and so is 255 unless it is a listed class."""
    for summary in summaries:
        max_value = max(summary.counts, default=0)
        if max_value > IGNORE_INDEX:
            raise PcnetError(
                f"{summary.name} has the label {max_value}, but labels must be <= {IGNORE_INDEX - 1}; number the "
                "classes from 1."
            )
    is_255_ignored = 255 not in listed_classes
    table = {value: IGNORE_INDEX if value < 0 or (value == 255 and is_255_ignored) else value for value in values}
    if not any(map(_has_zeros, summaries)):
        background_values = {
            value for value, name in listed_classes.items() if class_names.canonicalize_name(name) == "background"
        }
        table |= dict.fromkeys(background_values, 0)
        listed_classes = {label: name for label, name in listed_classes.items() if label not in background_values}
    description = "labels keep their values" + ("" if 255 in listed_classes else "; 255 is void")
    return _apply_class_list(LabelMapping(description, table, _get_numeric_class_names(table)), listed_classes)


def _get_numeric_class_names(table: Mapping[int, int]) -> dict[int, str]:
    return {label: str(label) for label in sorted(set(table.values()) - {0, IGNORE_INDEX})}


def is_black_and_white(summary: MaskSummary) -> bool:
    """Returns whether the mask is soft, or has only the values 0 and 255."""
    return summary.kind is MaskKind.SOFT or set(summary.counts) <= {255}


def _is_binary(summary: MaskSummary) -> bool:
    return summary.kind is MaskKind.SOFT or set(summary.counts) in (set(), {1}, {255}, {IGNORE_INDEX})


def _has_zeros(summary: MaskSummary) -> bool:
    return sum(summary.counts.values()) < summary.pixel_count


def _reject_instance_ids(non_binary_masks: Sequence[MaskSummary]) -> None:
    candidates = [summary for summary in non_binary_masks if len(summary.counts) >= mask_files.MIN_INSTANCE_ID_COUNT]
    if candidates and all(summary.has_instance_ids for summary in candidates):
        raise PcnetError(
            f"{candidates[0].name} has the values 1 to {len(candidates[0].counts)}, each on one object, so they could "
            f"number objects of one class (binary) or be classes (labels); {_MASK_VALUES_HINT}."
        )


def _reject_nonzero_background(summaries: Sequence[MaskSummary]) -> None:
    """Rejects masks in which the background seems to be a nonzero label, as ilastik and similar tools write them."""
    total_counts: collections.Counter[int] = collections.Counter()
    for summary in summaries:
        total_counts.update(summary.counts)
    if len(total_counts) < 2 or any(map(_has_zeros, summaries)):
        return
    ((value, count),) = total_counts.most_common(1)
    if value not in (255, IGNORE_INDEX) and 2 * count > total_counts.total():
        raise PcnetError(
            f"Masks such as {summaries[0].name} have no 0, and the value {value} covers "
            f"{count / total_counts.total():.0%} of them. If that is the background, write a classes.txt with the line "
            f"`{value}: background` and one like it for each class; if it is a class, pass --mask_values=labels."
        )


def _reject_white_background(summaries: Sequence[MaskSummary], white_value: int) -> None:
    white_count = sum(summary.counts.get(white_value, 0) for summary in summaries)
    if white_count > sum(summary.pixel_count for summary in summaries) / 2:
        raise PcnetError(
            f"Masks such as {summaries[0].name} are mostly white, which seems to be their background, but the "
            "background must be black; invert them."
        )


def _reject_ambiguous_white(summaries: Sequence[MaskSummary], non_binary_masks: Sequence[MaskSummary]) -> None:
    """Rejects a mask of only 0 and 255, unless another mask has 255 beside a label, which marks 255 as ignored."""
    white_masks = [summary for summary in summaries if set(summary.counts) == {255}]
    if white_masks and not any(255 in summary.counts for summary in non_binary_masks):
        other_mask = non_binary_masks[0]
        raise PcnetError(
            f"{white_masks[0].name} has the values 0 and 255 but {other_mask.name} has "
            f"{format_truncated_list(sorted(other_mask.counts))}, so 255 could be the object or the ignore index; "
            f"{_MASK_VALUES_HINT}."
        )


def _collect_colors(summaries: Sequence[MaskSummary], kind: MaskKind) -> set[int]:
    return {_to_color(value, summary) for summary in summaries if summary.kind is kind for value in summary.counts}


def _is_similar_color(first: int, second: int) -> bool:
    return np.abs(mask_files.unpack_rgb(first) - mask_files.unpack_rgb(second)).max() < _COLOR_TOLERANCE


def _infer_color_mapping(summaries: Sequence[MaskSummary]) -> LabelMapping:
    """Gives PASCAL VOC's colors their VOC labels, and numbers any other colors in ascending order."""
    exact_colors = _collect_colors(summaries, MaskKind.HARD)
    if len(exact_colors) > _MAX_COLOR_COUNT:
        example = max(summaries, key=lambda summary: len(summary.counts))
        raise PcnetError(
            f"{example.name} has {len(example.counts)} colours, too many for a mask; are images and masks swapped?"
        )
    # A soft mask's color is only an estimate, so it joins the first similar class color.
    class_color_by_color = {color: color for color in exact_colors}
    for color in sorted(_collect_colors(summaries, MaskKind.SOFT) - exact_colors):
        similar_colors = (other for other in class_color_by_color.values() if _is_similar_color(other, color))
        class_color_by_color[color] = next(similar_colors, color)
    class_colors = sorted(set(class_color_by_color.values()))

    voc_labels = _build_voc_color_table()
    if len(class_colors) > 1 and set(class_colors) <= voc_labels.keys():
        table = {color: voc_labels[class_color] for color, class_color in class_color_by_color.items()}
        return LabelMapping("PASCAL VOC's colours", table, _get_numeric_class_names(table), is_color=True)
    table = {color: class_colors.index(class_color) + 1 for color, class_color in class_color_by_color.items()}
    hex_names = {label: f"#{color:06x}" for label, color in enumerate(class_colors, start=1)}
    classes = hex_names if len(class_colors) > 1 else {1: "object"}
    return LabelMapping("a class for each colour on black", table, classes, is_color=True)


def _build_voc_color_table() -> dict[int, int]:
    colors = mask_files.pack_rgb(class_names.build_palette()).tolist()
    return {colors[label]: label for label in range(1, 255)} | {VOC_IGNORE_COLOR: IGNORE_INDEX}


def resolve_class_list(class_list: str | Mapping[int, str], highest_label: int) -> Mapping[int, str]:
    """Returns class names by label, without label 0.

    Args:
        class_list: a file, the name of a built-in list, or class names by label. An empty string gives no names.
        highest_label: the largest label in the masks, which tells whether a list's first line is the background.
    """
    if isinstance(class_list, str):
        return class_names.read_class_list(class_list, highest_label) if class_list else {}
    invalid_labels = [label for label in class_list if not 0 <= label < IGNORE_INDEX]
    if invalid_labels:
        raise PcnetError(
            f"Class labels must be from 1 to {IGNORE_INDEX - 1}, got {format_truncated_list(invalid_labels)}."
        )
    return {label: name for label, name in class_list.items() if label}


def _apply_class_list(mapping: LabelMapping, class_list: str | Mapping[int, str]) -> LabelMapping:
    """Returns `mapping` with the class names of `class_list`, which must be empty or cover all its labels."""
    listed_classes = resolve_class_list(class_list, max(mapping.classes, default=1))
    if not listed_classes:
        return mapping
    if any(name.startswith("#") for name in mapping.classes.values()):
        raise PcnetError(
            f"The masks have the colours {format_truncated_list(mapping.classes.values())}, and the class list does "
            "not map colours to classes; use a labelmap.txt with lines like `cat:255,0,0`."
        )
    unlisted_labels = sorted(set(mapping.table.values()) - {0, IGNORE_INDEX} - listed_classes.keys())
    if unlisted_labels:
        raise PcnetError(
            f"The masks have labels that the class list lacks: {format_truncated_list(unlisted_labels)}; add them."
        )
    return dataclasses.replace(mapping, classes=listed_classes)
