"""Selects the classes or images that are held out for validation.

The selection ignores the config's `seed`, so that runs with different seeds are comparable. It is repeated when a run
resumes, so it must not change between releases.
"""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcnet_jax.data import class_names, duplicates
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import count_distinct_images
from pcnet_jax.errors import PcnetError, format_truncated_list

# Maps a label to the indices of the samples that contain its class.
type IndicesByClass = Mapping[int, Sequence[int]]

_MIN_CLASSES_FOR_HOLD_OUT = 6
_MIN_IMAGES_FOR_HOLD_OUT = 3


def find_labels_by_name(datasets: Sequence[Dataset], names: Sequence[str], config_key: str) -> list[set[int]]:
    """Returns each dataset's labels whose classes match one of `names`.

    Raises:
        PcnetError: naming `config_key`, if a name matches nothing, or if a dataset with unnamed classes might contain
            one of them.
    """
    unknown_names = [name for name in names if not any(dataset.find_labels(name) for dataset in datasets)]
    if unknown_names:
        known_names = [dataset.get_qualified_name(label) for dataset in datasets for label in dataset.classes]
        raise PcnetError(
            f"{config_key} has {format_truncated_list(unknown_names)}, which no dataset has; the classes are "
            f"{format_truncated_list(known_names, 12)}."
        )
    labels_by_dataset = []
    for dataset in datasets:
        labels = {label for name in names for label in dataset.find_labels(name)}
        has_class_names = any(dataset.has_class_name(label) for label in dataset.classes)
        if names and not labels and len(dataset.classes) > 1 and not has_class_names:
            raise PcnetError(
                f"The classes of {dataset.name} have no names, so they may include those in {config_key}; name them in "
                "a classes.txt or with data.class_lists."
            )
        labels_by_dataset.append(labels)
    return labels_by_dataset


def _get_canonical_name(dataset: Dataset, label: int) -> str:
    return class_names.canonicalize_name(dataset.get_qualified_name(label))


def select_validation_classes(
    datasets: Sequence[Dataset], eligible_classes: Sequence[IndicesByClass], validation: ConfigDict
) -> list[set[int]]:
    """Returns each dataset's labels that are held out as novel classes.

    These are `validation.classes` if it is set, and otherwise the fraction `validation.share` of all eligible classes.
    A class is held out of every dataset that has it. No class is selected if there are fewer than six.

    Args:
        datasets: all datasets of the run.
        eligible_classes: for each dataset, the classes that have enough images for an episode.
        validation: the `validation` group of the config.
    """
    if validation.classes:
        return find_labels_by_name(datasets, validation.classes, "validation.classes")
    eligible_names: set[str] = set()
    for dataset, labels in zip(datasets, eligible_classes, strict=True):
        eligible_names.update(_get_canonical_name(dataset, label) for label in labels)
    if validation.hold_out == "images" or len(eligible_names) < _MIN_CLASSES_FOR_HOLD_OUT or not validation.share:
        return [set() for _ in datasets]
    novel_count = max(1, round(validation.share * len(eligible_names)))
    novel_names = set(np.random.default_rng(0).permutation(sorted(eligible_names))[:novel_count])
    return [
        {label for label in dataset.classes if _get_canonical_name(dataset, label) in novel_names}
        for dataset in datasets
    ]


def select_validation_images(
    dataset: Dataset,
    indices_by_class: IndicesByClass,
    validation: ConfigDict,
    *,
    min_training_images: int,
    split_version: int,
) -> set[int]:
    """Returns the indices of the fraction `validation.share` of each class's images, together with their duplicates.

    With `validation.shots`, the same fraction of the negatives (images without any class) is held out too.

    Args:
        dataset: the dataset to split.
        indices_by_class: its classes that have enough images for an episode.
        validation: the `validation` group of the config.
        min_training_images: the number of distinct images that every class must keep for training.
        split_version: `data.split_version`, which selects the rule that identifies duplicates by name.
    """
    samples = dataset.samples
    if validation.group_variants:
        group_keys = duplicates.group_duplicates(samples, compare_pixels=True, version=split_version)
    else:
        group_keys = [sample.content_hash for sample in samples]
    indices_by_group: dict[str, set[int]] = collections.defaultdict(set)
    for index, group_key in enumerate(group_keys):
        indices_by_group[group_key].add(index)

    def has_enough_training_images(label: int, held_out_indices: set[int]) -> bool:
        training_indices = [index for index in indices_by_class[label] if index not in held_out_indices]
        return count_distinct_images(samples, training_indices, min_training_images) == min_training_images

    strata = list(indices_by_class.values())
    if validation.shots:
        strata.append([index for index, sample in enumerate(samples) if not sample.class_areas])

    rng = np.random.default_rng(0)
    validation_indices: set[int] = set()
    for stratum in strata:
        shuffled_indices = rng.permutation(stratum).tolist()  # Skipped strata advance `rng` too.
        if len(stratum) < _MIN_IMAGES_FOR_HOLD_OUT:
            continue
        target_count = max(1, round(validation.share * len(stratum)))
        for index in shuffled_indices:
            if len(validation_indices.intersection(stratum)) >= target_count:
                break
            extended_indices = validation_indices | indices_by_group[group_keys[index]]
            affected_labels = [label for label in samples[index].class_areas if label in indices_by_class]
            if all(has_enough_training_images(label, extended_indices) for label in affected_labels):
                validation_indices = extended_indices
    return validation_indices
