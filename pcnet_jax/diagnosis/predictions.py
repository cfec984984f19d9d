"""Matches a directory of predicted masks, from any model, to the images and classes of a dataset."""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.formats import class_directories, mask_directories, mask_images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

# Takes the image's (height, width), which the mask must match, and returns a label map with the dataset's labels.
type PredictionReader = Callable[[tuple[int, ...]], LabelMap]

_MASK_SUFFIX_PATTERN = re.compile(r"[_.\- ](masks?|pred|predicted|prediction)$", re.IGNORECASE)


def open_predictions(dataset: Dataset, directory: Path) -> list[PredictionReader]:
    """Finds the predicted mask of each image, and returns a reader for each in the order of `dataset.samples`.

    If `directory` has a class list, as the output of `pcnet segment` does, classes are matched by name. Otherwise the
    masks hold the dataset's labels, or are binary if each image has only one possible class.

    Raises:
        PcnetError: if an image has no mask, or the masks' values cannot be mapped to classes.
    """
    if not directory.is_dir():
        raise PcnetError(f"--predictions must be a directory of predicted masks, got {directory}.")
    mask_directory = discovery.find_subdirectory(directory, mask_directories.MASK_DIRECTORY_NAMES) or directory
    mask_paths = _find_mask_paths(dataset, mask_directory)
    pairs = {
        sample.name: (sample.get_image_source(), path) for sample, path in zip(dataset.samples, mask_paths, strict=True)
    }
    load_masks = functools.partial(mask_images.read_pairs, directory.name, "predictions", pairs)

    if class_list := class_names.find_class_list(directory, mask_directory):
        masks = load_masks(ReadOptions(classes=class_list))
        predicted_classes = {label: masks.classes[label] for label in masks.group_samples_by_class()}
        return _build_readers(masks, [dataset.match_classes(predicted_classes, class_list)] * len(pairs))

    if len(dataset.classes) == 1 or dataset.format_name == class_directories.FORMAT_NAME:
        masks = load_masks(ReadOptions())
        if len(masks.classes) <= 1:
            labels = [_get_only_label(dataset, sample) for sample in dataset.samples]
            return _build_readers(masks, [dict.fromkeys(masks.classes, label) for label in labels])

    masks = load_masks(ReadOptions(classes=dataset.classes, mask_values="labels"))
    if not masks.group_samples_by_class() and any(mask.read_label_map().any() for mask in masks.samples):
        raise PcnetError(
            f"The masks in {directory} are black and white, but {dataset.name} has {len(dataset.classes)} classes. "
            "Save the class labels as pixel values, or name the masks' class in a classes.txt."
        )
    return _build_readers(masks, [{label: label for label in masks.classes}] * len(pairs))


def _get_only_label(dataset: Dataset, sample: Sample) -> int:
    """Returns the label of the sample's class directory or, if there is none, of the dataset's only class."""
    directory_name = sample.name.partition("/")[0]
    return min(dataset.find_labels(directory_name) or dataset.classes)


def _list_candidate_stems(sample: Sample) -> list[str]:
    """Returns the stems that the sample's mask file may have, in order of preference."""
    image_path = PurePosixPath(sample.image_file.name if sample.image_file else sample.name)
    stems = [sample.name, sample.name.removesuffix(image_path.suffix), image_path.stem, image_path.name]
    return list(dict.fromkeys(stems))


def _find_mask_paths(dataset: Dataset, directory: Path) -> list[Path]:
    get_stem = functools.partial(discovery.get_relative_stem, directory)
    paths_by_stem = discovery.index_paths(discovery.list_files(directory), get_stem)
    # An exact stem takes precedence over one with a suffix such as "_pred".
    paths_by_stem = {_MASK_SUFFIX_PATTERN.sub("", stem): path for stem, path in paths_by_stem.items()} | paths_by_stem
    sample_counts = collections.Counter(stem for sample in dataset.samples for stem in _list_candidate_stems(sample))

    mask_paths, unmatched_names = [], []
    for sample in dataset.samples:
        # A stem other than the sample's full name matches only if it is unambiguous.
        stems = [stem for stem in _list_candidate_stems(sample) if stem == sample.name or sample_counts[stem] == 1]
        matches = [paths_by_stem[stem] for stem in stems if stem in paths_by_stem]
        if matches:
            mask_paths.append(matches[0])
        else:
            unmatched_names.append(sample.name)
    if unmatched_names:
        raise PcnetError(
            f"{directory} has no mask for {format_truncated_list(unmatched_names)}. Every image needs a mask with the "
            "same name, even if it is empty."
        )
    return mask_paths


def _build_readers(masks: Dataset, label_mappings: Sequence[Mapping[int, int]]) -> list[PredictionReader]:
    return [
        functools.partial(_read_prediction, mask, label_mapping)
        for mask, label_mapping in zip(masks.samples, label_mappings, strict=True)
    ]


def _read_prediction(mask: Sample, label_mapping: Mapping[int, int], image_shape: tuple[int, ...]) -> LabelMap:
    lookup_table = np.zeros(IGNORE_INDEX + 1, np.uint16)  # The ignore index in a prediction maps to the background.
    lookup_table[list(label_mapping)] = list(label_mapping.values())
    return lookup_table[mask.read_aligned_label_map(mask.get_image_source(), image_shape)]
