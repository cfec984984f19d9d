"""Reads and writes Ultralytics' `data.yaml`, which lists a dataset's class names and the images of each split."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import yaml

from pcnet_jax.data import class_names, discovery
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files

FILE_NAME = "data.yaml"
YAML_SUFFIXES = frozenset({".yaml", ".yml"})
_SPLIT_KEYS = ("train", "val", "test")
_YAML_NULLS = ("null", "~")
_VALIDATION_FRACTION = 0.2


class YoloImage(NamedTuple):
    """One exported image. `path` is relative to `data.yaml`. Images with equal `group_hash` get the same split."""

    path: str
    group_hash: str


def build_dataset_files(yolo_images: Sequence[YoloImage], classes: Mapping[int, str]) -> dict[str, bytes]:
    """Returns the content of `data.yaml`, `train.txt` and `val.txt`, by file name.

    The fifth of the groups with the lowest hashes is the validation split. A single group is in both splits.
    """
    group_hashes = sorted({image.group_hash for image in yolo_images})
    validation_hashes = set(group_hashes[: max(1, round(_VALIDATION_FRACTION * len(group_hashes)))])
    validation_paths = [image.path for image in yolo_images if image.group_hash in validation_hashes]
    training_paths = [image.path for image in yolo_images if image.group_hash not in validation_hashes]
    names = dict(enumerate(classes[label] for label in sorted(classes)))
    document = {"train": "train.txt", "val": "val.txt", "names": names}
    return {
        FILE_NAME: yaml.safe_dump(document, allow_unicode=True, sort_keys=False).encode(),
        "train.txt": "".join(f"./{path}\n" for path in training_paths or validation_paths).encode(),
        "val.txt": "".join(f"./{path}\n" for path in validation_paths).encode(),
    }


@dataclasses.dataclass(frozen=True)
class DataYaml:
    """A parsed `data.yaml`. All scalars in `document` are strings."""

    file: Path
    document: dict[str, Any]

    @property
    def lists_splits(self) -> bool:
        return any(map(self.document.get, _SPLIT_KEYS))

    @property
    def is_pose(self) -> bool:
        return "kpt_shape" in self.document

    def parse_classes(self) -> dict[int, str]:
        """Returns the class name of each label."""
        names = self.document["names"]
        with files.wrap_parse_errors(self.file, "YOLO YAML"):
            indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(index) + 1: class_names.parse_name(name) for index, name in indexed_names}

    def pair_files(self, split: str) -> discovery.Pairing:
        """Pairs the images of `split`, or of all splits if it is empty, with their label files."""
        image_files, problems = self._list_images(split)
        root = Path(os.path.commonpath([image_file.parent for image_file in image_files] or [self.file]))
        image_by_name = discovery.index_paths(image_files, functools.partial(discovery.get_relative_stem, root))
        pairing = discovery.pair_by_function(image_by_name, _get_label_file)
        return discovery.Pairing(pairing.pairs, problems + pairing.problems)

    def _resolve_entry(self, entry: str) -> Path | None:
        """Resolves a split's path as Ultralytics does, or else by its last parts, since `path` is often stale."""
        parts = PureWindowsPath(entry).parts
        candidates = [self.file.parent / str(self.document.get("path", "")) / entry]
        candidates += [self.file.parent.joinpath(*parts[index:]) for index, part in enumerate(parts) if part != ".."]
        return next((Path(os.path.abspath(path)) for path in candidates if path.exists()), None)

    def _list_split_entries(self, split: str) -> list[str]:
        """Lists the paths under the split's keys. Each names a directory of images, or a text file that lists them."""
        keys = [key for key in _SPLIT_KEYS if self.document.get(key) and (not split or discovery.is_split(key, split))]
        if not keys:
            raise PcnetError(f"{self.file} lists no {split or 'train or val'} images.")
        entries = (entry for key in keys for entry in np.ravel(self.document[key]).tolist())
        return [str(entry) for entry in entries if entry not in _YAML_NULLS]

    def _list_images(self, split: str) -> tuple[list[Path], list[str]]:
        """Returns the split's distinct image files, and a message for each path that does not exist."""
        image_files, problems = [], []
        for entry in self._list_split_entries(split):
            path = self._resolve_entry(entry)
            if path is None:  # This is no error, because Roboflow lists a test split even if there is none.
                problems.append(f"{self.file} lists {entry}, which was not found")
            elif path.is_dir():
                image_files += discovery.list_files(path)
            else:
                directories = [path.parent, self.file.parent, Path(self.file.anchor)]
                for line in discovery.read_nonblank_lines(path):
                    if image_file := discovery.find_referenced_image(line, directories):
                        image_files.append(Path(os.path.abspath(image_file)))
                    else:
                        problems.append(f"{line} is listed in {path} but was not found")
        return list(dict.fromkeys(image_files)), problems


def _get_label_file(image_file: Path) -> Path:
    """Replaces the last `images` directory of the path with `labels`, as Ultralytics does."""
    head, separator, tail = image_file.as_posix().rpartition("/images/")
    return Path(f"{head}/labels/{tail}" if separator else tail).with_suffix(".txt")


def find_data_yaml(path: Path) -> DataYaml | None:
    """Parses the YAML file at `path`, or the first with `names` in that directory or its parent."""
    # Roboflow puts data.yaml above its train, valid and test directories.
    nearby_files = [*discovery.list_files(path, YAML_SUFFIXES, recurse=False), *path.parent.glob(FILE_NAME)]
    for file in [path] if path.is_file() else nearby_files:
        try:
            # BaseLoader parses every scalar as a string, so that a class called `no` does not become False.
            document = yaml.load(file.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise PcnetError(f"{file} is not valid YAML ({' '.join(str(error).split())}); correct it.") from error
        if isinstance(document, dict) and isinstance(document.get("names"), list | dict):
            return DataYaml(file, document)
        if file.name == FILE_NAME or file == path:
            raise PcnetError(f"{file} has no `names`; list the classes under that key, or remove the file.")
    return None
