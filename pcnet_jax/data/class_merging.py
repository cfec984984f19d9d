"""Merges the classes of a dataset whose names are equal, or differ only in case."""

import collections
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import UInt16

from pcnet_jax.data import class_names
from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.errors import format_truncated_list
from pcnet_jax.structures.instances import Instance
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

_log = logging.getLogger(__name__)


def merge_duplicate_classes(dataset: Dataset) -> Dataset:
    """Returns the dataset with duplicate classes merged into the one with the lowest label."""
    label_by_name: dict[str, int] = {}
    new_label_by_old: dict[int, int] = {}
    for label, name in sorted(dataset.classes.items()):
        new_label_by_old[label] = label_by_name.setdefault(class_names.fold_name_case(name), label)
    duplicates = [
        f"{dataset.classes[new_label]} and {dataset.classes[old_label]}"
        for old_label, new_label in new_label_by_old.items()
        if old_label != new_label
    ]
    if not duplicates:
        return dataset
    _log.warning("Merged duplicate classes in %s: %s.", dataset.name, format_truncated_list(duplicates))
    lookup_table = np.arange(IGNORE_INDEX + 1, dtype=np.uint16)
    lookup_table[list(new_label_by_old)] = list(new_label_by_old.values())
    return dataclasses.replace(
        dataset,
        classes={label: dataset.classes[label] for label in label_by_name.values()},
        samples=[_remap_sample(sample, lookup_table) for sample in dataset.samples],
    )


def _remap_sample(sample: Sample, lookup_table: UInt16[np.ndarray, "labels"]) -> Sample:
    """Returns a sample whose labels go through `lookup_table` when they are read."""

    def wrap_label_map_reader(read: Callable[..., LabelMap]) -> Callable[..., LabelMap]:
        return lambda *arguments: lookup_table[read(*arguments)]

    def wrap_instance_reader(read: Callable[..., list[Instance]]) -> Callable[..., list[Instance]]:
        def read_instances(*arguments: Any) -> list[Instance]:
            instances = read(*arguments)
            return [dataclasses.replace(instance, label=int(lookup_table[instance.label])) for instance in instances]

        return read_instances

    class_areas: collections.Counter[int] = collections.Counter()
    for label, area in sample.class_areas.items():
        class_areas[int(lookup_table[label])] += area
    prompt_annotations = sample.prompt_annotations
    if prompt_annotations:
        prompt_annotations = prompt_annotations._replace(
            build_label_map=wrap_label_map_reader(prompt_annotations.build_label_map),
            build_instances=wrap_instance_reader(prompt_annotations.build_instances),
        )
    return dataclasses.replace(
        sample,
        read_label_map=wrap_label_map_reader(sample.read_label_map),
        read_instances=wrap_instance_reader(sample.read_instances) if sample.read_instances else None,
        class_areas=dict(class_areas),
        prompt_annotations=prompt_annotations,
    )
