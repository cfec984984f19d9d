"""Properties that every few-shot model must have. A list of scenes is the query, followed by the shots."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax.training.few_shot import compute_episode_loss
from tests.helpers.common import compute_relative_error
from tests.helpers.tiny_models import build_tiny_network

MODEL_NAMES = ["pcnet", "standardised", "ablated", "similarity", "contrast"]


def run_for_all_models(fast=()):
    """Parametrizes a test's `network` over all models, and marks those that are not in `fast` as slow."""
    cases = [pytest.param(name, marks=() if name in fast else pytest.mark.slow) for name in MODEL_NAMES]
    return pytest.mark.parametrize("network", cases, indirect=True)


@pytest.fixture
def network(request):
    return build_tiny_network(request.param)


@run_for_all_models(fast=["pcnet", "contrast"])
def test_prediction_is_invariant_to_shot_order(network):
    original, permuted = network.predict([0, 4, 8, 12, 3, 1]), network.predict([0, 1, 12, 4, 3, 8])
    assert compute_relative_error(original.logits, permuted.logits) < 1e-3


@run_for_all_models(fast=["pcnet"])
def test_separately_encoded_and_padded_shots_equal_jointly_encoded_shots(network):
    def predict_with_separate_shots(model, shots, features, image):
        encoded = [model.encode_shot(jax.tree.map(operator.itemgetter(slice(i, i + 1)), shots)) for i in range(2)]
        padding = [jax.tree.map(jnp.zeros_like, encoded[0])] * 3
        return model.predict(features, image, model.aggregate(encoded + padding)).logits

    @jax.jit
    def compute_logits(params, episode):
        inputs = network.build_inputs(episode)
        return network.model.apply({"params": params}, *inputs, method=predict_with_separate_shots)

    scenes = [0, 4, 8]
    actual = compute_logits(network.params, network.make_episode(scenes))
    assert compute_relative_error(actual, network.predict(scenes).logits) < 1e-3


@run_for_all_models(fast=["pcnet", "contrast"])
def test_last_shot_affects_prediction(network):
    original, changed = network.predict([0, 4, 8, 12, 3, 6]), network.predict([0, 4, 8, 12, 3, 9])
    assert compute_relative_error(original.logits, changed.logits) > 3e-3


@run_for_all_models()
def test_batched_episodes_equal_single_episodes(network):
    episode_scenes = [[0, 4, 8, 12, 3, 6], [4, 0, 3, 6, 9, 1]]
    batched = jax.vmap(network.apply, in_axes=(None, 0))(network.params, network.make_batch(episode_scenes))
    expected = [network.predict(scenes).logits for scenes in episode_scenes]
    assert compute_relative_error(batched.logits, expected) < 5e-3


@run_for_all_models(fast=["pcnet"])
def test_multiclass_prediction_equals_single_class_predictions(network):
    scenes, classes = [0, 4, 8, 12, 3, 6], (1, 3)
    expected = np.concatenate([network.predict(scenes, (label,)).logits for label in classes])
    assert compute_relative_error(network.predict(scenes, classes).logits, expected) < 1e-3


@run_for_all_models()
def test_gradient_reaches_every_trainable_parameter_and_no_backbone_parameter(network):
    loss_fn = functools.partial(compute_episode_loss, network.model, network.architecture)
    gradient_fn = jax.jit(jax.grad(loss_fn, (0, 1), has_aux=True))
    (gradients, backbone_gradients), _ = gradient_fn(
        network.params, network.backbone_params, network.make_episode([0, 4])
    )
    zero_or_nonfinite_paths = [
        jax.tree_util.keystr(path)
        for path, gradient in jax.tree.leaves_with_path(gradients)
        if not 0 < np.abs(gradient).max() < np.inf
    ]
    assert zero_or_nonfinite_paths == []
    assert not any(np.any(gradient) for gradient in jax.tree.leaves(backbone_gradients))
