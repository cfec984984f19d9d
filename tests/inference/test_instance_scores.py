"""The scores and the minimum area of the instances in a result."""

import numpy as np
import pytest

from pcnet_jax.inference.result import ClassPrediction
from tests.helpers.common import (
    make_noise_image,
)


def test_postprocess_scores_instances_and_drops_small_components(tiny_segmenter):
    example = np.zeros((100, 100), np.uint8)
    example[:20, :20] = example[50:70, 50:70] = example[90, 90] = 1
    support = tiny_segmenter.encode(make_noise_image(0, (100, 100)), example)
    logits = np.full((100, 100), -9, np.float32)
    logits[10:20, 10:30], logits[50:55, 50:54], logits[80:81, 60:79] = 1, 3, 5
    result = tiny_segmenter.postprocess({1: ClassPrediction(logits, logits, None)}, support, (100, 100))
    assert [(instance.box, instance.area) for instance in result.objects] == [
        ((50, 50, 54, 55), 20),
        ((10, 10, 30, 20), 200),
    ]
    assert [instance.score for instance in result.objects] == pytest.approx([0.9526, 0.7311], abs=1e-4)
    assert result.mask.sum() == 239
    assert support.compute_min_areas((50, 50)) == {1: 5}
