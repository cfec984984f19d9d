import numpy as np
import pytest

from pcnet_jax.models import treatments
from pcnet_jax.training import step
from tests.helpers.reference_losses import compute_reference_category_loss


def test_category_loss_shares_class_centers_over_the_batch_axes():
    rng = np.random.default_rng(0)
    # The axes are (devices, examples, cells).
    features, valid = rng.standard_normal((1, 4, 6, 5), np.float32), rng.random((1, 4, 6)) > 0.2
    labels, predicted_labels = rng.integers(3, size=(2, 1, 4, 6))
    microbatch = features, labels, predicted_labels, valid

    def loss_fn(scale, _backbone_params, example):
        """The gradient with respect to `scale` is the category loss."""
        return scale * treatments.compute_category_loss(*example, 3, step.BATCH_AXES), {}

    gradient, _ = step.make_gradient_fn(loss_fn)(1.0, None, microbatch)
    all_cells = [array.reshape(24, *array.shape[3:]) for array in microbatch]
    assert gradient == pytest.approx(compute_reference_category_loss(*all_cells), rel=1e-5)
