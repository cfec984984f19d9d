"""Splits a dataset's classes into four disjoint folds, and its images into train and test as in the paper's SS-9i."""

import dataclasses
from pathlib import Path

import numpy as np

from pcnet_jax.data import class_names, discovery, duplicates
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import fingerprints

FOLD_COUNT = 4


def resolve_class_names(dataset: Dataset, names: list[str], source_name: object) -> list[int]:
    """Returns the sorted labels of the classes `names`.

    Raises:
        PcnetError: if the dataset lacks one. The message names the option or file `source_name`.
    """
    if unknown_names := [name for name in names if not dataset.find_labels(name)]:
        raise PcnetError(
            f"{source_name} names {format_truncated_list(unknown_names)}, which {dataset.name} lacks; it has "
            f"{format_truncated_list(dataset.classes.values(), 12)}."
        )
    return sorted({label for name in names for label in dataset.find_labels(name)})


def _read_fold_file(dataset: Dataset, file: Path) -> list[list[int]]:
    """Returns each fold's labels from a file with one line of comma-separated class names for each fold."""
    folds = []
    for line in discovery.read_nonblank_lines(file):
        names = [name.strip() for name in line.split(",") if name.strip()]
        folds.append(resolve_class_names(dataset, names, file))
    are_disjoint = len(set().union(*folds)) == sum(map(len, folds))
    if len(folds) != FOLD_COUNT or not are_disjoint:
        raise PcnetError(f"{file} must have {FOLD_COUNT} lines of comma-separated class names, with no class on two.")
    return folds


def get_fold_labels(dataset: Dataset, scheme: str, fold: int) -> list[int]:
    """Returns the sorted labels of one fold's novel classes.

    Args:
        dataset: must have at least four classes.
        scheme: "consecutive" (as in PASCAL-5i), "interleaved" (as in COCO-20i), the path of a file with a line of class
            names for each fold, or "auto", which is "interleaved" for COCO's classes and "consecutive" otherwise.
        fold: from 0 to 3.
    """
    labels = sorted(dataset.classes)
    if not 0 <= fold < FOLD_COUNT:
        raise PcnetError(f"fold must be from 0 to {FOLD_COUNT - 1}, got {fold}.")
    if len(labels) < FOLD_COUNT:
        raise PcnetError(
            f"{dataset.name} has {len(labels)} classes, too few for {FOLD_COUNT} folds; leave the fold unset."
        )
    if scheme == "auto":
        has_coco_classes = tuple(dataset.classes[label] for label in labels) == class_names.COCO
        scheme = "interleaved" if has_coco_classes else "consecutive"
    if scheme == "interleaved":
        return labels[fold::FOLD_COUNT]
    if scheme == "consecutive":
        return np.array_split(labels, FOLD_COUNT)[fold].tolist()
    if not Path(scheme).is_file():
        raise PcnetError(f"folds must be auto, consecutive, interleaved or a file, got {scheme!r}.")
    return _read_fold_file(dataset, Path(scheme))[fold]


def _get_group_split(group_name: str) -> str:
    return "test" if int(fingerprints.compute_stored_fingerprint(group_name), 16) % 3 == 0 else "train"


def select_split(dataset: Dataset, split: str, split_version: int = duplicates.SPLIT_VERSION) -> Dataset:
    """Returns the dataset with only the images of one split.

    The hash of an image's name decides its split, so adding images moves none. Duplicates get the same split.

    Args:
        dataset: the whole dataset.
        split: "train" for about two thirds of the images, "test" for the rest, or "all".
        split_version: the version of the rule by which `group_duplicates` compares names.
    """
    if split == "all":
        return dataset
    if split not in ("train", "test"):
        raise PcnetError(f"images must be all, train or test, got {split!r}.")
    group_names = duplicates.group_duplicates(dataset.samples, version=split_version)
    samples = [
        sample for sample, name in zip(dataset.samples, group_names, strict=True) if _get_group_split(name) == split
    ]
    if not samples:
        raise PcnetError(
            f"images={split} selects none of the {len(group_names)} images of {dataset.name}, which form "
            f"{len(set(group_names))} groups of copies; use images=all."
        )
    return dataclasses.replace(dataset, samples=samples)
