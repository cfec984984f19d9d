import numpy as np
import pytest

from pcnet_jax.recipes import load_recipe
from pcnet_jax.training.optimization import build_optimizer


@pytest.mark.slow
def test_paper_optimizer_matches_pytorch_sgd():
    torch = pytest.importorskip("torch")
    optimizer = build_optimizer(load_recipe("pcnet_resnet50").optimizer, 100)
    params = {"w": np.float32([1, -200])}
    state = optimizer.init(params)
    reference_params = torch.tensor([1.0, -200], dtype=torch.float64, requires_grad=True)
    reference_optimizer = torch.optim.SGD([reference_params], lr=0.001, momentum=0.9, weight_decay=0.0001)
    for gradient in np.random.default_rng(0).standard_normal((20, 2)):
        updates, state = optimizer.update({"w": np.float32(gradient)}, state, params)
        params = {"w": params["w"] + updates["w"]}
        reference_params.grad = torch.tensor(gradient)
        reference_optimizer.step()
    np.testing.assert_allclose(params["w"], reference_params.detach(), rtol=1e-6)
