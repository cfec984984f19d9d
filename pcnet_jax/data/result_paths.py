"""The paths of the files that `pcnet segment` writes, relative to its results directory."""

import os
import re
import urllib.parse
from typing import Literal

ResultFileKind = Literal["mask", "overlay", "labelme", "objects", "thumbnail", "frame", "yolo_image", "yolo_labels"]

# `{}` stands for the result's name.
RESULT_PATH_PATTERNS: dict[ResultFileKind, str] = {
    "mask": "masks/{}.png",
    "overlay": "overlays/{}.jpg",
    "labelme": "labelme/{}.json",
    "objects": ".pcnet-objects/{}.json",
    "thumbnail": "thumbnails/{}.jpg",
    "frame": "frames/{}.jpg",
    "yolo_image": "yolo/images/{}.jpg",
    "yolo_labels": "yolo/labels/{}.txt",
}
RESULT_SUBDIRECTORIES = frozenset(pattern.partition("/")[0] for pattern in RESULT_PATH_PATTERNS.values())
COCO_FILE_NAME = "coco.json"


def to_portable_name(name: str) -> str:
    """Returns a result name that Ultralytics accepts: printable UTF-8, without a directory called `images`."""
    if name.isprintable() and "images" not in name:
        return name
    escaped = "".join(char if char.isprintable() else urllib.parse.quote(os.fsencode(char)) for char in name)
    return re.sub(r"(?<![^/])(images_*)/", r"\1_/", escaped)


def get_result_path(kind: ResultFileKind, name: str) -> str:
    """Returns the relative path of one file of the result `name`."""
    return RESULT_PATH_PATTERNS[kind].format(to_portable_name(name) if kind.startswith("yolo") else name)


def parse_result_name(kind: ResultFileKind, path: str) -> str | None:
    """Returns the name in a relative `path`, or None if the path is outside the subdirectory for `kind`."""
    prefix, suffix = RESULT_PATH_PATTERNS[kind].split("{}")
    return path.removeprefix(prefix).removesuffix(suffix) if path.startswith(prefix) else None
