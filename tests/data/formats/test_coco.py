"""The COCO reader."""

import json
import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from pcnet_jax import PcnetError
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.annotation_files import (
    FILL_BOXES,
    assert_has_rectangles,
    encode_uncompressed_rle,
    make_rectangle_mask,
    write_coco,
    write_coco_rectangles,
    write_coco_squares,
)
from tests.helpers.common import compute_iou


def load_edited_coco(root, edit):
    document = write_coco_rectangles(root)
    edit(document)
    (root / "_annotations.coco.json").write_text(json.dumps(document))
    return load_dataset(root)


def test_crowds_are_ignored_and_smaller_instances_are_in_front(tmp_path):
    document = write_coco_rectangles(tmp_path)
    document["annotations"] += [
        {"image_id": 0, "category_id": 2, "segmentation": [[0, 0, 40, 0, 40, 30, 0, 30]]},
        {"image_id": 0, "category_id": 2, "segmentation": encode_uncompressed_rle("b"), "iscrowd": 1},
    ]
    (tmp_path / "_annotations.coco.json").write_text(json.dumps(document))
    expected = make_rectangle_mask("b") * IGNORE_INDEX
    expected[:30, :40] = 2
    expected[make_rectangle_mask("é 1")] = 1
    sample = load_dataset(tmp_path).samples[0]
    np.testing.assert_array_equal(sample.read_label_map(), expected)
    assert sample.class_areas == {1: 256, 2: 1200 - 256}


def flatten_polygon(document):
    annotation = document["annotations"][0]
    annotation["segmentation"] = annotation["segmentation"][0]


def use_cvat_brush_mask(document):
    document["annotations"][1].update(segmentation=encode_uncompressed_rle("b"), iscrowd=1, attributes={})


def add_duplicate_category(document):
    document["categories"].append({"id": 9, "name": "Dog"})
    document["annotations"][1]["category_id"] = 9


def add_labelme_eraser(document):
    """Widens the dog by 4 pixels, and erases them again."""
    document["categories"][0]["name"] = "_background_"
    document["annotations"][1]["segmentation"] = [[32, 16, 60, 16, 60, 40, 32, 40]]
    document["annotations"].append({"image_id": 1, "category_id": 0, "segmentation": [[56, 0, 64, 0, 64, 48, 56, 48]]})


@pytest.mark.parametrize("edit", [flatten_polygon, use_cvat_brush_mask, add_duplicate_category, add_labelme_eraser])
def test_variants_of_other_tools_give_the_same_labels(tmp_path, edit):
    assert_has_rectangles(load_edited_coco(tmp_path, edit))


def test_cvat_rotation_attribute_rotates_the_box(tmp_path):
    write_coco(tmp_path, {"bbox": [12, 20, 40, 8], "segmentation": [], "attributes": {"rotation": 60.0}})
    y, x = np.indices((48, 64)) + 0.5 - np.array([24, 32])[:, None, None]
    along, across = x * 0.5 + y * 0.866, y * 0.5 - x * 0.866
    labels = load_dataset(tmp_path, FILL_BOXES).samples[0].read_label_map()
    assert compute_iou(labels > 0, (abs(along) < 20) & (abs(across) < 4)) > 0.9


def test_percent_encoded_name_is_resolved_and_missing_geometry_is_reported(tmp_path):
    def edit_document(document):
        document["images"][0]["file_name"] = "%C3%A9%201.jpg"
        del document["annotations"][1]["segmentation"]

    dataset = load_edited_coco(tmp_path, edit_document)
    assert [sample.image_file.name for sample in dataset.samples] == ["é 1.jpg"]
    assert "without `segmentation`, `bbox` or `keypoints`" in dataset.problems[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document["categories"].append({"id": 1, "name": "cow"}), "cat and cow both have id 1"),
        (lambda document: document["images"][0].update(file_name="day2/b.jpg"), "Both day2/b.jpg and b.jpg"),
        (lambda document: document.update(annotations=[{"image_id": 0, "caption": "a cat"}]), "holds captions"),
    ],
)
def test_ambiguous_or_unsupported_document_is_rejected(tmp_path, edit, message):
    with pytest.raises(PcnetError, match=message):
        load_edited_coco(tmp_path, edit)


@pytest.mark.parametrize("counts", ["0", "zzzz", "é", "5a", ""])
def test_malformed_rle_string_is_rejected(tmp_path, counts):
    path = write_coco_squares(tmp_path, [(0, 0)], 4, 10)
    document = files.read_json(path)
    document["annotations"][0]["segmentation"] = {"size": [10, 10], "counts": counts}
    files.write_json(path, document)
    with pytest.raises(PcnetError, match="not valid COCO JSON"):
        load_dataset(path)


@pytest.mark.parametrize("count", [40, 2000])
def test_cost_per_annotation_is_independent_of_image_size(tmp_path, monkeypatch, count):
    corners = np.random.default_rng(0).integers(0, count - 8, (count, 2)).tolist()
    path, expected = write_coco_squares(tmp_path, corners, 8, count), np.zeros((count, count), np.uint16)
    for index, (x, y) in enumerate(corners):
        expected[y : y + 8, x : x + 8] = 1 + index % 2
    merged_lengths, merge = [], coco_mask.merge
    monkeypatch.setattr(coco_mask, "decode", None)
    monkeypatch.setattr(coco_mask, "merge", lambda rles: merged_lengths.append(len(rles[0]["counts"])) or merge(rles))
    dataset = load_dataset(path)
    np.testing.assert_array_equal(dataset.samples[0].read_label_map(), expected)
    assert dataset.samples[0].class_areas == {1: np.sum(expected == 1), 2: np.sum(expected == 2)}
    assert max(merged_lengths) < 1000, "the union of thousands of masks is never built"
    tracemalloc.start()
    masks = [instance.cropped_mask for instance in dataset.read_instances(dataset.samples[0])[0]]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [mask.sum() for mask in masks] == [64] * count
    assert peak_bytes < 3e6
