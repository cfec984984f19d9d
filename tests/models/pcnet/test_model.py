"""Properties that are specific to PCNet. A list of scenes is the query, followed by the shots."""

import jax
import numpy as np
import optax
import pytest

from pcnet_jax.training.few_shot import compute_episode_loss
from tests.helpers.common import compute_relative_error, make_shapes_scene
from tests.helpers.tiny_models import build_tiny_network


@pytest.fixture
def network():
    return build_tiny_network("pcnet")


def test_repeated_and_fully_ignored_shots_do_not_change_prediction(network):
    ignored_scene = (make_shapes_scene(5)[0], np.full((60, 80), 255, np.uint8))
    expected = network.predict([0, 4]).logits
    assert compute_relative_error(network.predict([0, *[4] * 5]).logits, expected) < 1e-4
    assert compute_relative_error(network.predict([0, 4, *[ignored_scene] * 4]).logits, expected) < 1e-4


@pytest.mark.parametrize(("y", "x"), [(0, 0), (1234, 2345), (2999, 3997)])
def test_three_pixel_object_in_twelve_megapixels_reaches_every_stage(network, y, x):
    image, labels = make_shapes_scene(4)[0], np.zeros((3000, 4000), np.uint8)
    labels[y, x : x + 3] = 1
    with_object = network.predict([0, (image, labels)]).intermediates
    without_object = network.predict([0, (image, labels[:9, 9:18])]).intermediates
    for stage in range(3):
        assert with_object[f"pixel_cues_{stage}"].min() > 0
        assert without_object[f"pixel_cues_{stage}"].max() == 0
    assert np.linalg.norm(with_object["prototypes"] - without_object["prototypes"], axis=-1).min() > 0.01


def test_rpd_loss_changes_trained_prediction(network):
    episode = network.make_episode([0, 4])

    def compute_loss(params, distillation_weight):
        _, metrics = compute_episode_loss(network.model, network.architecture, params, network.backbone_params, episode)
        return metrics["bce"] + distillation_weight * metrics["kl"]

    @jax.jit
    def run_sgd_step(params, distillation_weight):
        return optax.tree.add_scale(params, -0.02, jax.grad(compute_loss)(params, distillation_weight))

    def train_and_predict(distillation_weight):
        params = network.params
        for _ in range(5):
            params = run_sgd_step(params, distillation_weight)
        return network.apply(params, episode).logits

    assert compute_relative_error(train_and_predict(0.0), train_and_predict(1.0)) > 1e-3
