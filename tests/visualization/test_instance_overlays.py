"""Outlines, captions and legends of instance overlays."""

import numpy as np
import pytest

from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, assign_instance_ids
from pcnet_jax.visualization import overlays


@pytest.mark.parametrize("shape", [(300, 400), (4200, 300)])
def test_overlay_highlights_tiny_object_without_occluding_objects(shape):
    image, mask = np.full((*shape, 3), 90, np.uint8), np.zeros(shape, np.uint8)
    mask[1:9, 1:9] = mask[201, 101] = 1
    instances = assign_instance_ids(components.find_instances(mask, {1: "part"}))
    overlay = np.array(overlays.draw_instances(image, mask, instances, {}, False)).astype(int)
    downscale = 2 if shape[0] > 4096 else 1
    assert np.abs(overlay[4 // downscale, 4 // downscale] - 90).max() < 40
    assert overlay[201 // downscale, 101 // downscale + 2].tolist() == [255, 48, 48]
    assert (overlay.max(axis=-1) == 0).any()


def draw_touching_squares(name, colors):
    """Returns the overlay of two instances that meet at x = 400, on gray."""
    mask = np.zeros((600, 800), np.uint8)
    mask[200:400, 200:600] = 1
    square = np.ones((200, 200), bool)
    instances = [Instance(Box(200, 200 * i, 200, 200), square, mask.shape, name=name, id=i) for i in (1, 2)]
    return np.array(overlays.draw_instances(np.full((600, 800, 3), 90, np.uint8), mask, instances, colors, True))


def test_overlay_outlines_and_numbers_touching_instances_in_class_color():
    overlay = draw_touching_squares("cell", {1: "#12ab34"})
    is_outline = (overlay[220] == (0x12, 0xAB, 0x34)).all(axis=-1)
    assert np.flatnonzero(is_outline).tolist() == [198, 199, 399, 400, 600, 601]
    first_caption, second_caption = overlay[280:320, 280:320], overlay[280:320, 480:520]
    assert min(first_caption.max(axis=(0, 1))) > 200, "white text"
    assert not np.array_equal(first_caption, second_caption)


@pytest.mark.parametrize("names", [("größer", "grüßer"), ("零件", "螺栓"), ("болт", "винт"), ("볼트", "너트")])
def test_legend_draws_non_ascii_names(names):
    """Missing glyphs would give both names the same boxes, or the same `class 1`."""
    first, second = (draw_touching_squares(name, {})[:20, :100] for name in names)
    assert not np.array_equal(first, second)
