"""Overlapping instances are unchanged after they are written and read again."""

import json
import operator

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from pcnet_jax.data.formats import coco, instance_files, labelme
from pcnet_jax.data.formats.instance_files import ImageInstances
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from tests.helpers.annotation_files import make_exif
from tests.helpers.common import make_noise_image, save_image
from tests.helpers.instances import CLASSES, describe_instances, generate_instances


def read_instances(path):
    dataset = load_dataset(path)
    return dataset.read_instances(dataset.samples[0])[0]


@pytest.mark.parametrize("seed", range(30))
def test_instances_round_trip_through_coco_labelme_and_instance_files(tmp_path, seed):
    instances, shape = generate_instances(seed)
    image, expected = ImageInstances(instances, shape, False), describe_instances(instances)
    save_image(tmp_path / "a.png", make_noise_image(0, shape))
    files.write_json(tmp_path / "coco.json", coco.build_document([coco.CocoImage("a.png", shape, instances)], CLASSES))
    files.write_json(tmp_path / "a.json", labelme.build_document(instances, shape, "a.png"))
    stored = instance_files.from_document(json.loads(json.dumps(instance_files.to_document(image))), CLASSES).instances
    from_coco = read_instances(tmp_path / "coco.json")
    for actual in (from_coco, read_instances(tmp_path / "a.json"), stored):
        assert describe_instances(actual) == expected
    get_properties = operator.attrgetter("id", "score", "box", "area")
    for actual in (from_coco, stored):
        assert set(map(get_properties, actual)) == set(map(get_properties, instances))
    for annotation, instance in zip(files.read_json(tmp_path / "coco.json")["annotations"], instances, strict=True):
        np.testing.assert_array_equal(coco_mask.decode(annotation["segmentation"]), instance.mask)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_instances_drawn_on_the_stored_pixels_follow_the_exif_orientation(tmp_path, orientation):
    instances, shape = generate_instances(4)
    exif = make_exif(orientation)
    save_image(tmp_path / "a.jpg", make_noise_image(0, shape), exif=exif)
    files.write_json(tmp_path / "a.json", labelme.build_document(instances, shape, "a.jpg"))
    for actual, instance in zip(read_instances(tmp_path / "a.json"), instances, strict=True):
        with Image.open(save_image(tmp_path / "mask.png", instance.mask, exif=exif)) as mask:
            np.testing.assert_array_equal(actual.mask, ImageOps.exif_transpose(mask))
