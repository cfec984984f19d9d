"""Runs evaluation queries through `Segmenter`, on the same code path as `pcnet segment`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
from tqdm import tqdm

from pcnet_jax.data.dataset import Dataset, Sample, make_constant_fn
from pcnet_jax.data.episodes import Episode
from pcnet_jax.data.transforms import resize_label_map
from pcnet_jax.inference.result import Predictions
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.inference.support import Support
from pcnet_jax.inference.support_set import SupportExample
from pcnet_jax.runtime import devices, hosts


class QueryResult(NamedTuple):
    """The prediction for one query.

    Attributes:
        query: the query image and its ground truth.
        mask: the predicted label map, with the support's labels and the shape of `query.labels`.
        predictions: the logits of each class, before thresholding.
        support_examples: an episode's support images; empty for a fixed support.
    """

    query: SupportExample
    mask: np.ndarray
    predictions: Predictions
    support_examples: Sequence[SupportExample] = ()


def _predict_query(
    segmenter: Segmenter, support: Support, query: SupportExample, support_examples: Sequence[SupportExample] = ()
) -> QueryResult:
    predictions = segmenter.predict_logits(query.image, support)
    mask = segmenter.postprocess(predictions, support, query.labels.shape).mask
    return QueryResult(query, mask, predictions, support_examples)


def run_episodes[T](
    segmenter: Segmenter,
    dataset: Dataset,
    episodes: Iterable[Episode],
    metric_fn: Callable[[Episode, QueryResult], T],
    network_size: bool = False,
) -> Iterator[T]:
    """Encodes each episode's support set and segments its query, on this host's devices.

    Args:
        segmenter: the model to evaluate.
        dataset: the dataset whose samples the episodes index.
        episodes: the episodes to run.
        metric_fn: reduces an episode's result to the value to keep. It runs on a worker thread.
        network_size: whether the ground truth and the mask have the network's input size, rather than the query's.

    Returns:
        An iterator over the values of `metric_fn`, in the order of `episodes`.
    """

    # The condition makes workers that need the same support set wait for the first to encode it.
    @cachetools.cached(cachetools.LRUCache(len(devices.get_worker_devices())), condition=threading.Condition())
    def encode_support(label: int, sample_indices: tuple[int, ...]) -> tuple[Support, list[SupportExample]]:
        examples = [segmenter.read_example(dataset.samples[index]) for index in sample_indices]
        example_readers = [make_constant_fn(example) for example in examples]
        return segmenter.encode_examples(example_readers, {label: dataset.classes[label]}), examples

    def read_query(episode: Episode) -> tuple[Episode, SupportExample]:
        return episode, segmenter.read_example(dataset.samples[episode.query])

    def run_episode(inputs: tuple[Episode, SupportExample]) -> T:
        episode, query = inputs
        support, support_examples = encode_support(episode.label, episode.supports)
        if network_size:
            query = query._replace(labels=resize_label_map(query.labels, segmenter.image_size))
        return metric_fn(episode, _predict_query(segmenter, support, query, support_examples))

    return (get_result() for get_result in devices.map_on_devices(read_query, run_episode, episodes))


def run_queries[T](
    segmenter: Segmenter, support: Support, queries: Iterable[Sample], metric_fn: Callable[[Sample, QueryResult], T]
) -> Iterator[T]:
    """Segments each query with one support, on this host's devices, and yields the values of `metric_fn` in order."""

    def read_query(sample: Sample) -> tuple[Sample, SupportExample]:
        return sample, segmenter.read_example(sample)

    def run_query(inputs: tuple[Sample, SupportExample]) -> T:
        sample, query = inputs
        return metric_fn(sample, _predict_query(segmenter, support, query))

    return (get_result() for get_result in devices.map_on_devices(read_query, run_query, queries))


def map_with_progress[T](run_shard: Callable[[Sequence[T]], Iterable[Any]], items: Sequence[T], unit: str) -> list[Any]:
    """Distributes `items` over all hosts, with a progress bar on the leader.

    Shards are not padded, so each item is processed exactly once.

    Args:
        run_shard: yields one JSON-serializable result for each item of this host's shard.
        items: all hosts' items.
        unit: the name of an item in the progress bar.

    Returns:
        On every host, the results of all items in order.
    """
    disable = None if hosts.is_leader() else True  # With None, tqdm shows the bar only on a terminal.

    def run_with_progress(shard: Sequence[T]) -> Iterable[Any]:
        return tqdm(run_shard(shard), total=len(shard), unit=unit, leave=False, disable=disable)

    return hosts.map_across_hosts(run_with_progress, items)
