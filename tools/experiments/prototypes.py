"""Ablates a trained PCNet's prototypes: 1-shot mIoU with the episode's prototypes, another class's, and zeros.

    python -m tools.experiments.prototypes --data=PATH --fold=0 --model=EXPORT

Novel and base classes are scored separately on the test images, which shows whether the model memorized base classes.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcnet_jax.data import folds
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.episodes import Episode
from pcnet_jax.data.io import images
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.data.transforms import resize_image, resize_label_map
from pcnet_jax.evaluation import metrics
from pcnet_jax.evaluation.episode_plan import EvaluationSelection, plan_episodes
from pcnet_jax.evaluation.protocols import EvaluationProtocol
from pcnet_jax.inference.network import Network, load_network
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tools.experiments.markdown import format_table


class PrototypeAblation(NamedTuple):
    """The ablation's results. The mIoU values are in percent, at the network's input size.

    Attributes:
        original_miou: with each episode's prototypes.
        swapped_miou: with the prototypes of a random other class.
        zeroed_miou: with zeros as the prototypes.
        relative_magnitude: the RMS of what the prototypes add to the first fusion layers, divided by the spatial
            standard deviation of those layers' output without them. It is the median over episodes.
    """

    original_miou: float
    swapped_miou: float
    zeroed_miou: float
    relative_magnitude: float


def _get_prototypes(support: Any) -> list[Array]:
    return [stage["prototypes"] for stage in support]


@functools.partial(jax.jit, static_argnums=0)
def _predict_ablations(
    network: Network, params: Any, image: Array, support: Any, other_prototypes: Sequence[Array]
) -> tuple[Float[Array, "3 size size"], Float[Array, ""]]:
    """Returns the logits with the original, swapped and zeroed prototypes, and the prototypes' relative magnitude."""
    query = network.embed(params, image)

    def predict(prototypes: Sequence[Array]) -> tuple[Array, list[Array]]:
        """Returns the logits, and the output of each stage's first fusion layer."""
        stages = [stage | {"prototypes": replacement} for stage, replacement in zip(support, prototypes, strict=True)]
        prediction, variables = network.model.apply(
            {"params": params["head"]}, query.maps, query.image, stages, method="predict", capture_intermediates=True
        )
        fusion = variables["intermediates"]["fusion"]
        return prediction.logits[0], [fusion[f"stage{index}"]["conv0"]["__call__"][0] for index in range(len(stages))]

    original_logits, original_activations = predict(_get_prototypes(support))
    swapped_logits, _ = predict(other_prototypes)
    zeroed_logits, zeroed_activations = predict(jax.tree.map(jnp.zeros_like, _get_prototypes(support)))
    # The reference is the spatial variance, because only spatial variation separates foreground from background.
    energy_ratios = [
        jnp.mean((original - zeroed) ** 2) / zeroed.var(axis=(1, 2)).mean()
        for original, zeroed in zip(original_activations, zeroed_activations, strict=True)
    ]
    return jnp.stack([original_logits, swapped_logits, zeroed_logits]), jnp.sqrt(jnp.stack(energy_ratios)).mean()


def measure_ablation(network: Network, params: Any, dataset: Dataset, episodes: Sequence[Episode]) -> PrototypeAblation:
    """Runs the ablation on 1-shot `episodes`, which must cover at least two classes."""

    def read_sample(index: int) -> tuple[np.ndarray, np.ndarray]:
        image, labels = dataset.samples[index].read()
        return resize_image(images.to_rgb8(image, None), network.image_size), labels

    def encode_support(episode: Episode) -> Any:
        pixels, labels = read_sample(episode.supports[0])
        return network.encode(params, [pixels], [labels == episode.label], [labels != IGNORE_INDEX])

    last_episodes = {episode.label: episode for episode in episodes}
    prototypes_by_label = {label: _get_prototypes(encode_support(episode)) for label, episode in last_episodes.items()}
    rng, counts, magnitudes = np.random.default_rng(0), [], []
    for episode in episodes:
        other_label = int(rng.choice(sorted(prototypes_by_label.keys() - {episode.label})))
        pixels, labels = read_sample(episode.query)
        support = encode_support(episode)
        logits, magnitude = _predict_ablations(network, params, pixels, support, prototypes_by_label[other_label])
        truth = resize_label_map(labels, network.image_size)
        counts.append([metrics.count_pixels(mask, truth, episode.label) for mask in np.asarray(logits) > 0])
        magnitudes.append(float(magnitude))

    class_names = [dataset.classes[episode.label] for episode in episodes]
    original_miou, swapped_miou, zeroed_miou = (
        metrics.compute_iou_scores(class_names, ablation_counts).miou for ablation_counts in np.swapaxes(counts, 0, 1)
    )
    return PrototypeAblation(original_miou, swapped_miou, zeroed_miou, float(np.median(magnitudes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--fold", type=int, required=True, help="the fold that was held out from training")
    parser.add_argument("--model", required=True)
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()

    dataset = folds.select_split(load_dataset(arguments.data), "test")
    network, params = load_network(arguments.model)
    novel_labels = set(folds.get_fold_labels(dataset, "auto", arguments.fold))
    base_labels = dataset.group_samples_by_class().keys() - novel_labels
    rows = []
    for title, labels in (("Novel", novel_labels), ("Base", base_labels)):
        selection = EvaluationSelection(classes=[dataset.classes[label] for label in sorted(labels)])
        plan = plan_episodes(dataset, EvaluationProtocol(episodes=arguments.episodes), selection)
        ablation = measure_ablation(network, params, dataset, plan.list_episodes())
        rows.append([title, *(f"{value:.1f}" for value in ablation)])
    print(format_table(["Classes", "Original prototypes", "Another class's", "Zeros", "Relative magnitude"], rows))


if __name__ == "__main__":
    main()
