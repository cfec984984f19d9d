"""Writes small datasets in each supported annotation format.

The `write_*_rectangles` functions all store the same two 64 × 48 images, each with one rectangle from `RECTANGLES`.
"""

import base64
import json
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.storage import files
from tests.helpers.common import make_disc_mask, make_noise_image, save_image


class Rectangle(NamedTuple):
    class_name: str
    x0: int
    y0: int
    x1: int
    y1: int


RECTANGLES = {"é 1": Rectangle("cat", 8, 4, 24, 20), "b": Rectangle("dog", 32, 16, 56, 40)}
CLASS_NAMES = ["cat", "dog"]
SQUARE_POINTS = [[10, 10], [30, 10], [30, 30], [10, 30]]
SQUARE_ANNOTATION = {"segmentation": [np.ravel(SQUARE_POINTS).tolist()]}
FILL_BOXES = ReadOptions(boxes="fill")
# It is smooth, so that lossy compression changes it little.
SMOOTH_IMAGE = np.asarray(Image.fromarray(make_noise_image(0, (6, 8))).resize((64, 48), Image.Resampling.BICUBIC))


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_rectangle_mask(stem):
    _, x0, y0, x1, y1 = RECTANGLES[stem]
    mask = np.zeros((48, 64), bool)
    mask[y0:y1, x0:x1] = True
    return mask


def get_rectangle_corners(stem, inset=0):
    _, x0, y0, x1, y1 = RECTANGLES[stem]
    return [[x0, y0], [x1 - inset, y0], [x1 - inset, y1 - inset], [x0, y1 - inset]]


def encode_polygon(stem):
    return [np.ravel(get_rectangle_corners(stem)).tolist()]


def encode_compressed_rle(stem):
    counts = coco_mask.encode(np.asfortranarray(make_rectangle_mask(stem), np.uint8))["counts"]
    return {"size": [48, 64], "counts": counts.decode()}


def encode_uncompressed_rle(stem):
    run_ends = np.flatnonzero(np.diff(make_rectangle_mask(stem).T.ravel(), prepend=False, append=True))
    return {"size": [48, 64], "counts": np.diff(run_ends, prepend=0).tolist()}


def write_images(root, image_pattern):
    for stem, rectangle in RECTANGLES.items():
        save_image(root / image_pattern.format(stem=stem, name=rectangle.class_name), make_noise_image(len(stem)))


def write_images_and_masks(root, image_pattern, mask_pattern, value_by_class):
    """The patterns may contain `{stem}` and the class's `{name}`. A mask value is a number or an RGB color."""
    write_images(root, image_pattern)
    for stem, rectangle in RECTANGLES.items():
        mask = np.multiply.outer(make_rectangle_mask(stem), value_by_class[rectangle.class_name]).astype(np.uint8)
        save_image(root / mask_pattern.format(stem=stem, name=rectangle.class_name), mask)


def write_mask_rectangles(root, image_pattern="images/{stem}.JPG", mask_pattern="masks/{stem}.png"):
    write_images_and_masks(root, image_pattern, mask_pattern, {"cat": 1, "dog": 2})
    (root / "classes.txt").write_bytes("\ufeffbackground\r\ncat \r\ndog\r\n\r\n".encode())


def write_coco_rectangles(
    root, encode_segmentation=encode_polygon, first_id=1, file_name="_annotations.coco.json", image_prefix=""
):
    """Returns the document. With `first_id=1`, it has Roboflow's unused category 0."""
    write_images(root, image_prefix + "{stem}.jpg")
    categories = [{"id": 0, "name": "pets"}] if first_id else []
    categories += [{"id": category_id, "name": name} for category_id, name in enumerate(CLASS_NAMES, start=first_id)]
    document = {
        "categories": categories,
        "images": [
            {"id": index, "file_name": f"{stem}.jpg", "height": 48, "width": 64}
            for index, stem in enumerate(RECTANGLES)
        ],
        "annotations": [
            {"image_id": index, "category_id": first_id + index, "segmentation": encode_segmentation(stem)}
            for index, stem in enumerate(RECTANGLES)
        ],
    }
    (root / file_name).parent.mkdir(exist_ok=True)
    (root / file_name).write_text(json.dumps(document), encoding="utf-16" if first_id == 0 else "utf-8-sig")
    return document


def write_labelme_rectangles(root, embed_images=False):
    write_images(root, "{stem}.jpg")
    for stem, rectangle in RECTANGLES.items():
        image_file = root / f"{stem}.jpg"
        document = {
            "shapes": [{"label": rectangle.class_name, "points": get_rectangle_corners(stem, inset=1)}],
            "imagePath": f"..\\old\\{stem}.jpg",
            "imageData": base64.b64encode(image_file.read_bytes()).decode() if embed_images else None,
        }
        (root / f"{stem}.json").write_text(json.dumps(document))
        if embed_images:
            image_file.unlink()


def write_yolo_rectangles(root):
    write_images(root, "images/train/{stem}.jpg")
    (root / "labels" / "train").mkdir(parents=True)
    (root / "data.yaml").write_text("names:\n  0: cat\n  1: dog\n")
    for index, stem in enumerate(RECTANGLES):
        coordinates = " ".join(map(str, np.ravel(np.divide(get_rectangle_corners(stem), (64, 48)))))
        (root / "labels" / "train" / f"{stem}.txt").write_bytes(f"{index} {coordinates}\r\n\r\n".encode())


def write_cvat_rectangles(root):
    colours = {"cat": (250, 50, 83), "dog": (9, 9, 9)}
    write_images_and_masks(root, "JPEGImages/{stem}.jpg", "SegmentationClass/{stem}.png", colours)
    (root / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:9,9,9::\n"
    )


def write_voc_rectangles(root):
    """SBD's mask of the dog has a wrong label, and VOC's mask overrides it."""
    write_images_and_masks(root, "JPEGImages/{stem}.jpg", "SegmentationClassAug/{stem}.png", {"cat": 8, "dog": 1})
    save_image(root / "SegmentationClass" / "b.png", make_rectangle_mask("b").astype(np.uint8) * 12)


RECTANGLE_WRITERS = {
    "two directories": write_mask_rectangles,
    "other directory names": lambda root: write_mask_rectangles(
        root, "Image/sub/{stem}.png", "label/sub/{stem}_mask.png"
    ),
    "side by side": lambda root: write_mask_rectangles(root, "{stem}.jpg", "{stem}.png"),
    "side by side with a suffix": lambda root: write_mask_rectangles(root, "{stem}.png", "{stem}_mask.png"),
    "class directories": lambda root: write_images_and_masks(
        root, "{name}/{stem}.jpg", "{name}/{stem}.png", {"cat": 255, "dog": 255}
    ),
    "VOC and SBD": write_voc_rectangles,
    "CVAT": write_cvat_rectangles,
    "Roboflow": write_coco_rectangles,
    "COCO ids from 0": lambda root: write_coco_rectangles(root, first_id=0),
    "COCO compressed RLE": lambda root: write_coco_rectangles(
        root, encode_compressed_rle, file_name="annotations/instances_val2014.json", image_prefix="val2014/"
    ),
    "COCO uncompressed RLE": lambda root: write_coco_rectangles(root, encode_uncompressed_rle, image_prefix="images/"),
    "LabelMe": write_labelme_rectangles,
    "LabelMe embedded": lambda root: write_labelme_rectangles(root, embed_images=True),
    "YOLO": write_yolo_rectangles,
}


def assert_has_rectangles(dataset):
    assert len(dataset.samples) == 2
    assert list(dataset.problems) == []
    for sample in dataset.samples:
        stem = sample.name.rpartition("/")[2]
        (label,) = dataset.find_labels(RECTANGLES[stem].class_name)
        image, labels = sample.read()
        assert image.shape == (48, 64, 3)
        np.testing.assert_array_equal(labels, make_rectangle_mask(stem) * label)
        assert sample.class_areas == {label: make_rectangle_mask(stem).sum()}


def format_cvat_box(class_name, x0, y0, x1, y1, z_order=0):
    return f'<box label="{class_name}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}" z_order="{z_order}"/>'


def write_cvat_xml(directory, image_contents):
    """Writes one image for each string of child elements."""
    elements = []
    for index, content in enumerate(image_contents):
        save_image(directory / "images" / f"{index}.png", make_noise_image(index))
        elements.append(f'<image name="{index}.png" width="64" height="48">{content}</image>')
    (directory / "annotations.xml").write_text(f"<annotations>{''.join(elements)}</annotations>")
    return directory


def write_cvat_masks(directory):
    """Writes three images, of which only the first has foreground."""
    for index in range(3):
        colour = np.uint8([255 if index == 0 else 0, 0, 0])
        save_image(directory / "JPEGImages" / f"{index}.png", make_noise_image(index))
        save_image(directory / "SegmentationClass" / f"{index}.png", make_disc_mask()[..., None] * colour)
    (directory / "labelmap.txt").write_text("background:0,0,0::\ndisc:255,0,0::\n")
    return directory


def write_coco(directory, annotation, image_count=1, category=None):
    """Writes `image_count` images, of which only the first has an annotation."""
    for index in range(image_count):
        save_image(directory / f"{index}.png", make_noise_image(index))
    document = {
        "images": [
            {"id": index, "file_name": f"{index}.png", "height": 48, "width": 64} for index in range(image_count)
        ],
        "categories": [category or {"id": 1, "name": "disc"}],
        "annotations": [{"image_id": 0, "category_id": 1} | annotation],
    }
    files.write_json(directory / "coco.json", document)
    return directory


def write_coco_squares(directory, corners, square_size, image_size):
    """Writes one image with a square at each top-left (x, y) corner, in alternating classes. Returns the JSON path."""
    save_image(directory / "a.png", np.zeros((image_size, image_size), np.uint8))
    annotations = []
    for index, (x0, y0) in enumerate(corners):
        x1, y1 = x0 + square_size, y0 + square_size
        polygon = [x0, y0, x1, y0, x1, y1, x0, y1]
        annotations.append({"image_id": 1, "category_id": 1 + index % 2, "segmentation": [polygon]})
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": image_size, "width": image_size}],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": annotations,
    }
    files.write_json(directory / "coco.json", document)
    return directory / "coco.json"


def write_darknet(directory, image_count=3):
    """Writes CVAT's YOLO 1.1 layout, in which only the first image has a box."""
    for index in range(image_count):
        save_image(directory / "obj_train_data" / f"{index}.png", make_noise_image(index))
        (directory / "obj_train_data" / f"{index}.txt").write_text("" if index else "0 0.5 0.5 0.25 0.5\n")
    (directory / "obj.names").write_text("disc\n")
    return directory


def write_labelme(path, image_path, points=SQUARE_POINTS, **fields):
    """Writes a LabelMe file with one polygon, but not its image. `fields` override those of the document."""
    document = {"imagePath": image_path, "imageHeight": 48, "imageWidth": 64}
    files.write_json(path, document | {"shapes": [{"label": "disc", "points": points}]} | fields)
