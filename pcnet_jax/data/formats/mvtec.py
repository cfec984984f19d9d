"""Reads MVTec AD: `test/DEFECT/000.png` with `ground_truth/DEFECT/000_mask.png`, and negatives under `good/`."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from pcnet_jax.data import discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample, make_constant_fn
from pcnet_jax.data.formats import class_directories, mask_directories
from pcnet_jax.data.io import images

_MASK_DIRECTORY = "ground_truth"
_NEGATIVE_DIRECTORY = "good"


def _build_negative(root: Path, image_file: Path) -> Sample:
    height, width = images.read_image_shape(image_file)
    return Sample(
        name=discovery.get_relative_stem(root, image_file),
        get_image_source=make_constant_fn(image_file),
        read_label_map=functools.partial(np.zeros, (height, width), np.uint16),
        class_areas={},
        pixel_count=height * width,
        image_file=image_file,
    )


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads a category's directory, or its `test/`. Each defect type is a class."""
    root, split = (path.parent, "test") if path.name == "test" else (path, options.split)
    if split not in ("", "test") or not ((root / _MASK_DIRECTORY).is_dir() and (root / "test").is_dir()):
        return None
    pairings = {
        directory.name: mask_directories.pair_directories(directory, root / _MASK_DIRECTORY / directory.name)
        for directory in discovery.list_subdirectories(root / "test")
        if directory.name != _NEGATIVE_DIRECTORY
    }
    dataset = class_directories.read_class_pairings(root, "MVTec AD", pairings, options)
    if dataset is None:
        return None
    negatives = [
        _build_negative(root, image_file)
        for split_name in ([split] if split else ["test", "train"])
        for image_file in discovery.list_files(root / split_name / _NEGATIVE_DIRECTORY)
    ]
    return dataclasses.replace(dataset, samples=[*dataset.samples, *negatives])
