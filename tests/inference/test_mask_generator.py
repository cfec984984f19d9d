"""The conversion of box and point annotations to masks with SAM 2.1."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from pcnet_jax import PromptSegmenter
from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from tests.helpers.common import compute_iou, run_cli, save_image
from tests.helpers.prompt_scene import BLUE_MASK, IMAGE, RED_MASK
from tests.helpers.results import read_class_name_mask, read_csv_rows

pytestmark = pytest.mark.usefixtures("xla_optimizations")


@pytest.fixture(autouse=True)
def shared_sam(sam, monkeypatch):
    """Makes every `PromptSegmenter.load` return the session's small instance."""
    monkeypatch.setattr(PromptSegmenter, "load", lambda *_, **__: sam)


def write_labelme(directory):
    shapes = [
        {"label": "red", "shape_type": "rectangle", "points": [[76, 66], [25, 15]]},
        {"label": "blue", "shape_type": "point", "points": [[120, 80]]},
    ]
    document = {"shapes": shapes, "imagePath": "images/a.png", "imageHeight": 120, "imageWidth": 160}
    (directory / "a.json").write_text(json.dumps(document))


def write_coco(directory):
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 120, "width": 160}],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "blue"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [25, 15, 51, 51], "segmentation": []},
            {"image_id": 1, "category_id": 2, "keypoints": [120, 80, 2, 0, 0, 0]},
        ],
    }
    (directory / "a.json").write_text(json.dumps(document))


def write_yolo(directory):
    (directory / "labels").mkdir()
    (directory / "classes.txt").write_text("red\nblue")
    (directory / "labels" / "a.txt").write_text("0 0.316 0.338 0.319 0.425\n1 0.753 0.671 0.256 0.342 0.9")


def write_voc(directory):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    objects = template.format("red", 26, 16, 77, 67) + template.format("blue", 101, 61, 142, 102)
    (directory / "Annotations").mkdir()
    (directory / "Annotations" / "a.xml").write_text(f"<annotation><filename>old.png</filename>{objects}</annotation>")


def write_cvat(directory):
    (directory / "annotations.xml").write_text(
        '<annotations><image name="a.png" width="160" height="120"><points label="blue" points="120,80"/>'
        '<box label="red" xtl="25" ytl="15" xbr="76" ybr="66"/></image></annotations>'
    )


@pytest.mark.parametrize("write_annotations", [write_labelme, write_coco, write_yolo, write_voc, write_cvat])
def test_boxes_and_points_are_converted_to_cached_masks(tmp_path, monkeypatch, write_annotations):
    save_image(tmp_path / "images" / "a.png", IMAGE)
    write_annotations(tmp_path)
    for _ in range(2):
        dataset = PromptMaskGenerator().generate_masks(load_dataset(tmp_path))
        (sample,), (red_label,), (blue_label,) = (
            dataset.samples,
            dataset.find_labels("red"),
            dataset.find_labels("blue"),
        )
        label_map = sample.read_label_map()
        assert compute_iou(label_map == red_label, RED_MASK) > 0.93
        assert compute_iou(label_map == blue_label, BLUE_MASK) > 0.93
        assert dataset.generated_mask_count == 2
        assert sample.class_areas[red_label] == np.sum(label_map == red_label)
        monkeypatch.setattr(PromptSegmenter, "load", None)  # The second iteration must use the cache.

    (filled,) = PromptMaskGenerator().generate_masks(load_dataset(tmp_path, ReadOptions(boxes="fill"))).samples
    assert filled.read_label_map()[16:65, 26:75].tolist() == np.full((49, 49), red_label).tolist()


def test_boxes_that_ignore_the_exif_orientation_are_aligned(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate by 90° clockwise.
    save_image(tmp_path / "images" / "a.png", IMAGE, exif=exif)
    write_coco(tmp_path)
    (sample,) = PromptMaskGenerator().generate_masks(load_dataset(tmp_path)).samples
    _, label_map = sample.read()
    assert compute_iou(label_map == 1, np.rot90(RED_MASK, -1)) > 0.93


@pytest.mark.slow
def test_commands_generate_masks_and_report_it(tmp_path, tiny_export, capsys):
    support_directory, query_directory = tmp_path / "support", tmp_path / "queries"
    for directory, image in ((support_directory, IMAGE), (query_directory, IMAGE + 1)):
        save_image(directory / "images" / "a.png", image)
        write_labelme(directory)
    options = f"--model={tiny_export}", f"--support={support_directory}"

    assert run_cli("evaluate", *options, f"--data={query_directory}", f"--out={tmp_path}") == 0
    assert "The truth has 2 outlines that SAM 2.1 made" in capsys.readouterr().out
    assert json.loads((tmp_path / "scores.json").read_text())["generated_outlines"] == 2

    assert run_cli("inspect", support_directory, f"--out={tmp_path / 'sheet'}") == 0
    assert "2 boxes and points outlined" in capsys.readouterr().out

    output_directory = tmp_path / "out"
    segment_command = "segment", *options, f"--out={output_directory}", query_directory / "images"
    assert run_cli(*segment_command, "--format=labelme") == 0
    assert capsys.readouterr().err.count("Outlining 2 boxes and points") == 1

    # A correction that has a box and a point is converted too.
    (output_directory / "labelme" / "a.json").write_bytes((support_directory / "a.json").read_bytes())
    assert run_cli(*segment_command) == 0
    assert compute_iou(read_class_name_mask(output_directory, "a") == "red", RED_MASK) > 0.93
    assert [row["source"] for row in read_csv_rows(output_directory)] == ["reviewed"] * 2
