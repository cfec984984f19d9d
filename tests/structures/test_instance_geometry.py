"""Measurements, polygons, run-length encodings and overlaps of instances."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy import ndimage

from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, assign_instance_ids
from tests.helpers.common import (
    make_disc_mask,
)

Y, X = np.indices((420, 420)) - np.array([210.3, 209.8])[:, None, None]


def find_part_instances(mask):
    return assign_instance_ids(components.find_instances(mask.astype(np.uint8), {1: "part"}))


def generate_reference_shapes(angle):
    """Yields rectangles, ellipses and arcs rotated by `angle` radians, each as (mask, area, length, width)."""
    u, v = X * np.cos(angle) + Y * np.sin(angle), Y * np.cos(angle) - X * np.sin(angle)
    radius, polar_angle = np.hypot(u, v), np.arctan2(v, u)
    for length, width in ((120, 40), (60, 60), (300, 200), (300, 12), (200, 4)):
        yield (abs(u) < length / 2) & (abs(v) < width / 2), length * width, length, width
    for length, width in ((40, 40), (160, 70), (380, 380)):
        yield (2 * u / length) ** 2 + (2 * v / width) ** 2 < 1, np.pi * length * width / 4, length, width
    for arc_radius, arc_angle, width in ((100, 3.0, 5), (150, 1.5, 3), (60, 4.5, 9), (120, 2 * np.pi, 6)):
        yield (
            (abs(radius - arc_radius) < width / 2) & (abs(polar_angle) <= arc_angle / 2),
            arc_radius * arc_angle * width,
            arc_radius * arc_angle,
            width,
        )


@pytest.mark.parametrize("degrees", [0, 11, 30, 90, 127])
def test_measurements_are_within_three_percent(degrees):
    for mask, *expected in generate_reference_shapes(np.radians(degrees)):
        (instance,) = find_part_instances(mask)
        assert (instance.area, instance.length, instance.width) == pytest.approx(expected, rel=0.03), expected
        assert instance.centre == pytest.approx(np.argwhere(mask).mean(axis=0)[::-1] + 0.5)


def measure_mask(mask):
    instance = Instance(Box(0, 0, *mask.shape), mask, mask.shape)
    return instance.length, instance.width


@pytest.mark.parametrize("seed", range(12))
def test_ragged_blob_is_measured_by_enclosing_rectangle(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=X.shape), 4 + seed % 5)
    mask = components.find_largest_component((field / field.std() > 0) & (np.hypot(X, Y) < 130)).mask
    angles = np.radians(np.arange(180))
    extents = np.ptp(np.argwhere(mask) @ np.array([np.cos(angles), np.sin(angles)]), axis=0) + 1
    length, width = measure_mask(mask)
    assert width == pytest.approx(extents.min(), rel=0.05)
    assert width <= length <= extents.max() + 1


def test_components_share_one_rectangle_unless_they_are_lines():
    strokes, broken_line = np.zeros((2, 200, 300), bool)
    strokes[5:16, 5:36] = strokes[5:16, 264:295] = True
    assert measure_mask(strokes) == pytest.approx((290, 11), rel=0.01)
    broken_line[10:14, 0:200] = broken_line[40:140, 250:254] = True
    assert measure_mask(broken_line) == pytest.approx((300, 4), rel=0.03)


def test_branched_line_is_measured_along_longest_path():
    mask = np.zeros((300, 300), bool)
    mask[149:152], mask[:, 149:152] = True, True
    assert measure_mask(mask) == pytest.approx((300, 3), rel=0.05)


@pytest.mark.parametrize("seed", range(40))
def test_random_components_round_trip_through_rle_and_polygons(seed):
    rng = np.random.default_rng(seed)
    sigma = seed % 3
    field = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 50, 2)), sigma)
    mask = field > rng.uniform(-0.4, 0.2) / (1 + 3 * sigma)
    instances, canvas = find_part_instances(mask), Image.new("1", mask.shape[::-1])
    assert len(instances) == ndimage.label(mask, np.ones((3, 3)))[1]
    for instance in instances:
        assert 0 < instance.width <= instance.length <= instance.area + 1
        expected = coco_mask.encode(np.asfortranarray(instance.mask, np.uint8))
        assert instance.rle == expected["counts"].decode()
        (points,) = instance.polygons
        ImageDraw.Draw(canvas).polygon(list(map(tuple, points.tolist())), fill=1, outline=1)
        assert len(points) >= 3
    np.testing.assert_array_equal(np.array(canvas), mask)


def test_iou_of_cropped_instances_equals_iou_of_full_masks():
    first, second = make_disc_mask(centre=(20, 20)), make_disc_mask(centre=(26, 30))
    expected = np.sum(first & second) / np.sum(first | second)
    assert components.find_largest_component(first).compute_iou(components.find_largest_component(second)) == expected
