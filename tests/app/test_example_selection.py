"""The selection of the support set from the confirmed images."""

import numpy as np

from pcnet_jax.app import example_selection


def test_examples_are_diverse_and_cover_every_class():
    confirmed = {0: {"rare"}, 1: set(), **{index: {"common"} for index in range(2, 12)}}
    outliers = {4: 9.0, 7: -5.0}
    descriptors = {index: np.array([outliers.get(index, 0.0)]) for index in confirmed}
    assert sorted(example_selection.select_diverse_examples(confirmed, descriptors.get, 5)) == [0, 1, 4, 7, 11]
