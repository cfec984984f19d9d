"""Splits a support set into cross-validation folds. The split depends on the examples' content, not on their order."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

FOLD_COUNT = 5
HALF_COUNT = 2


class ExampleSummary(NamedTuple):
    """An example's content hashes, and the labels of the requested classes that it contains."""

    image_hash: str
    label_map_hash: str
    present_labels: frozenset[int]

    @property
    def content_hashes(self) -> tuple[str, str]:
        return self.image_hash, self.label_map_hash

    @property
    def is_negative(self) -> bool:
        return not self.present_labels


def assign_folds(examples: Sequence[ExampleSummary]) -> list[int]:
    """Returns each example's fold, stratified by its rarest class. Negatives are a stratum too.

    Copies of an image are in the same fold.
    """
    class_counts = collections.Counter(label for example in examples for label in example.present_labels)
    assigned_counts: collections.Counter[int] = collections.Counter()
    fold_by_image: dict[str, int] = {}
    for index in sort_indices_by_content(examples):
        example = examples[index]
        if example.image_hash not in fold_by_image:
            stratum = min(example.present_labels, key=lambda label: (class_counts[label], label), default=0)
            fold_by_image[example.image_hash] = assigned_counts[stratum] % FOLD_COUNT
            assigned_counts[stratum] += 1
    return [fold_by_image[example.image_hash] for example in examples]


def get_half(fold: int) -> int:
    """Returns the half, 0 or 1, that `fold` belongs to. Fine-tuning trains one head for each half."""
    return fold % HALF_COUNT


def sort_indices_by_content(examples: Sequence[ExampleSummary]) -> list[int]:
    """Returns the examples' indices in the order of their hashes, which is pseudo-random and reproducible."""
    return sorted(range(len(examples)), key=lambda index: examples[index].content_hashes)


def split_positives_and_negatives(examples: Sequence[ExampleSummary]) -> tuple[list[int], list[int]]:
    """Returns the indices of the examples that contain a class and of those that contain none, in content order."""
    indices = sort_indices_by_content(examples)
    positives = [index for index in indices if not examples[index].is_negative]
    negatives = [index for index in indices if examples[index].is_negative]
    return positives, negatives


def select_balanced_subset(examples: Sequence[ExampleSummary], max_count: int) -> list[int]:
    """Returns at most `max_count` indices, taking positives and negatives in pairs while both remain."""
    ranked_indices = sorted(
        (rank, index) for indices in split_positives_and_negatives(examples) for rank, index in enumerate(indices)
    )
    return [index for _, index in ranked_indices[:max_count]]
