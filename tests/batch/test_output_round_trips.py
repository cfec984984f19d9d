"""The files that a batch job writes load as datasets with the same pixels."""

import numpy as np
import pytest
from pycocotools.coco import COCO

from pcnet_jax.batch.reports import tables
from pcnet_jax.data.formats import coco, labelme, yolo
from pcnet_jax.data.io.image_encoding import encode_mask_png
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from pcnet_jax.structures import components
from pcnet_jax.structures.instances import assign_instance_ids
from tests.helpers.common import make_noise_image, save_image
from tests.helpers.instances import CLASSES, generate_instances


@pytest.mark.parametrize("seed", range(6))
def test_holes_and_thin_parts_round_trip_through_coco_labelme_and_png(tmp_path, seed):
    labels, dtype = ([3, 7, 300], np.uint16) if seed % 2 else ([3, 7, 200], np.uint8)
    mask = np.random.default_rng(seed).choice([0, *labels], (23, 31), p=[0.2, 0.6, 0.1, 0.1]).astype(dtype)
    classes = dict(zip(labels, "zyx", strict=True))
    for directory in ("coco", "labelme", "png/images"):
        save_image(tmp_path / directory / "a.jpg", make_noise_image(0, mask.shape))
    instances = assign_instance_ids(components.find_instances(mask, classes))
    coco_path = tmp_path / "coco" / "c.json"
    files.write_json(coco_path, coco.build_document([coco.CocoImage("a.jpg", mask.shape, instances)], classes))
    files.write_json(tmp_path / "labelme" / "a.json", labelme.build_document(instances, mask.shape, "a.jpg"))
    files.write_bytes(tmp_path / "png" / "masks" / "a.png", encode_mask_png(mask))

    for format_name in ("coco", "labelme", "png"):
        files.write_bytes(tmp_path / format_name / "classes.txt", tables.encode_class_list(classes))
        dataset = load_dataset(tmp_path / format_name)
        np.testing.assert_array_equal(dataset.samples[0].read()[1], mask, format_name)
        assert [dataset.classes[label] for label in labels] == list("zyx")
    reference = COCO(coco_path)
    reference_mask = sum(
        reference.annToMask(annotation).astype(int) * annotation["category_id"]
        for annotation in reference.anns.values()
    )
    np.testing.assert_array_equal(reference_mask, mask)


@pytest.mark.parametrize("seed", range(20))
def test_instances_round_trip_through_yolo(tmp_path, seed):
    instances, image_shape = generate_instances(seed)
    save_image(tmp_path / "images" / "a.png", make_noise_image(0, image_shape))
    files.write_bytes(tmp_path / "labels" / "a.txt", yolo.encode_labels(instances, CLASSES))
    loaded_instances = sorted(load_dataset(tmp_path).samples[0].read_instances(), key=lambda instance: instance.id)
    for actual, expected in zip(loaded_instances, instances, strict=True):
        assert actual.label == expected.label
        np.testing.assert_array_equal(actual.mask, expected.mask)
