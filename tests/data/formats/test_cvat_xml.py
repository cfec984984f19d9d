"""The reader for CVAT XML."""

import json

import numpy as np
import pytest

from pcnet_jax.data.loading import load_dataset, load_support_dataset
from tests.helpers.annotation_files import FILL_BOXES, SMOOTH_IMAGE, format_cvat_box, write_cvat_xml
from tests.helpers.common import compute_iou, save_image


def test_image_with_only_a_tag_is_a_negative(tmp_path):
    write_cvat_xml(tmp_path, [format_cvat_box("disc", 10, 10, 30, 30), '<tag label="good"/>', ""])
    assert [sample.name for sample in load_support_dataset(tmp_path).samples] == ["0", "1"]


@pytest.mark.parametrize(("plate_z_order", "bolt_area"), [(0, 25), (1, 0)])
def test_at_equal_z_order_the_smaller_shape_is_in_front(tmp_path, plate_z_order, bolt_area):
    write_cvat_xml(
        tmp_path, [format_cvat_box("bolt", 20, 20, 24, 24) + format_cvat_box("plate", 5, 5, 44, 44, plate_z_order)]
    )
    (sample,) = load_dataset(tmp_path, FILL_BOXES).samples
    assert sample.class_areas.get(1, 0) == bolt_area
    assert sorted(instance.area for instance in sample.read_instances()) == [25, 1600]


def test_ellipses_and_small_shapes_match_between_cvat_and_x_anylabeling(tmp_path):
    save_image(tmp_path / "cvat" / "images" / "a b.jpg", SMOOTH_IMAGE)
    (tmp_path / "cvat" / "annotations.xml").write_text(
        '<annotations><image name="a b.jpg" width="64" height="48"><tag label="day"/>'
        '<mask label="dot" rle="1, 2, 3" left="30" top="20" width="3" height="2" z_order="1"/>'
        '<ellipse label="egg" cx="30" cy="22" rx="10" ry="20" rotation="90"/></image></annotations>'
    )
    save_image(tmp_path / "x" / "a.jpg", SMOOTH_IMAGE)
    shape_values = [
        ("egg", "ellipse", [[10, 12], [50, 32]]),
        ("dot", "quadrilateral", [[31, 20], [32, 20], [32, 20], [31, 20]]),
    ]
    shapes = [dict(zip(("label", "shape_type", "points"), values, strict=True)) for values in shape_values]
    (tmp_path / "x" / "a.json").write_text(json.dumps({"shapes": shapes}))
    y, x = np.indices((48, 64))
    for name in ("cvat", "x"):
        labels = load_dataset(tmp_path / name).samples[0].read_label_map()
        assert np.argwhere(labels == 1).tolist() == [[20, 31], [20, 32]]
        assert compute_iou(labels > 0, ((x - 29.5) / 20.5) ** 2 + ((y - 21.5) / 10.5) ** 2 <= 1) > 0.93
