"""Fine-tunes the head briefly on a support set, and keeps the result only if it improves the held-out IoU.

The examples are split into two halves. Two copies of the head are each trained on the queries of one half and scored on
those of the other. The support gets the mean of their parameters.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from pcnet_jax.config import AdaptationConfig
from pcnet_jax.inference.adaptation.cross_validation import HALF_COUNT
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.models.base import Params
from pcnet_jax.models.similarity.model import CorrelationFeatures, SimilarityNet

_WARMUP_STEPS = 4
_MAX_NEGATIVE_FRACTION = 1 / 3


class AdaptationInputs(NamedTuple):
    """The arrays of one training step, on the model's output grid.

    Attributes:
        correlation_features: the head's input. They do not depend on the parameters, so they are computed only once.
        mask: the fraction of each cell that belongs to the class.
        valid: the fraction of each cell that does not have the ignore index.
    """

    correlation_features: CorrelationFeatures
    mask: Float[np.ndarray, "1 h w"]
    valid: Float[np.ndarray, "h w"]


class AdaptationEpisode(NamedTuple):
    """One class in one crop of an example from `half`, with a support set that excludes that example."""

    label: int
    half: int
    inputs: AdaptationInputs

    @property
    def is_positive(self) -> bool:
        return bool(self.inputs.mask.any())


def fine_tune_head(
    model: SimilarityNet,
    params: Params,
    episodes: Sequence[AdaptationEpisode],
    step_count: int,
    config: AdaptationConfig,
    cancellation_token: CancellationToken,
) -> list[Params] | None:
    """Trains one copy of `params` for each half of `episodes`, for `step_count` steps of one episode.

    Returns:
        For each half, the parameters that were trained on the other half. None if either half has no positive episode,
        if `params` already reach `config.good_enough`, or if training does not improve the held-out IoU.
    """
    if len({episode.half for episode in episodes if episode.is_positive}) < HALF_COUNT:
        return None
    initial_iou = compute_held_out_iou(model, [params] * HALF_COUNT, episodes)
    if initial_iou >= config.good_enough:
        return None

    steps = np.arange(step_count)
    warmup, cosine_decay = (steps + 1) / _WARMUP_STEPS, np.cos(steps / step_count * np.pi / 2)
    learning_rates = (config.learning_rate * np.minimum(warmup, cosine_decay)).tolist()
    initial_state, device = jax.jit(_build_optimizer().init)(params), jax.default_device.value
    # Compile on this thread, so that the two training threads share one program and Ctrl-C need not wait for them.
    _train_step(model, params, initial_state, 0.0, episodes[0].inputs)
    stop_event = threading.Event()
    progress = tqdm(desc="Adapting to the examples", total=HALF_COUNT * step_count, leave=False, disable=None)

    def train_without_half(half: int) -> Params:
        head_params, state = params, initial_state
        schedule = _schedule_episodes([episode for episode in episodes if episode.half != half], step_count)
        with jax.default_device(device):
            for episode, learning_rate in zip(schedule, learning_rates, strict=True):
                if stop_event.is_set():
                    break
                cancellation_token()
                outputs = _train_step(model, head_params, state, learning_rate, episode.inputs)
                head_params, state = jax.block_until_ready(outputs)
                progress.update()
        return head_params

    with progress, ThreadPoolExecutor(HALF_COUNT) as pool:  # One step does not saturate two cores.
        try:
            held_out_params = list(pool.map(train_without_half, range(HALF_COUNT)))
        finally:
            stop_event.set()
    return held_out_params if compute_held_out_iou(model, held_out_params, episodes) > initial_iou else None


def compute_held_out_iou(
    model: SimilarityNet, params_by_half: Sequence[Params], episodes: Sequence[AdaptationEpisode]
) -> float:
    """Returns the mean IoU over classes, where `params_by_half[i]` segments the episodes of half i."""
    areas = [
        _compute_intersection_and_union(model, params_by_half[episode.half], episode.inputs) for episode in episodes
    ]
    class_areas: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for episode, episode_areas in zip(episodes, areas, strict=True):
        class_areas[episode.label] += np.asarray(episode_areas)
    return float(np.mean([intersection / max(union, 1e-6) for intersection, union in class_areas.values()]))


@jax.jit
def average_params(trees: Sequence[Params]) -> Params:
    """Returns the element-wise mean of parameter trees."""
    return jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *trees)


def _build_optimizer() -> Any:
    import optax  # noqa: PLC0415  # It is slow to import, and most runs do not fine-tune.

    return optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b1=0.8, b2=0.99))


@functools.partial(jax.jit, static_argnums=0)
def _train_step(
    model: SimilarityNet, params: Params, state: Any, learning_rate: float, inputs: AdaptationInputs
) -> tuple[Params, Any]:
    """Returns the parameters and the optimizer state after one step."""

    def loss_fn(params: Params) -> Array:
        prediction: Any = model.apply({"params": params}, inputs.correlation_features, method="decode")
        loss, _ = model.compute_loss(prediction, jnp.asarray(inputs.mask), jnp.asarray(inputs.valid))
        return loss

    updates, state = _build_optimizer().update(jax.grad(loss_fn)(params), state)
    return jax.tree.map(lambda param, update: param - learning_rate * update, params, updates), state


@functools.partial(jax.jit, static_argnums=0)
def _compute_intersection_and_union(
    model: SimilarityNet, params: Params, inputs: AdaptationInputs
) -> Float[Array, " 2"]:
    prediction: Any = model.apply({"params": params}, inputs.correlation_features, method="decode")
    predicted = (prediction.logits > 0) * inputs.valid
    return jnp.stack([jnp.minimum(predicted, inputs.mask).sum(), jnp.maximum(predicted, inputs.mask).sum()])


def _schedule_episodes(episodes: Sequence[AdaptationEpisode], step_count: int) -> list[AdaptationEpisode]:
    """Returns each step's episode, in shuffled epochs. Evenly spaced steps, at most a third, use negative episodes."""
    rng = np.random.default_rng(0)

    def shuffle_epochs(subset: Sequence[AdaptationEpisode]) -> list[AdaptationEpisode]:
        return [subset[index] for _ in range(step_count) for index in rng.permutation(len(subset)).tolist()]

    positives = [episode for episode in episodes if episode.is_positive]
    negatives = [episode for episode in episodes if not episode.is_positive]
    positive_stream, negative_stream = iter(shuffle_epochs(positives)), iter(shuffle_epochs(negatives))
    negative_fraction = min(_MAX_NEGATIVE_FRACTION, len(negatives) / len(episodes)) if positives else 1.0
    cumulative_negative_counts = np.floor(negative_fraction * np.arange(step_count + 1))
    return [
        next(negative_stream if count_after > count_before else positive_stream)
        for count_before, count_after in itertools.pairwise(cumulative_negative_counts)
    ]
