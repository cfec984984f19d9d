"""Loads a config's datasets, and splits each for training and validation.

Base classes are training targets. Novel classes never are: they are either excluded (`data.leave_out`, `data.fold`) or
held out for validation. If no class is held out, validation uses held-out images of the base classes.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from pcnet_jax.data import folds, review, split_files
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.episodes import count_distinct_images
from pcnet_jax.data.io import images
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap
from pcnet_jax.training import records
from pcnet_jax.training.validation_split import (
    IndicesByClass,
    find_labels_by_name,
    select_validation_classes,
    select_validation_images,
)

_log = logging.getLogger(__name__)

_INTENSITY_WINDOW_SAMPLE_COUNT = 16


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DatasetSplit:
    """One dataset and its division into training and validation data. All indices are into `dataset.samples`.

    Attributes:
        dataset: the samples, which read from TFDS records.
        fingerprint: changes when the images, labels or classes change. Work directories store it.
        sampling_weight: the dataset's unnormalized probability of supplying an episode.
        intensity_window: the range that is mapped to 0–255, for images with more than 8 bits.
        training_indices: the samples that are not held out, including negatives.
        training_indices_by_class: the training samples of each base class.
        validation_indices: the held-out samples. It is empty if classes are held out instead.
        validation_queries_by_class: the query images of each class that is validated.
        validation_supports_by_class: the support images for those queries: a base class's training samples, or all
            samples of a novel class.
        ignored_labels: the labels that training replaces with the ignore index.
    """

    dataset: Dataset
    fingerprint: str
    sampling_weight: float
    intensity_window: images.IntensityWindow | None
    training_indices: Sequence[int]
    training_indices_by_class: IndicesByClass
    validation_indices: Sequence[int]
    validation_queries_by_class: IndicesByClass
    validation_supports_by_class: IndicesByClass
    ignored_labels: Sequence[int]

    @property
    def base_class_names(self) -> list[str]:
        return [self.dataset.get_qualified_name(label) for label in self.training_indices_by_class]

    @property
    def validation_class_names(self) -> list[str]:
        return [self.dataset.get_qualified_name(label) for label in self.validation_queries_by_class]

    def read_sample(self, index: int) -> tuple[images.RgbImage, LabelMap]:
        """Returns a sample's 8-bit RGB image, and its label map with `ignored_labels` set to the ignore index."""
        image, labels = self.dataset.samples[index].read()
        if self.ignored_labels:
            # For a few labels, "sort" compares directly, which is faster than the default lookup table.
            is_ignored = np.isin(labels, self.ignored_labels, kind="sort")
            if is_ignored.any():
                labels = np.where(is_ignored, np.uint16(IGNORE_INDEX), labels)
        return images.to_rgb8(image, self.intensity_window), labels


def load_datasets(data_config: ConfigDict, mask_generator: PromptMaskGenerator) -> list[Dataset]:
    """Loads the datasets in `data.path`, and converts their box and point annotations to masks."""
    if not data_config.path:
        raise PcnetError("data.path is empty, so the recipe has no data; pass --config.data.path=DIRECTORY.")
    if Path(data_config.root, data_config.path).exists():  # The name of a single dataset may contain commas.
        paths = [data_config.path]
    else:
        paths = [path.strip() for path in data_config.path.split(",")]

    class_lists = {}
    for entry in data_config.class_lists:
        path, _, class_list = entry.partition("=")
        class_lists[path] = class_list
    unknown_paths = class_lists.keys() - set(paths)
    if unknown_paths:
        raise PcnetError(
            f"data.class_lists names {format_truncated_list(unknown_paths)}, which is not in data.path; write each "
            "entry as PATH=LIST."
        )

    options = ReadOptions(
        mask_values=data_config.mask_values,
        image_pattern=data_config.image_pattern,
        mask_pattern=data_config.mask_pattern,
        split=data_config.split,
        boxes=data_config.boxes,
        bands=tuple(data_config.bands),
        unannotated=data_config.unannotated,
    )
    datasets = [
        load_dataset(path, dataclasses.replace(options, classes=class_lists.get(path, "")), data_config.root)
        for path in paths
    ]
    if not data_config.unreviewed:
        datasets = [review.require_reviewed(dataset, "--config.data.unreviewed=true") for dataset in datasets]
    datasets = [folds.select_split(dataset, data_config.images, data_config.split_version) for dataset in datasets]
    return [mask_generator.generate_masks(dataset) for dataset in datasets]


def _find_excluded_labels(datasets: Sequence[Dataset], data_config: ConfigDict) -> list[set[int]]:
    """Returns each dataset's labels that are in `data.leave_out` or in the test fold `data.fold`."""
    labels_by_dataset = find_labels_by_name(datasets, data_config.leave_out, "data.leave_out")
    if data_config.fold >= 0:
        for dataset, labels in zip(datasets, labels_by_dataset, strict=True):
            labels.update(folds.get_fold_labels(dataset, data_config.folds, data_config.fold))
    return labels_by_dataset


def _find_eligible_classes(
    dataset: Dataset, data_config: ConfigDict, excluded_labels: set[int], min_image_count: int
) -> IndicesByClass:
    """Returns the samples of each class that is not excluded and has at least `min_image_count` distinct images."""
    indices_by_class = dataset.group_samples_by_class(min_area_fraction=data_config.min_share)
    if data_config.list:
        listed_pairs = split_files.read_split_list(dataset, Path(data_config.list)).pairs
        indices_by_class = split_files.group_pairs_by_class(listed_pairs, within=indices_by_class)

    eligible_classes, rare_class_names = {}, []
    for label, indices in indices_by_class.items():
        if label in excluded_labels:
            continue
        if count_distinct_images(dataset.samples, indices, min_image_count) == min_image_count:
            eligible_classes[label] = indices
        else:
            rare_class_names.append(dataset.classes[label])
    if rare_class_names:
        names = format_truncated_list(rare_class_names)
        message = f"{dataset.name} has fewer than {min_image_count} different images of {names}"
        if not eligible_classes:
            raise PcnetError(f"{message}; label more images, or lower train.shots.")
        _log.warning("%s, so these classes are not trained on.", message)
    return eligible_classes


def _compute_data_fingerprint(prepared: records.PreparedDataset, indices_by_class: IndicesByClass) -> str:
    """Returns the fingerprint that run.json stores. If its inputs change, stored runs cannot resume."""
    dataset = prepared.dataset
    classes = sorted(dataset.classes.items())
    if dataset.is_synthetic:
        # Synthetic images differ in their last bits between machines, so their content is not hashed.
        return compute_stored_fingerprint(classes, len(dataset.samples))
    return compute_stored_fingerprint(classes, (prepared.content_fingerprint, sorted(indices_by_class.items())))


def _build_split(
    dataset: Dataset,
    indices_by_class: IndicesByClass,
    *,
    validation_labels: set[int],
    validation_indices: set[int],
    ignored_labels: set[int],
    sampling_weight: float,
) -> DatasetSplit:
    training_indices_by_class, validation_queries_by_class = {}, {}
    for label, indices in indices_by_class.items():
        if label in validation_labels:
            validation_queries_by_class[label] = indices
            continue
        training_indices_by_class[label] = [index for index in indices if index not in validation_indices]
        query_indices = [index for index in indices if index in validation_indices]
        if query_indices:
            validation_queries_by_class[label] = query_indices

    prepared = records.prepare_dataset(dataset)
    window_samples = dataset.samples[:_INTENSITY_WINDOW_SAMPLE_COUNT]
    window_images = (images.read_image(sample.get_image_source(), bands=sample.bands) for sample in window_samples)
    return DatasetSplit(
        dataset=prepared.dataset,
        fingerprint=_compute_data_fingerprint(prepared, indices_by_class),
        sampling_weight=sampling_weight,
        intensity_window=images.compute_intensity_window(window_images),
        training_indices=[index for index in range(len(dataset.samples)) if index not in validation_indices],
        training_indices_by_class=training_indices_by_class,
        validation_indices=sorted(validation_indices),
        validation_queries_by_class=validation_queries_by_class,
        validation_supports_by_class={**indices_by_class, **training_indices_by_class},
        ignored_labels=sorted(ignored_labels),
    )


def load_dataset_splits(config: ConfigDict) -> list[DatasetSplit]:
    """Loads each dataset in `data.path`, converts it to records, and splits it for training and validation."""
    data_config, validation = config.data, config.validation
    datasets = load_datasets(data_config, PromptMaskGenerator(config.init_from, config.precision))
    if data_config.weights and (len(data_config.weights) != len(datasets) or min(data_config.weights) <= 0):
        raise PcnetError(
            f"data.weights needs a positive number for each of the {len(datasets)} datasets, got {data_config.weights}."
        )
    sampling_weights = data_config.weights or [len(dataset.samples) for dataset in datasets]

    min_image_count = min(config.train.shots) + 1  # The support images and the query.
    excluded_labels = _find_excluded_labels(datasets, data_config)
    eligible_classes = [
        _find_eligible_classes(dataset, data_config, labels, min_image_count)
        for dataset, labels in zip(datasets, excluded_labels, strict=True)
    ]
    validation_labels = select_validation_classes(datasets, eligible_classes, validation)
    should_hold_out_images = validation.share and not any(validation_labels)

    splits = []
    for dataset_index, dataset in enumerate(datasets):
        validation_indices: set[int] = set()
        if should_hold_out_images:
            validation_indices = select_validation_images(
                dataset,
                eligible_classes[dataset_index],
                validation,
                min_training_images=min_image_count,
                split_version=data_config.split_version,
            )
        novel_labels = excluded_labels[dataset_index] | validation_labels[dataset_index]
        split = _build_split(
            dataset,
            eligible_classes[dataset_index],
            validation_labels=validation_labels[dataset_index],
            validation_indices=validation_indices,
            ignored_labels=novel_labels if data_config.left_out_pixels == "void" else set(),
            sampling_weight=sampling_weights[dataset_index],
        )
        splits.append(split)
    if not any(split.training_indices_by_class for split in splits):
        raise PcnetError(
            "No base class is left to train on; check data.leave_out, data.min_share and validation.classes."
        )
    return splits
