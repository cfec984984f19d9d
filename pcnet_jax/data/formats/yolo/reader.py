"""Detects the directory layout of a YOLO dataset, and pairs its images with their label files."""

import functools
from collections.abc import Mapping
from pathlib import Path

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.formats import coco_geometry
from pcnet_jax.data.formats.mask_directories import IMAGE_DIRECTORY_NAMES
from pcnet_jax.data.formats.yolo.data_yaml import FILE_NAME, DataYaml, find_data_yaml
from pcnet_jax.data.formats.yolo.label_files import read_annotations
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.runtime.prefetch import parallel_map

# CVAT's YOLO 1.1 export has one such directory for each split.
_CVAT_DIRECTORY_PATTERN = "obj_*_data"


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads Ultralytics' layout: a YAML file, or a directory with `data.yaml` or with `images/` and `labels/`."""
    root = path if path.is_dir() else path.parent
    image_root = discovery.find_subdirectory(root, IMAGE_DIRECTORY_NAMES)
    label_root = discovery.find_subdirectory(root, ("labels", "label"), {".txt"})
    if not (path.is_file() or (image_root and label_root) or (root / FILE_NAME).is_file()):
        return None
    data_yaml = find_data_yaml(path)
    has_split_paths = data_yaml is not None and data_yaml.file.parent == root and data_yaml.lists_splits

    pairing = None
    if path.is_dir() and image_root and label_root:
        image_directory = discovery.get_split_directory(image_root, options.split)
        if image_directory.is_dir() or not has_split_paths:
            pairing = _pair_directories(image_directory, discovery.get_split_directory(label_root, options.split))
    if pairing is None and data_yaml and has_split_paths:
        pairing = data_yaml.pair_files(options.split)
    if pairing is None:
        return None

    nearby_class_list = "" if path.is_file() else class_names.find_class_list(root, label_root or root)
    classes = _resolve_classes(options.classes or nearby_class_list, data_yaml)
    return _build_dataset(root, pairing, classes, is_pose=data_yaml is not None and data_yaml.is_pose)


def read_side_by_side(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads `a.txt` beside `a.jpg`, the layout of Darknet, LabelImg and CVAT's YOLO 1.1."""
    cvat_directories = sorted(path.glob(_CVAT_DIRECTORY_PATTERN))
    is_cvat = bool(cvat_directories) or path.match(_CVAT_DIRECTORY_PATTERN)
    if cvat_directories:
        directories = [directory for directory in cvat_directories if _is_cvat_split(directory, options.split)]
    else:
        directories = [discovery.get_split_directory(path, options.split)]
    image_files = [file for directory in directories for file in discovery.list_files(directory, recurse=is_cvat)]
    image_by_name = discovery.index_paths(image_files, functools.partial(discovery.get_relative_stem, path))
    pairing = discovery.pair_by_function(image_by_name, lambda image_file: image_file.with_suffix(".txt"))
    if not pairing.pairs:
        return None
    parent_directories = [path.parent] if is_cvat else []
    class_list = options.classes or class_names.find_class_list(path, *directories, *parent_directories)
    dataset = _build_dataset(path, pairing, _resolve_classes(class_list, None), is_pose=False)
    return dataset.mark_empty_as_unannotated() if is_cvat else dataset


def _is_cvat_split(directory: Path, split: str) -> bool:
    return not split or discovery.is_split(directory.name.removeprefix("obj_").removesuffix("_data"), split)


def _pair_directories(image_directory: Path, label_directory: Path) -> discovery.Pairing:
    label_files = [file for file in discovery.list_files(label_directory, {".txt"}) if file.name != "classes.txt"]
    image_files = discovery.list_files(image_directory)
    return discovery.pair_files(
        discovery.index_paths(image_files, functools.partial(discovery.get_relative_stem, image_directory)),
        discovery.index_paths(label_files, functools.partial(discovery.get_relative_stem, label_directory)),
    )


def _resolve_classes(class_list: str | Mapping[int, str], data_yaml: DataYaml | None) -> Mapping[int, str]:
    """Returns the class name of each label from `class_list`, or else from `data_yaml`. The result may be empty."""
    if not isinstance(class_list, str):
        return class_list
    if not class_list:
        return data_yaml.parse_classes() if data_yaml else {}
    lines = class_names.read_class_list_lines(class_list)
    name_by_index = class_names.parse_numbered_lines(lines)
    # A line's position is its class index. A leading number that contradicts it is part of the name, as in "2 euro",
    # unless every line has a colon.
    if not name_by_index or not (list(name_by_index) == list(range(len(lines))) or all(":" in line for line in lines)):
        name_by_index = dict(enumerate(lines))
    return {index + 1: name for index, name in name_by_index.items()}


def _build_dataset(root: Path, pairing: discovery.Pairing, classes: Mapping[int, str], is_pose: bool) -> Dataset:
    def read_sample(name: str) -> Sample:
        image_file, label_file = pairing.pairs[name]
        image_shape = images.read_image_shape(image_file)
        annotations = read_annotations(label_file, image_shape, is_pose)
        return coco_geometry.build_sample(name, annotations, image_shape, image_file, label_file)

    samples = parallel_map(read_sample, pairing.pairs)
    used_labels = sorted({label for sample in samples for label in sample.class_areas})
    unnamed_indices = [label - 1 for label in used_labels if label not in classes]
    if classes and unnamed_indices:
        raise PcnetError(
            f"{root} uses class indices that the class list lacks: {format_truncated_list(unnamed_indices)}; add them."
        )
    return Dataset(
        name=root.name,
        format_name="YOLO",
        mask_description="class n is label n + 1; smaller instances are in front",
        classes=classes or {label: str(label - 1) for label in used_labels},
        samples=samples,
        problems=pairing.problems,
    )
