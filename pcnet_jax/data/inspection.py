"""Summarizes a dataset and checks its files, for `pcnet inspect`."""

import collections
from typing import NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.errors import PcnetError
from pcnet_jax.runtime.prefetch import parallel_map


class Inspection(NamedTuple):
    """The result of `inspect_dataset`.

    Attributes:
        report_lines: a printable list of the duplicate images and the problems.
        readable_samples: the samples whose image and labels were read without an error.
        has_read_errors: whether there are other samples.
    """

    report_lines: list[str]
    readable_samples: list[Sample]
    has_read_errors: bool


def _get_read_error(sample: Sample) -> str:
    """Reads the sample, and returns the error message or an empty string."""
    try:
        sample.read()
    except PcnetError as error:
        return str(error)
    return ""


def inspect_dataset(dataset: Dataset) -> Inspection:
    """Reads every sample, so that a corrupt file is detected before a long run reaches it."""
    errors = parallel_map(_get_read_error, dataset.samples)
    readable_samples = [sample for sample, error in zip(dataset.samples, errors, strict=True) if not error]
    names_by_hash = collections.defaultdict(list)
    for sample in readable_samples:
        names_by_hash[sample.content_hash].append(sample.name)
    duplicates = [" = ".join(names) for names in names_by_hash.values() if len(names) > 1]
    problems = [*filter(None, errors), *dataset.problems]
    lines = []
    for title, entries in (("Duplicates", duplicates), ("Problems", problems)):
        lines += [f"{title}: {len(entries)}", *(f"  {entry}" for entry in entries)]
    return Inspection(lines, readable_samples, has_read_errors=any(errors))


def format_summary(dataset: Dataset) -> list[str]:
    """Returns printable lines with the dataset's format and size, and each class's image count and median area."""
    negative_count = sum(not sample.class_areas for sample in dataset.samples)
    lines = [
        f"Layout: {dataset.format_name}{' (synthetic)' if dataset.is_synthetic else ''}",
        f"Masks: {dataset.mask_description}",
        f"Images: {len(dataset.samples)}, of which {negative_count} show no class",
    ]
    if dataset.prompt_count:
        lines.append(f"Boxes and points: {dataset.prompt_count} more to outline, which count as filled below")
    lines += [f"Classes: {len(dataset.classes)}", "  label  images  median area  name"]
    indices_by_label = dataset.group_samples_by_class()
    for label, name in sorted(dataset.classes.items()):
        samples = [dataset.samples[index] for index in indices_by_label.get(label, ())]
        area_fractions = [sample.class_areas[label] / sample.pixel_count for sample in samples]
        lines.append(f"  {label:5}  {len(samples):6}  {np.median(area_fractions or [0]):11.2%}  {name}")
    return lines
