"""Reads datasets with one directory for each class, which has images beside their binary masks, as in FSS-1000."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from pcnet_jax.data import discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.formats import mask_directories, mask_images
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.runtime.prefetch import parallel_map
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

_log = logging.getLogger(__name__)

FORMAT_NAME = "a directory for each class"
_MAX_RESIZED_FRACTION = 0.25


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads the subdirectories of `path` as classes, unless all that have masks are named like splits."""
    pairings = {
        directory.name: mask_directories.pair_side_by_side(directory)
        for directory in discovery.list_subdirectories(path)
    }
    if {name for name, pairing in pairings.items() if pairing.pairs} <= discovery.SPLITS:
        return None
    dataset = read_class_pairings(path, FORMAT_NAME, pairings, options)
    return _resize_mismatched_masks(dataset) if dataset else None


def read_class_pairings(
    path: Path, format_name: str, pairings: Mapping[str, discovery.Pairing], options: ReadOptions
) -> Dataset | None:
    """Reads binary masks whose class name is their key in `pairings`. Returns None if there is no pair."""
    names = [name for name, pairing in pairings.items() if pairing.pairs]
    if not names:
        return None
    pairs = {f"{name}/{stem}": pair for name in names for stem, pair in pairings[name].pairs.items()}
    problems = [problem for pairing in pairings.values() for problem in pairing.problems]
    problems += [f"{path / name} has no image with a mask" for name, pairing in pairings.items() if not pairing.pairs]
    dataset = mask_images.read_pairs(path.name, format_name, pairs, options, problems)
    if len(dataset.classes) > 1:
        raise PcnetError(
            f"{path} has a directory for each class, but its masks have several labels "
            f"({format_truncated_list(dataset.classes)}); if they all mean the directory's class, pass "
            "--mask_values=binary."
        )
    label_by_name = {name: label for label, name in enumerate(names, start=1)}
    samples = [_relabel_sample(sample, label_by_name[sample.name.partition("/")[0]]) for sample in dataset.samples]
    return dataclasses.replace(dataset, classes=dict(enumerate(names, start=1)), samples=samples)


def _relabel_sample(sample: Sample, label: int) -> Sample:
    """Returns the sample with `label` for all its foreground."""
    return dataclasses.replace(
        sample,
        class_areas={label: sum(sample.class_areas.values())} if sample.class_areas else {},
        read_label_map=functools.partial(_read_relabelled, sample.read_label_map, label),
    )


def _read_relabelled(read_label_map: Callable[[], LabelMap], label: int) -> LabelMap:
    labels = read_label_map()
    return np.where((labels > 0) & (labels != IGNORE_INDEX), np.uint16(label), labels)


def _read_resized(read_label_map: Callable[[], LabelMap], image_shape: tuple[int, int]) -> LabelMap:
    """Resizes by the top-left pixel of each cell, like PyTorch's nearest-neighbor mode in DCAMA's loader."""
    labels = read_label_map()
    rows, columns = (np.arange(new) * old // new for old, new in zip(labels.shape, image_shape, strict=True))
    return labels[np.ix_(rows, columns)]


def _find_mismatched_image_shape(sample: Sample) -> tuple[int, int] | None:
    """Returns the image's shape if its pixel count differs from the mask's. Read errors are left for later use."""
    with contextlib.suppress(PcnetError):
        height, width = images.read_image_shape(sample.get_image_source())
        return (height, width) if height * width != sample.pixel_count else None
    return None


def _resize_mismatched_masks(dataset: Dataset) -> Dataset:
    """Resizes masks to the size of their image, since FSS-1000 has a few of another size.

    If more than `_MAX_RESIZED_FRACTION` of the masks differ, the cause is probably an error, and none is resized.
    """
    image_shapes = parallel_map(_find_mismatched_image_shape, dataset.samples)
    samples, resized_names = [], []
    for sample, image_shape in zip(dataset.samples, image_shapes, strict=True):
        if image_shape:
            resized_names.append(sample.name)
            read_label_map = functools.partial(_read_resized, sample.read_label_map, image_shape)
            sample = dataclasses.replace(sample, read_label_map=read_label_map)
        samples.append(sample)
    if not 0 < len(resized_names) <= _MAX_RESIZED_FRACTION * len(samples):
        return dataset
    _log.warning(
        "Resized to their image's size in %s: %d masks (%s).",
        dataset.name,
        len(resized_names),
        format_truncated_list(resized_names, 3),
    )
    return dataclasses.replace(dataset, samples=samples)
