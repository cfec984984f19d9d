"""The YOLO reader."""

import pytest

from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.loading import load_dataset
from tests.helpers.annotation_files import FILL_BOXES, SMOOTH_IMAGE, write_darknet
from tests.helpers.common import save_image


def test_roboflow_and_ultralytics_layouts_are_read(tmp_path):
    for split, line in (("train", "0 0 0 0.5 0 0.5 0.5 0 0.5"), ("valid", "1 0.25 0.25 0.5 0.5")):
        save_image(tmp_path / split / "images" / "a.jpg", SMOOTH_IMAGE)
        (tmp_path / split / "labels").mkdir()
        (tmp_path / split / "labels" / "a.txt").write_text(line)
    (tmp_path / "data.yaml").write_text(
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [a, b]"
    )
    assert [sample.class_areas for sample in load_dataset(tmp_path / "data.yaml").samples] == [{1: 768}, {2: 768}]
    assert [sample.class_areas for sample in load_dataset(tmp_path, ReadOptions(split="val")).samples] == [{2: 768}]
    (tmp_path / "train" / "classes.txt").write_text("1 euro\n2 euro")
    assert load_dataset(tmp_path / "train").classes == {1: "1 euro", 2: "2 euro"}
    (tmp_path / "data.yaml").write_text("val: valid/images\nnames: [a, b]\nkpt_shape: [1, 3]")
    (tmp_path / "valid" / "labels" / "a.txt").write_text("1 0.25 0.25 0.5 0.5 0.3 0.3 1")
    assert load_dataset(tmp_path / "data.yaml").samples[0].prompt_annotations.prompts == [(0, 0, 24, 32)]


@pytest.mark.parametrize("layout", ["cvat", "cvat's image directory", "labelimg"])
def test_label_files_beside_their_images_are_read(tmp_path, layout):
    path = write_darknet(tmp_path, 1) / ("" if layout == "cvat" else "obj_train_data")
    if layout == "labelimg":
        path = path.rename(tmp_path / "boxes")
        (tmp_path / "obj.names").rename(path / "classes.txt")
    dataset = load_dataset(path, FILL_BOXES)
    assert (dataset.classes, dataset.samples[0].class_areas) == ({1: "disc"}, {1: 16 * 24})
