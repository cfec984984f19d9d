"""A training-free baseline: a class-balanced ridge classifier on the support set's L2-normalized DINOv2 tokens.

It is scored on the same episodes as `pcnet evaluate`, so the scores are comparable:

    python -m tools.ridge_baseline --data=cabin --fold=0
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcnet_jax import Segmenter
from pcnet_jax.cli import options
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.episode_plan import EvaluationSelection, plan_episodes
from pcnet_jax.evaluation.episodic import evaluate_episodes
from pcnet_jax.evaluation.protocols import EvaluationProtocol
from pcnet_jax.models.base import FewShotModel, Prediction, Shots
from pcnet_jax.models.ops.activations import l2_normalize

_RIDGE_PENALTY = 0.01
_PATCH_SIZE = 14


class _RidgeShot(NamedTuple):
    """One support image's tokens, and the fraction of each token's patch that is foreground and that is valid."""

    tokens: Float[Array, "n c+1"]
    foreground: Float[Array, " n"]
    valid: Float[Array, " n"]


def _to_tokens(feature_map: Float[Array, "h w c"]) -> Float[Array, "h*w c+1"]:
    """Returns the L2-normalized tokens, with a constant 1 appended for the classifier's bias."""
    tokens = l2_normalize(feature_map).reshape(-1, feature_map.shape[-1])
    return jnp.pad(tokens, ((0, 0), (0, 1)), constant_values=1)


class RidgeClassifier(FewShotModel):
    """Fits a weighted ridge regression with target +1 for foreground tokens and -1 for background tokens."""

    def get_mask_sizes(self, image_size: int) -> tuple[int, ...]:
        return (image_size // _PATCH_SIZE,)

    def encode_shot(self, shots: Shots) -> _RidgeShot:
        return _RidgeShot(_to_tokens(shots.features[-1]), shots.masks[0].ravel(), shots.valid[0].ravel())

    def aggregate(self, encoded: Sequence[_RidgeShot]) -> Float[Array, " c+1"]:
        tokens, foreground, valid = map(jnp.concatenate, zip(*encoded, strict=True))
        background = valid - foreground
        # The foreground and the background each get half of the total weight.
        foreground_weights = foreground / (2 * foreground.sum())
        background_weights = background / (2 * background.sum() + 1e-6)
        gram = (tokens.T * (foreground_weights + background_weights)) @ tokens
        regularized_gram = gram + _RIDGE_PENALTY * jnp.eye(tokens.shape[1])
        return jnp.linalg.solve(regularized_gram, (foreground_weights - background_weights) @ tokens)

    def predict(self, features: Sequence[Array], image: Array, support: Float[Array, " c+1"]) -> Prediction:
        feature_map = features[-1]
        logits = (_to_tokens(feature_map) @ support).reshape(1, *feature_map.shape[:2])
        return Prediction(logits=logits, intermediates={"deep": feature_map[None]})


def build_ridge_segmenter() -> Segmenter:
    """Returns a segmenter with the default model's backbone and image size, and the ridge classifier as its head."""
    default = Segmenter.load(zoom=False, feature_cache_gb=4)
    model = dataclasses.replace(
        default.trained_model, module=RidgeClassifier(), params={}, fingerprint="ridge", trained_classes=()
    )
    return Segmenter.from_model(model, default.feature_extractor, threshold=default.threshold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--shots", type=int, nargs="+", default=[1])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--fold", type=int, nargs="+", default=[])
    parser.add_argument("--classes", type=options.parse_comma_separated, default=[])
    arguments = parser.parse_args()

    dataset, protocol = load_dataset(arguments.data), EvaluationProtocol(episodes=arguments.episodes)
    selection = EvaluationSelection(shots=arguments.shots, folds=arguments.fold, classes=arguments.classes)
    plan = plan_episodes(dataset, protocol, selection)
    segmenter = build_ridge_segmenter()
    for shots in selection.shots:
        result = evaluate_episodes(segmenter, dataset, plan, shots=shots, network_size=protocol.network_size)
        print(f"{shots}-shot: mIoU {result.scores.miou:.1f}{' (synthetic)' if dataset.is_synthetic else ''}")


if __name__ == "__main__":
    main()
