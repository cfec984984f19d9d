import jax
import numpy as np
import pytest
from scipy import special

from pcnet_jax.models import losses, pspnet
from pcnet_jax.models.backbones.features import build_extractor
from pcnet_jax.models.backbones.loading import load_backbone
from tests.helpers import tiny_recipe
from tests.helpers.common import compute_relative_error, make_shapes_scene


@pytest.mark.slow
@pytest.mark.parametrize(("height", "bin_count"), [(6, 3), (13, 6), (2, 3)])
def test_adaptive_pooling_matches_pytorch(height, bin_count):
    torch = pytest.importorskip("torch")
    features = np.random.default_rng(0).standard_normal((1, height, height + 1, 2), np.float32)
    expected = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(features).movedim(-1, 1), bin_count).movedim(1, -1)
    assert compute_relative_error(pspnet.pool_adaptive_average(features, bin_count), expected) < 1e-6


def test_margins_and_cross_entropy_match_a_softmax_with_a_zero_background_logit():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((3, 5, 7), np.float32)
    labels = rng.integers(4, size=(5, 7))
    valid = rng.random((5, 7)) > 0.3
    all_logits = np.concatenate([np.zeros((1, 5, 7)), logits])
    expected_margins = [all_logits[label] - np.delete(all_logits, label, axis=0).max(axis=0) for label in (1, 2, 3)]
    assert compute_relative_error(pspnet.compute_class_margins(logits), expected_margins) < 1e-6

    target = np.float32([(labels == label) & valid for label in (1, 2, 3)])
    log_likelihoods = np.take_along_axis(special.log_softmax(all_logits, axis=0), labels[None], axis=0)[0]
    loss = losses.compute_cross_entropy_loss(logits, target, np.float32(valid))
    assert loss == pytest.approx(-log_likelihoods[valid].mean(), rel=1e-5)


def test_trainable_stages_are_initialized_from_the_backbone():
    backbone_config = tiny_recipe.get_config().backbone
    backbone = load_backbone("resnet50", backbone_config.weights, backbone_config.options.to_dict(), np.float32)
    model = pspnet.PSPNet(labels=(1,), blocks=(1, 1), width=32)
    image, _ = make_shapes_scene(0)
    features = build_extractor(model.get_frozen_backbone(backbone))(image)

    @jax.jit
    def compute_last_stage():
        random_params = model.init(jax.random.key(0), features, image)["params"]
        params = model.init_from_backbone(random_params, backbone.params)
        _, state = model.apply({"params": params}, features, image, capture_intermediates=True)
        return state["intermediates"]["layer4.0"]["__call__"][0][0]

    assert compute_relative_error(compute_last_stage(), build_extractor(backbone)(image)[-1]) < 1e-5
