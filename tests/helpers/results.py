"""Reads and checks a results directory as third-party tools would, without the package's readers.

A class-name mask is an (h, w) object array with each pixel's class name, or an empty string for background.
"""

import base64
import collections
import csv
import io
import json

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy import ndimage

from tests.helpers.common import load_image


def read_csv_rows(directory, name="results.csv"):
    return list(csv.DictReader((directory / name).read_text(encoding="utf-8-sig").splitlines()))


def _read_class_list(directory):
    return (directory / "classes.txt").read_text().splitlines()


def get_result_name(path, subdirectory):
    """Returns the name of the result that has the file `path` in `subdirectory`."""
    return path.relative_to(subdirectory).with_suffix("").as_posix()


def read_class_name_mask(directory, result_name):
    class_names = np.array(["", *_read_class_list(directory)[1:]], object)
    return class_names[load_image(directory / "masks" / f"{result_name}.png")]


def rasterize_labelme(path):
    """Returns the class-name mask of a LabelMe file, drawn as LabelMe's converter draws it."""
    document = json.loads(path.read_text())
    class_name_mask = np.full((document["imageHeight"], document["imageWidth"]), "", object)
    for shape in document["shapes"]:
        canvas = Image.new("1", (document["imageWidth"], document["imageHeight"]))
        points = [tuple(point) for point in shape["points"]]
        if shape.get("mask"):  # previous releases wrote bitmap shapes
            bitmap = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
            canvas.paste(1, points[0], bitmap.point(bool, "1"))
        else:
            draw_shape = getattr(ImageDraw.Draw(canvas), shape["shape_type"])
            draw_shape(points, fill=1, outline=1)
        class_name_mask[np.array(canvas)] = shape["label"]
    return class_name_mask


def read_labelme_instances(path):
    """Returns each group's class name and set of (x, y) pixels, by its id."""
    document, instances = json.loads(path.read_text()), {}
    for shape in document["shapes"]:
        canvas = Image.new("1", (document["imageWidth"], document["imageHeight"]))
        ImageDraw.Draw(canvas).polygon([tuple(point) for point in shape["points"]], fill=1, outline=1)
        _, pixels = instances.setdefault(shape["group_id"], (shape["label"], set()))
        pixels.update((x, y) for y, x in np.argwhere(np.array(canvas)).tolist())
    return instances


def _read_coco(directory):
    """Returns the COCO document, and its class names by category id."""
    document = json.loads((directory / "coco.json").read_text())
    return document, {category["id"]: category["name"] for category in document["categories"]}


def rasterize_coco(directory):
    """Returns the resolved path and the class-name mask of each image in coco.json."""
    document, class_names = _read_coco(directory)
    masks = {image["id"]: np.full((image["height"], image["width"]), "", object) for image in document["images"]}
    for annotation in document["annotations"]:
        is_foreground = coco_mask.decode(annotation["segmentation"]) > 0
        masks[annotation["image_id"]][is_foreground] = class_names[annotation["category_id"]]
    return [((directory / image["file_name"]).resolve(), masks[image["id"]]) for image in document["images"]]


def _is_exact_cover(annotated_pixels, class_name_mask):
    """Returns whether the (y, x, class name) triples cover exactly the foreground, each pixel with its class."""
    covered = {(y, x) for y, x, _ in annotated_pixels}
    covered_correctly = {(y, x) for y, x, name in annotated_pixels if class_name_mask[y, x] == name}
    return covered_correctly == covered and np.count_nonzero(class_name_mask != "") == len(covered)


def assert_coco_matches_masks(directory, class_name_masks):
    """Asserts that the images in coco.json correspond one to one to `class_name_masks`. Annotations may overlap."""
    document, class_names = _read_coco(directory)
    pixels_by_image = collections.defaultdict(set)
    for annotation in document["annotations"]:
        pixels = np.argwhere(coco_mask.decode(annotation["segmentation"])).tolist()
        assert len(pixels) == annotation["area"]
        pixels_by_image[annotation["image_id"]] |= {(y, x, class_names[annotation["category_id"]]) for y, x in pixels}

    unmatched_masks = list(class_name_masks)
    for image in document["images"]:
        is_match = [
            mask.shape == (image["height"], image["width"]) and _is_exact_cover(pixels_by_image[image["id"]], mask)
            for mask in unmatched_masks
        ]
        del unmatched_masks[is_match.index(True)]
    assert not unmatched_masks

    table_areas = [int(row["area"]) for row in read_csv_rows(directory, "objects.csv")]
    assert sorted(annotation["area"] for annotation in document["annotations"]) == sorted(table_areas)


def add_labelme_rectangle(path, label, corner=(2, 3), description=""):
    """Adds a 10 × 6 polygon at `corner` (x, y) as LabelMe would save it, and returns the new class-name mask."""
    document = json.loads(path.read_text())
    points = np.add(corner, [[0.0, 0], [9, 0], [9, 5], [0, 5]]).tolist()
    document["shapes"].append({"label": label, "points": points, "shape_type": "polygon", "description": description})
    path.write_text(json.dumps(document, indent=2))
    return rasterize_labelme(path)


def remove_unlisted_components(class_name_mask, object_rows):
    """Removes the components that objects.csv omits, and asserts that they are smaller than all that it lists."""
    mask = class_name_mask.copy()
    is_hand_drawn = all(float(row["score"]) == 1 for row in object_rows)
    for name in set(mask.flat) - {""}:
        areas = [int(row["area"]) for row in object_rows if row["class"] == name]
        # A hand-drawn object may have several small components, and other objects may cover it.
        if np.sum(mask == name) == sum(areas) or (is_hand_drawn and np.sum(mask == name) < sum(areas)):
            continue
        component_ids, _ = ndimage.label(mask == name, np.ones((3, 3)))
        is_small = np.bincount(component_ids.ravel()) < min(areas, default=np.inf)
        mask[(component_ids > 0) & is_small[component_ids]] = ""
        assert np.sum(mask == name) == sum(areas)
    return mask


def _find_result_name(row, result_names):
    """Returns the name of a table row's result, which usually lacks the extension of the `image` column."""
    frame_suffix = f"/{int(row['frame']):06}" if row.get("frame") else ""
    full_name, stem = row["image"] + frame_suffix, row["image"].rpartition(".")[0] + frame_suffix
    return full_name if full_name in result_names else stem


def _assert_results_table_matches_masks(directory, masks):
    class_list, table_areas = _read_class_list(directory), {}
    for row in read_csv_rows(directory):
        key = _find_result_name(row, masks), row["class"]
        assert class_list[int(row["label"])] == row["class"]
        assert key not in table_areas
        table_areas[key] = int(row["area"])
    assert {name for name, _ in table_areas} == masks.keys()
    mask_areas = {
        (name, class_name): np.sum(mask == class_name)
        for name, mask in masks.items()
        for class_name in set(mask.flat) - {""}
    }
    assert {key: area for key, area in table_areas.items() if area} == mask_areas


def assert_outputs_consistent(directory):
    """Asserts that the masks, tables, LabelMe files and coco.json agree, and returns the class-name masks by name."""
    names = [get_result_name(path, directory / "masks") for path in (directory / "masks").rglob("*.png")]
    masks = {name: read_class_name_mask(directory, name) for name in names}
    _assert_results_table_matches_masks(directory, masks)

    object_rows = collections.defaultdict(list)
    for row in read_csv_rows(directory, "objects.csv"):
        object_rows[_find_result_name(row, masks)].append(row)
    assert sum(int(row["count"]) for row in read_csv_rows(directory)) == sum(map(len, object_rows.values()))

    instance_masks = {name: remove_unlisted_components(mask, object_rows[name]) for name, mask in masks.items()}
    for path in (directory / "labelme").rglob("*.json"):
        name = get_result_name(path, directory / "labelme")
        np.testing.assert_array_equal(rasterize_labelme(path), instance_masks[name], name)
    if (directory / "coco.json").exists():
        assert_coco_matches_masks(directory, instance_masks.values())
    return masks
