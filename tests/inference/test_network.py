"""The pure functions of `Network`."""

import runpy

import jax
import numpy as np
import pytest

from pcnet_jax import load_network
from pcnet_jax.data.transforms import resize_image, resize_label_map
from tests.helpers.common import ROOT, compute_iou, compute_relative_error, make_shapes_scene


def test_network_matches_segmenter(tiny_segmenter, tiny_export):
    network, params = load_network(tiny_export)
    scenes = [make_shapes_scene(index) for index in (0, 12)]
    images = np.stack([resize_image(image, 64) for image, _ in scenes])
    label_maps = np.stack([resize_label_map(label_map, 64) for _, label_map in scenes])
    query = resize_image(make_shapes_scene(4)[0], 64)

    masks = label_maps[..., None] == np.array([1, 2])
    support = jax.jit(network.encode)(params, images, masks, label_maps != 255)
    probability = jax.nn.sigmoid(jax.jit(network.predict)(params, query, support))
    expected = tiny_segmenter.segment(query, tiny_segmenter.encode(images, label_maps)).probability
    assert compute_relative_error(probability, expected) < 1e-4


@pytest.mark.slow
def test_pure_functions_example_segments_trains_and_exports():
    variables = runpy.run_path(str(ROOT / "examples" / "pure_functions.py"))
    assert compute_iou(variables["predicted_masks"], variables["masks"][2:]) > 0.9
    assert variables["updated_loss"] < variables["initial_loss"]
    assert compute_relative_error(variables["restored_logits"], variables["logits"][0]) < 1e-2
