"""Samples the query and support images of few-shot episodes. An episode is a pure function of a seed and its index."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.errors import PcnetError

# A label, and the index of a sample that contains it.
LabelSamplePair = tuple[int, int]


class Episode(NamedTuple):
    """One few-shot task for the class `label`. `query` and `supports` are indices into a dataset's samples."""

    label: int
    query: int
    supports: tuple[int, ...]


def sample_supports(
    samples: Sequence[Sample], candidates: Sequence[int], query: int, shots: int, rng: np.random.Generator
) -> tuple[int, ...]:
    """Samples up to `shots` indices from `candidates`, whose images differ from each other and from the query's.

    For the same `rng` state, the result for fewer shots is a prefix of the result for more.
    """
    supports: list[int] = []
    used_hashes = {samples[query].content_hash}
    for position in rng.permutation(len(candidates)).tolist():
        if len(supports) == shots:
            break
        index = candidates[position]
        if samples[index].content_hash not in used_hashes:
            used_hashes.add(samples[index].content_hash)
            supports.append(index)
    return tuple(supports)


def count_distinct_images(samples: Sequence[Sample], indices: Sequence[int], max_count: int) -> int:
    """Counts the distinct images among `indices`. It stops at `max_count`, so that only few files are hashed."""
    if not indices:
        return 0
    return 1 + len(sample_supports(samples, indices, indices[0], max_count - 1, np.random.default_rng(0)))


def interleave_pairs(indices_by_label: Mapping[int, Sequence[int]], seed: int) -> list[LabelSamplePair]:
    """Returns every (label, sample index) pair, shuffled and in round-robin order over the classes.

    Any prefix of the result therefore covers as many classes as possible.
    """
    rng = np.random.default_rng(seed)
    keyed_pairs = []
    for label, indices in indices_by_label.items():
        for round_index, sample_index in enumerate(rng.permutation(indices).tolist()):
            sort_key = round_index, rng.random()
            keyed_pairs.append((sort_key, (label, sample_index)))
    return [pair for _, pair in sorted(keyed_pairs)]


def sample_evaluation_episodes(
    dataset: Dataset,
    query_pairs: Sequence[LabelSamplePair],
    support_candidates: Mapping[int, Sequence[int]],
    *,
    shots: int,
    episode_count: int,
    seed: int,
    random_queries: bool = False,
    with_replacement: bool = False,
    queries_per_support: int = 1,
) -> list[Episode]:
    """Samples `episode_count` episodes for evaluation or validation.

    Args:
        dataset: the dataset that all indices refer to.
        query_pairs: the possible queries, with their classes.
        support_candidates: the sample indices from which each label's supports are drawn.
        shots: the number of supports in an episode.
        episode_count: the length of the result.
        seed: with an episode's index, determines the episode.
        random_queries: whether queries are drawn from `query_pairs` at random, instead of in cyclic order.
        with_replacement: whether a support set may contain an image more than once.
        queries_per_support: the maximum number of consecutive episodes that share one support set.

    Raises:
        PcnetError: if a class has too few distinct images for `shots`.
    """
    samples = dataset.samples
    episodes: list[Episode] = []
    for index in range(episode_count):
        if len(episodes) >= episode_count:
            break
        rng = np.random.default_rng([seed, index, 1])
        pair_index = int(rng.integers(len(query_pairs))) if random_queries else index % len(query_pairs)
        label, query = query_pairs[pair_index]
        draw_supports = functools.partial(sample_supports, samples, support_candidates[label], query, rng=rng)
        if with_replacement:
            supports = tuple(support for _ in range(shots) for support in draw_supports(1))
        else:
            supports = draw_supports(shots)
        if len(supports) < shots:
            raise PcnetError(
                f"{dataset.get_qualified_name(label)} has too few distinct images for shots={shots}; use fewer shots."
            )
        episodes.append(Episode(label, query, supports))

        if queries_per_support > 1:
            support_hashes = {samples[support].content_hash for support in supports}
            query_candidates = [
                candidate
                for candidate_label, candidate in query_pairs
                if candidate_label == label and samples[candidate].content_hash not in support_hashes
            ]
            extra_queries = sample_supports(samples, query_candidates, query, queries_per_support - 1, rng)
            episodes += [Episode(label, extra_query, supports) for extra_query in extra_queries]
    return episodes[:episode_count]
