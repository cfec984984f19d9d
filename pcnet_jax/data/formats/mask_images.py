"""Builds a dataset from image and mask pairs, for all formats that have one mask image for each image."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pcnet_jax.data import label_mapping
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample, make_constant_fn
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.data.io.mask_files import MaskSummary, RawMask
from pcnet_jax.runtime.prefetch import parallel_map
from pcnet_jax.structures.label_maps import LabelMap

# The (image, mask) of each sample name.
ImageMaskPairs = Mapping[str, tuple[images.ImageSource, images.ImageSource]]
MaskReader = Callable[[images.ImageSource], RawMask]


def summarize_masks(
    pairs: ImageMaskPairs, read_mask: MaskReader, summarize_mask: Callable[[RawMask, str], MaskSummary]
) -> list[MaskSummary]:
    """Reads every mask, and returns their summaries in the order of `pairs`."""

    def summarize_pair(name: str) -> MaskSummary:
        _, mask = pairs[name]
        summary = summarize_mask(read_mask(mask), images.describe_source(mask, f"the mask of {name}"))
        # The values of an in-memory mask are the caller's chosen labels, even if they resemble instance ids.
        return summary if isinstance(mask, Path) else dataclasses.replace(summary, has_instance_ids=False)

    return parallel_map(summarize_pair, pairs) if len(pairs) > 1 else list(map(summarize_pair, pairs))


def build_dataset(
    name: str,
    format_name: str,
    pairs: ImageMaskPairs,
    summaries: Sequence[MaskSummary],
    mapping: label_mapping.LabelMapping,
    problems: Sequence[str],
    read_mask: MaskReader,
) -> Dataset:
    """Builds a dataset whose samples convert their masks with `mapping`. `summaries` are from `summarize_masks`."""

    def read_label_map(mask: images.ImageSource, summary: MaskSummary) -> LabelMap:
        return mapping.to_label_map(read_mask(mask), summary)

    samples = [
        Sample(
            name=sample_name,
            get_image_source=make_constant_fn(image),
            read_label_map=functools.partial(read_label_map, mask, summary),
            class_areas=mapping.compute_class_areas(summary),
            pixel_count=summary.pixel_count,
            image_file=image if isinstance(image, Path) else None,
            label_file=mask if isinstance(mask, Path) else None,
        )
        for (sample_name, (image, mask)), summary in zip(pairs.items(), summaries, strict=True)
    ]
    return Dataset(
        name=name,
        format_name=format_name,
        mask_description=mapping.description,
        classes=mapping.classes,
        samples=samples,
        problems=problems,
    )


def read_pairs(
    name: str,
    format_name: str,
    pairs: ImageMaskPairs,
    options: ReadOptions,
    problems: Sequence[str] = (),
    default_class_list: str = "",
) -> Dataset:
    """Builds a dataset, and infers from all its masks how their pixel values map to labels.

    Args:
        name: becomes `Dataset.name`.
        format_name: becomes `Dataset.format_name`.
        pairs: files or in-memory images.
        options: only `mask_values` and `classes` are used.
        problems: becomes `Dataset.problems`.
        default_class_list: the class list for masks that are not binary, if `options.classes` is empty.
    """
    summaries = summarize_masks(pairs, mask_files.read_raw_mask, mask_files.summarize_mask)
    is_binary = options.mask_values == "binary" or all(map(label_mapping.is_black_and_white, summaries))
    class_list = options.classes or ("" if is_binary else default_class_list)
    mapping = label_mapping.infer_label_mapping(summaries, options.mask_values, class_list)
    return build_dataset(name, format_name, pairs, summaries, mapping, problems, mask_files.read_raw_mask)
