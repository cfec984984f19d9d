"""Reads the split files of the standard benchmarks: PASCAL-5i's `IMAGE__LABEL` lines, and FSS-1000's class names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import LabelSamplePair
from pcnet_jax.errors import PcnetError, format_truncated_list


class SplitList(NamedTuple):
    """The content of split files, resolved against a dataset.

    Attributes:
        pairs: the listed (label, sample index) pairs, in file order. A class name expands to all its samples.
        unmatched_lines: the lines that match nothing in the dataset.
        classes: the labels that were listed by class name.
    """

    pairs: list[LabelSamplePair]
    unmatched_lines: list[str]
    classes: list[int]


def read_split_list(dataset: Dataset, path: Path) -> SplitList:
    """Reads a split file, or all `.txt` files under a directory in sorted order.

    Raises:
        PcnetError: if `path` does not exist, or no line matches the dataset.
    """
    if not path.exists():
        raise PcnetError(f"The split list {path} does not exist.")
    indices_by_label = dataset.group_samples_by_class()
    label_by_name = {class_names.canonicalize_name(name): label for label, name in dataset.classes.items()}
    # The lists use VOC 2012's image names, which have a year prefix that VOC 2007's files lack.
    index_by_name = {f"2007_{sample.name}": index for index, sample in enumerate(dataset.samples)}
    index_by_name |= {sample.name: index for index, sample in enumerate(dataset.samples)}

    def parse_pair(line: str) -> LabelSamplePair | None:
        match = re.fullmatch(r"(.+)__(\d+)", line)
        if not match or match[1] not in index_by_name:
            return None
        label, index = int(match[2]), index_by_name[match[1]]
        return (label, index) if label in dataset.samples[index].class_areas else None

    split_list = SplitList(pairs=[], unmatched_lines=[], classes=[])
    for file in discovery.list_files(path, {".txt"}) if path.is_dir() else [path]:
        for line in discovery.read_nonblank_lines(file):
            if pair := parse_pair(line):
                split_list.pairs.append(pair)
                continue
            label = label_by_name.get(class_names.canonicalize_name(line))
            if label in indices_by_label:
                split_list.pairs.extend((label, index) for index in indices_by_label[label])
                split_list.classes.append(label)
            else:
                split_list.unmatched_lines.append(line)
    if not split_list.pairs:
        raise PcnetError(
            f"No line of {path} ({format_truncated_list(split_list.unmatched_lines, 3)}) matches an image or a class "
            f"of {dataset.name}; check that the list is for this dataset."
        )
    return split_list


def group_pairs_by_class(pairs: Iterable[LabelSamplePair], within: Mapping[int, Sequence[int]]) -> dict[int, list[int]]:
    """Returns the sample indices of each label that are both in `pairs` and in `within`, in the order of `within`."""
    listed_pairs = set(pairs)
    indices_by_label = {
        label: [index for index in indices if (label, index) in listed_pairs] for label, indices in within.items()
    }
    return {label: indices for label, indices in indices_by_label.items() if indices}
