"""Reads and writes COCO JSON. The reader accepts the variants of COCO, CVAT, LabelMe and Roboflow."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.formats import coco_geometry, shapes
from pcnet_jax.data.formats.coco_geometry import RasterizedAnnotation
from pcnet_jax.data.formats.shapes import ImageShape
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import files
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance
from pcnet_jax.structures.label_maps import IGNORE_INDEX

_FORMAT_NAME = "COCO JSON"
_UNSUPPORTED_TASK_BY_KEY = {"caption": "captions", "segments_info": "panoptic segments"}
_UNSUPPORTED_FILE_PREFIXES = ("captions_", "person_keypoints_", "panoptic_")
_ERASER_CATEGORY = "_background_"
# The `info` of files from `build_document`, in which an image without annotations is a negative and not unannotated.
_PREDICTION_INFO = {"description": "Predicted by pcnet-jax"}


class CocoImage(NamedTuple):
    """One image to write. `path` becomes its `file_name`, and `image_shape` is (height, width)."""

    path: str
    image_shape: ImageShape
    instances: Sequence[Instance]


def build_document(coco_images: Iterable[CocoImage], classes: Mapping[int, str]) -> dict[str, Any]:
    """Returns a COCO document with an RLE annotation for each instance. The labels of `classes` are category ids."""
    image_entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(coco_images, start=1):
        height, width = image.image_shape
        image_entries.append({"id": image_id, "file_name": image.path, "height": height, "width": width})
        for instance in image.instances:
            bounds = instance.bounds
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": instance.label,
                    "segmentation": {"size": [height, width], "counts": instance.rle},
                    "area": instance.area,
                    "bbox": [bounds.left, bounds.top, bounds.width, bounds.height],
                    "iscrowd": 0,
                    "score": instance.score,
                }
            )
    return {
        "info": _PREDICTION_INFO,
        "images": image_entries,
        "annotations": annotations,
        "categories": [{"id": label, "name": name} for label, name in classes.items()],
    }


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads a COCO file, or the only one in a directory or its `annotations/`."""
    documents = {}
    for file in _list_candidate_files(path, options.split):
        document = files.read_json(file)
        if isinstance(document, dict) and "annotations" in document:
            documents[file] = document
        if len(documents) > 1:
            raise PcnetError(f"{path} has several COCO files ({format_truncated_list(documents)}); pass one of them.")
    if not documents:
        return None
    file, document = documents.popitem()
    with files.wrap_parse_errors(file, _FORMAT_NAME):
        return _parse_document(file, document, path.parent.name if path.is_file() else path.name)


def _get_split_name(file: Path) -> str:
    """Returns `val2014` for `instances_val2014.json`."""
    return file.stem.rpartition("_")[2]


def _list_candidate_files(path: Path, split: str) -> list[Path]:
    """Lists the JSON files that may hold the instances of `split`."""
    if path.is_file():
        return [path]
    subdirectories = [child for child in discovery.list_subdirectories(path) if child.name.lower() == "annotations"]
    candidates = [
        file
        for directory in (path, *subdirectories)
        for file in discovery.list_files(directory, {".json"}, recurse=False)
        if split in file.stem or discovery.is_split(_get_split_name(file), split)
    ]
    # If all files are for unsupported tasks, one is still read, so that the error names its task.
    return [file for file in candidates if not file.name.startswith(_UNSUPPORTED_FILE_PREFIXES)] or candidates[:1]


def _find_image_files(file: Path, image_entries: Mapping[str, dict[str, Any]]) -> dict[str, Path]:
    """Returns the path of each listed image that exists, by image id."""
    split = _get_split_name(file)
    subdirectory_names = (split, f"images/{split}", "images", "data", "")
    candidates = (root / name for root in (file.parent, file.parent.parent) for name in subdirectory_names)
    directories = list(filter(Path.is_dir, candidates))
    image_files = {}
    for image_id, entry in image_entries.items():
        if image_file := discovery.find_referenced_image(entry["file_name"], directories):
            image_files[image_id] = image_file
    discovery.collect_unique_images((image_entries[key]["file_name"], path) for key, path in image_files.items())
    return image_files


def _reject_unsupported_task(annotations: Sequence[dict[str, Any]]) -> None:
    for key, task in _UNSUPPORTED_TASK_BY_KEY.items():
        if any(key in annotation for annotation in annotations[:1]):
            raise PcnetError(f"the file holds {task}, not instances; pass the instance annotation file.")


def _parse_categories(document: dict[str, Any]) -> tuple[dict[int, int], dict[int, str]]:
    """Returns the label of each category id, and the class name of each label."""
    used_ids = {int(annotation["category_id"]) for annotation in document["annotations"]}
    name_by_id: dict[int, str] = {}
    for category in document["categories"]:
        if not str(category.get("name") or "").strip():
            raise PcnetError(f"the category with id {category['id']} has no `name`; add one.")
        category_id, name = int(category["id"]), class_names.parse_name(category["name"])
        previous_name = name_by_id.setdefault(category_id, name)
        if previous_name != name:
            raise PcnetError(
                f"the categories {previous_name} and {name} both have id {category_id}; category ids must be unique."
            )
    if unknown_ids := sorted(used_ids - name_by_id.keys()):
        raise ValueError(f"category ids {format_truncated_list(unknown_ids)} are used but not listed in `categories`")

    # Roboflow's category 0 is an unused parent of the others. If category 0 is a real class, labels are ids plus 1.
    offset = int(0 in used_ids and name_by_id[0] != _ERASER_CATEGORY)
    label_by_id = {key: 0 if name == _ERASER_CATEGORY else key + offset for key, name in name_by_id.items()}
    if invalid_ids := [key for key, label in label_by_id.items() if not 0 <= label < IGNORE_INDEX]:
        raise ValueError(f"category ids must be from 0 to {IGNORE_INDEX - 2}, got {format_truncated_list(invalid_ids)}")
    return label_by_id, {label: name_by_id[key] for key, label in label_by_id.items() if label}


def _has_geometry(annotation: dict[str, Any]) -> bool:
    return bool(annotation.get("segmentation") or any(annotation.get("bbox") or annotation.get("keypoints") or ()))


def _is_from_cvat(annotation: dict[str, Any], file: Path) -> bool:
    return "attributes" in annotation or file.stem == "instances_default"


def _parse_box(annotation: dict[str, Any], label: int, image_shape: ImageShape) -> RasterizedAnnotation | None:
    top_left, size_wh = shapes.parse_coordinates(annotation["bbox"], "bbox").reshape(2, 2)
    bottom_right = top_left + size_wh
    corners = np.stack([top_left, bottom_right])
    attributes = annotation.get("attributes")
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    if degrees:
        return coco_geometry.parse_rotated_box(label, shapes.rotate_box(corners, degrees), image_shape)
    height, width = image_shape
    overlaps_image = (bottom_right > np.maximum(top_left, 0)).all() and (top_left < (width, height)).all()
    if not overlaps_image:
        return None
    return coco_geometry.parse_prompt(label, Box.from_points(corners, image_shape), image_shape)


def _parse_geometry(annotation: dict[str, Any], label: int, image_shape: ImageShape) -> RasterizedAnnotation | None:
    """Parses the first of `segmentation`, `bbox` and `keypoints` that the annotation has."""
    segmentation = annotation.get("segmentation")
    if segmentation and segmentation != [[]]:
        return coco_geometry.parse_segmentation(label, segmentation, image_shape)
    if annotation.get("bbox"):
        return _parse_box(annotation, label, image_shape)
    keypoints = shapes.parse_coordinates(annotation["keypoints"], "keypoints").reshape(-1, 3)
    points = [(x, y) for x, y, visibility in keypoints.tolist() if visibility]
    return coco_geometry.parse_prompt(label, shapes.to_point_prompt(points, image_shape), image_shape)


def _parse_annotation(
    annotation: dict[str, Any], label_by_id: Mapping[int, int], image_shape: ImageShape, file: Path
) -> RasterizedAnnotation | None:
    """Returns the rasterized annotation, or None if it covers no pixel."""
    # CVAT sets `iscrowd` on every brush mask, so there it does not mean a crowd.
    is_crowd = int(annotation.get("iscrowd") or 0) and not _is_from_cvat(annotation, file)
    label = IGNORE_INDEX if is_crowd else label_by_id[int(annotation["category_id"])]
    rasterized = _parse_geometry(annotation, label, image_shape)
    score = annotation.get("score")
    if rasterized and isinstance(score, int | float):
        return rasterized._replace(instance=dataclasses.replace(rasterized.instance, score=score))
    return rasterized


def _parse_document(file: Path, document: dict[str, Any], dataset_name: str) -> Dataset:
    all_annotations = document["annotations"]
    _reject_unsupported_task(all_annotations)
    label_by_id, classes = _parse_categories(document)
    annotations_by_image = collections.defaultdict(list)
    for annotation in all_annotations:
        annotations_by_image[str(annotation["image_id"])].append(annotation)
    image_entries = {str(entry["id"]): entry for entry in document["images"]}
    if len(image_entries) < len(document["images"]):
        raise ValueError(f"`images` has {len(document['images'])} entries, but only {len(image_entries)} distinct ids")
    image_files = _find_image_files(file, image_entries)

    unlisted_ids = annotations_by_image.keys() - image_entries
    problems = [f"{file} has annotations for image {image_id}, which it does not list" for image_id in unlisted_ids]
    samples = []
    for image_id, entry in image_entries.items():
        image_file, annotations = image_files.get(image_id), annotations_by_image[image_id]
        if image_file is None:
            problems.append(f"{entry['file_name']} is listed in {file} but was not found")
            continue
        if not all(map(_has_geometry, annotations)):
            problems.append(f"{image_file} has an annotation without `segmentation`, `bbox` or `keypoints` in {file}")
            continue
        image_shape = int(entry["height"]), int(entry["width"])
        images.check_size(*image_shape, f"{entry['file_name']} in {file}")
        parsed = (_parse_annotation(annotation, label_by_id, image_shape, file) for annotation in annotations)
        rasterized = [annotation for annotation in parsed if annotation]
        if empty_count := len(annotations) - len(rasterized):
            problems.append(f"{empty_count} annotations of {image_file} cover no pixel")
        sample_name = discovery.parse_stem(entry["file_name"])
        sample = coco_geometry.build_sample(sample_name, rasterized, image_shape, image_file, file)
        is_unannotated = not annotations and document.get("info") != _PREDICTION_INFO
        samples.append(dataclasses.replace(sample, is_unannotated=True) if is_unannotated else sample)
    return Dataset(
        name=dataset_name,
        format_name=_FORMAT_NAME,
        mask_description="smaller instances are in front; crowd regions are ignored",
        classes=classes,
        samples=samples,
        problems=problems,
        lists_every_image=bool(all_annotations) and _is_from_cvat(all_annotations[0], file),
    )
