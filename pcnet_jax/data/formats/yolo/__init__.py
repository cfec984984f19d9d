"""Reads and writes YOLO datasets, which have a text file of polygons or boxes for each image.

YOLO's class index n is label n + 1.
"""

from pcnet_jax.data.formats.yolo.data_yaml import YAML_SUFFIXES, YoloImage, build_dataset_files
from pcnet_jax.data.formats.yolo.image_files import encode_image
from pcnet_jax.data.formats.yolo.label_files import encode_labels
from pcnet_jax.data.formats.yolo.reader import read_dataset, read_side_by_side

__all__ = [
    "YAML_SUFFIXES",
    "YoloImage",
    "build_dataset_files",
    "encode_image",
    "encode_labels",
    "read_dataset",
    "read_side_by_side",
]
