"""The LabelMe reader."""

import base64
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from pcnet_jax import PcnetError
from pcnet_jax.data.formats import labelme
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.annotation_files import make_exif, write_labelme
from tests.helpers.common import compute_iou, make_disc_mask, make_noise_image, save_image


def test_all_shape_types_are_rasterized(tmp_path):
    save_image(tmp_path / "a.png", make_noise_image(0, (100, 200)))
    save_image(tmp_path / "unlabelled.png", make_noise_image(1))
    shapes = [
        ("e", "rectangle", [[39, 39], [10, 10]]),
        ("__ignore__", "rectangle", [[10, 10], [19, 19]]),
        ("_background_", "rectangle", [[30, 30], [39, 39]]),
        ("d", "circle", [[100, 30], [100, 50]]),
        ("c", "line", [[10, 80], [59, 80]]),
        ("b", "linestrip", [[100, 80], [130, 80], [159, 80]]),
        ("a", "point", [[170, 20]]),
    ]
    document = {
        "imagePath": "a.png",
        "shapes": [dict(zip(("label", "shape_type", "points"), shape, strict=True)) for shape in shapes],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    dataset = load_dataset(tmp_path)
    (sample,) = dataset.samples
    assert list(dataset.classes.items()) == list(enumerate("abcde", start=1))
    assert [sample.class_areas[label] for label in (2, 3, 5)] == [600, 500, 700]
    assert compute_iou(sample.read_label_map() == 4, make_disc_mask((100, 200), (30, 100), 20.5)) > 0.97
    assert compute_iou(sample.read_label_map() == 1, make_disc_mask((100, 200), (20, 170), 5.5)) > 0.9
    assert np.sum(sample.read_label_map() == IGNORE_INDEX) == 100
    assert "unlabelled.png has no labels" in dataset.problems[0]


@pytest.mark.parametrize("label_directory", ["images", "labels"])
@pytest.mark.parametrize("has_image_data", [False, True])
def test_copied_file_pairs_with_the_image_of_the_same_stem(tmp_path, label_directory, has_image_data):
    original = save_image(tmp_path / "images" / "a.png", make_noise_image(0))
    save_image(tmp_path / "images" / "a_flip.png", make_noise_image(1))
    image_data = base64.b64encode(original.read_bytes()).decode() if has_image_data else None
    for name in ("a", "a_flip"):
        write_labelme(tmp_path / label_directory / f"{name}.json", "../images/a.png", imageData=image_data)
    np.testing.assert_array_equal(
        [sample.read()[0] for sample in load_dataset(tmp_path / label_directory).samples],
        [make_noise_image(0), make_noise_image(1)],
    )


def test_image_file_takes_precedence_over_stale_image_data(tmp_path):
    image_data = base64.b64encode(save_image(tmp_path / "a.png", make_noise_image(1, (96, 128))).read_bytes()).decode()
    write_labelme(tmp_path / "a.json", "a.png", imageData=image_data)
    save_image(tmp_path / "a.png", make_noise_image(0))
    np.testing.assert_array_equal(load_dataset(tmp_path).samples[0].read()[0], make_noise_image(0))
    (tmp_path / "a.png").unlink()
    with pytest.raises(PcnetError, match="`imageData` of another size"):
        load_dataset(tmp_path).samples[0].read()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_predicted_polygons_stay_upright_after_x_anylabeling_saves_the_stored_size(tmp_path, orientation):
    exif = make_exif(orientation)
    save_image(tmp_path / "a.jpg", make_noise_image(0), exif=exif)
    predicted = {"label": "predicted", "points": [[5, 5], [25, 5], [25, 15], [5, 15]], "group_id": 1}
    drawn = {"label": "drawn", "points": [[30.0, 20], [40, 20], [40, 24], [30, 24]], "group_id": None}

    def read_boxes(document):
        files.write_json(tmp_path / "a.json", document | {"imagePath": "a.jpg", "imageHeight": 48, "imageWidth": 64})
        dataset = load_dataset(tmp_path)
        return [instance.box for instance in dataset.read_instances(dataset.samples[0])[0]]

    resaved = labelme.build_document([], (64, 48), "") | {"checked": True, "shapes": [predicted, drawn]}
    assert read_boxes(resaved) == [(5, 5, 26, 16), *read_boxes({"shapes": [drawn]})]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_mask_shape_added_in_x_anylabeling_is_rotated_with_its_bitmap(tmp_path, orientation):
    exif = make_exif(orientation)
    save_image(tmp_path / "a.jpg", make_noise_image(0), exif=exif)
    bitmap = np.tri(6, 11, dtype=bool)
    bitmap_file = save_image(tmp_path / "bitmap.png", bitmap)
    shape = {
        "label": "wedge",
        "shape_type": "mask",
        "points": [[30, 20], [40, 25]],
        "mask": base64.b64encode(bitmap_file.read_bytes()).decode(),
    }
    write_labelme(tmp_path / "a.json", "a.jpg", shapes=[shape], checked=True, flags={"reviewed": False})

    stored_mask = np.zeros((48, 64), bool)
    stored_mask[20:26, 30:41] = bitmap
    with Image.open(save_image(tmp_path / "expected.png", stored_mask, exif=exif)) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    _, labels = load_dataset(tmp_path / "a.json").samples[0].read()
    np.testing.assert_array_equal(labels, expected)
