"""Model Doctor's losses, compared with references that are written as loops."""

import jax
import numpy as np
import pytest

from pcnet_jax.models import treatments
from tests.helpers.reference_losses import (
    compute_reference_associations,
    compute_reference_category_loss,
    compute_reference_superpixel_loss,
)

CLASS_COUNT, CELL_SIZE = 3, 4
differentiate_category_loss = jax.jit(jax.value_and_grad(treatments.compute_category_loss), static_argnums=4)
differentiate_superpixel_loss = jax.jit(jax.value_and_grad(treatments.compute_superpixel_loss), static_argnums=3)


@pytest.mark.parametrize("case", ["mixed", "all correct", "all wrong", "one class never correct", "all ignored"])
def test_category_loss_matches_reference(case):
    rng = np.random.default_rng(0)
    features, labels = rng.standard_normal((2, 5, 7, 6), np.float32), rng.integers(CLASS_COUNT, size=(2, 5, 7))
    random_labels = rng.integers(CLASS_COUNT, size=labels.shape)
    predicted = {
        "all correct": labels,
        "all wrong": (labels + 1) % CLASS_COUNT,
        "one class never correct": random_labels % 2,
    }.get(case, random_labels)
    valid = (rng.random(labels.shape) > 0.2) & (case != "all ignored")

    loss, gradient = differentiate_category_loss(features, labels, predicted, valid, CLASS_COUNT)

    expected = compute_reference_category_loss(
        features.reshape(-1, 6), labels.ravel(), predicted.ravel(), valid.ravel()
    )
    assert loss == pytest.approx(expected, rel=1e-5)
    assert (loss > 0) == (case in ("mixed", "one class never correct"))
    assert np.isfinite(gradient).all()
    # The loss is invariant to a common offset, so neither an offset nor a gradient step can collapse the features.
    offset_loss, _ = differentiate_category_loss(features + 50, labels, predicted, valid, CLASS_COUNT)
    assert offset_loss == pytest.approx(float(loss), abs=1e-3)
    assert np.abs(gradient.sum(axis=(0, 1, 2))).max() < 1e-5


@pytest.mark.parametrize(
    ("shape", "ignored_fraction"), [((12, 16), 0.0), ((13, 18), 0.3), ((13, 18), 1.0), ((1, 1), 0.0)]
)
def test_superpixel_loss_matches_reference(shape, ignored_fraction):
    rng = np.random.default_rng(1)
    logits, labels = 2 * rng.standard_normal((*shape, 9), np.float32), rng.integers(CLASS_COUNT, size=shape)
    valid = rng.random(shape) >= ignored_fraction
    one_hot_labels = np.eye(CLASS_COUNT, dtype=np.float32)[labels]
    loss, gradient = differentiate_superpixel_loss(logits, one_hot_labels, np.float32(valid), CELL_SIZE)
    expected = compute_reference_superpixel_loss(logits, labels, valid, CELL_SIZE)
    assert loss == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert np.isfinite(gradient).all()


def test_pixels_are_assigned_to_most_probable_cell():
    logits = np.random.default_rng(2).standard_normal((13, 18, 9), np.float32)
    associations = compute_reference_associations(logits, CELL_SIZE)
    expected_cells = [max(weights, key=weights.get) for weights in associations.values()]
    assigned = jax.jit(treatments.assign_superpixels, static_argnums=1)(logits, CELL_SIZE)
    assert assigned.ravel().tolist() == [5 * row + column for row, column in expected_cells]
