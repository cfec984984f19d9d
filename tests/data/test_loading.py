"""Format detection and the read options that apply to all formats."""

import numpy as np
import pytest

from pcnet_jax import PcnetError
from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.loading import load_dataset, load_support_dataset
from pcnet_jax.storage import files
from tests.helpers.annotation_files import (
    RECTANGLE_WRITERS,
    SQUARE_ANNOTATION,
    assert_has_rectangles,
    format_cvat_box,
    write_coco,
    write_cvat_masks,
    write_cvat_xml,
    write_darknet,
    write_labelme,
)
from tests.helpers.common import make_disc_mask, make_noise_image, save_image


@pytest.mark.parametrize("layout", RECTANGLE_WRITERS)
def test_every_layout_gives_the_same_labels_despite_system_files(tmp_path, layout):
    RECTANGLE_WRITERS[layout](tmp_path)
    for directory in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        for file_name in (".DS_Store", "._b.jpg", "._b.json", "Thumbs.db"):
            (directory / file_name).write_bytes(b"\0\5\x16")
    assert_has_rectangles(load_dataset(tmp_path))


@pytest.mark.parametrize("layout", ["two directories", "Roboflow", "YOLO"])
def test_image_names_with_decomposed_accents_match_their_labels(tmp_path, layout):
    RECTANGLE_WRITERS[layout](tmp_path)
    (image_file,) = tmp_path.rglob("é 1.[jJ]*")
    image_file.rename(image_file.with_stem("e\u0301 1"))
    assert_has_rectangles(load_dataset(tmp_path))


@pytest.mark.parametrize(
    ("write_export", "dataset_size"),
    [
        (lambda directory: write_cvat_xml(directory, [format_cvat_box("disc", 10, 10, 30, 30), "", ""]), 1),
        (lambda directory: write_coco(directory, SQUARE_ANNOTATION | {"attributes": {}}, 3), 1),
        (lambda directory: write_coco(directory, SQUARE_ANNOTATION, 3), 3),
        (write_darknet, 1),
        (write_cvat_masks, 1),
    ],
)
def test_unannotated_images_are_negatives_only_on_request(tmp_path, write_export, dataset_size):
    write_export(tmp_path)
    assert [len(load(tmp_path).samples) for load in (load_support_dataset, load_dataset)] == [1, dataset_size]
    assert len(load_support_dataset(tmp_path, ReadOptions(unannotated="negative")).samples) == 3


def test_class_list_name_is_case_insensitive_and_empty_lists_are_rejected(tmp_path):
    save_image(tmp_path / "images" / "a.png", make_noise_image(0))
    save_image(tmp_path / "masks" / "a.png", make_disc_mask().astype(np.uint8))
    (tmp_path / "classes.TXT").write_text("background\ndisc\n")
    assert load_dataset(tmp_path).classes == {1: "disc"}
    (tmp_path / "classes.TXT").write_text("\r\n")
    with pytest.raises(PcnetError, match=r"classes\.TXT is empty"):
        load_dataset(tmp_path)
    files.write_bytes(tmp_path / "yolo" / "data.yaml", b"")
    for path in (tmp_path / "yolo", tmp_path / "yolo" / "data.yaml"):
        with pytest.raises(PcnetError, match=r"data\.yaml has no `names`"):
            load_dataset(path)


@pytest.mark.parametrize("value", [None, float("nan")])
def test_error_for_a_missing_coordinate_or_name_has_the_field_name(tmp_path, value):
    write_coco(tmp_path / "segmentation", {"segmentation": [[1, 1, value, 1, 9, 9]]})
    write_coco(tmp_path / "bbox", {"bbox": [1, 1, value, 9]})
    write_coco(tmp_path / "name", SQUARE_ANNOTATION, category={"id": 1})
    write_cvat_xml(tmp_path / "xtl", [format_cvat_box("disc", "nan", 1, 9, 9)])
    save_image(tmp_path / "points" / "a.png", make_noise_image(0))
    write_labelme(tmp_path / "points" / "a.json", "a.png", [[1, 1], [value, 1], [9, 9]])
    for directory in tmp_path.iterdir():
        with pytest.raises(PcnetError, match=f"`{directory.name}`"):
            load_dataset(directory)


def test_label_studio_json_error_names_a_supported_export(tmp_path):
    (tmp_path / "project.json").write_text('[{"data": {"image": "a.jpg"}, "annotations": []}]')
    with pytest.raises(PcnetError, match=r"Label Studio.*COCO"):
        load_dataset(tmp_path)


def test_smaller_cabin_dataset_is_a_prefix_of_a_larger_one():
    smaller, larger = load_dataset("cabin:2"), load_dataset("cabin:3")
    assert (len(smaller.samples), len(larger.samples), larger.is_synthetic) == (2, 3, True)
    assert [sample.content_hash for sample in smaller.samples] == [sample.content_hash for sample in larger.samples[:2]]
