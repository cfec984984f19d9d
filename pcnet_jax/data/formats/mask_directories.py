"""Reads images with mask files, which are either in two directories or side by side in one."""

import dataclasses
import functools
import re
import unicodedata
from pathlib import Path

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.formats import cvat_masks, mask_images
from pcnet_jax.data.io import images

IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "photos")
MASK_DIRECTORY_NAMES = ("masks", "mask", "labels", "label", "annotations", "ground_truth", "gt", "segmentations")
_MASK_FILE_SUFFIXES = images.SUFFIXES | {".mat"}
_MASK_STEM_SUFFIX = re.compile(r"[_.\- ](cp_masks|masks?|labels?|seg|segmentation|gt)$", re.IGNORECASE)


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads a directory with subdirectories such as `images/` and `masks/`."""
    image_root = discovery.find_subdirectory(path, IMAGE_DIRECTORY_NAMES)
    mask_root = discovery.find_subdirectory(path, MASK_DIRECTORY_NAMES)
    if not image_root or not mask_root:
        return None
    pairing = pair_directories(
        discovery.get_split_directory(image_root, options.split),
        discovery.get_split_directory(mask_root, options.split),
    )
    return read_pairing(path, "images and masks in two directories", pairing, options, mask_root)


def read_side_by_side(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads a directory in which each mask is beside its image. Images in subdirectories are reported as skipped."""
    directory = discovery.get_split_directory(path, options.split)
    pairing = pair_side_by_side(directory)
    if not pairing.pairs:
        return None
    for subdirectory in discovery.list_subdirectories(directory):
        if image_count := len(discovery.list_files(subdirectory)):
            pairing.problems.append(f"{image_count} images under {subdirectory}, since its parent has image-mask pairs")
    return read_pairing(path, "images beside their masks", pairing, options, directory)


def pair_directories(image_directory: Path, mask_directory: Path) -> discovery.Pairing:
    """Pairs files by relative path. The mask of `a.jpg` may be named like `a.png`, `a_mask.png` or `a.jpg.png`."""
    get_image_name = functools.partial(discovery.get_relative_stem, image_directory)
    image_files = discovery.index_paths(discovery.list_files(image_directory), get_image_name)

    def get_sample_name(mask_file: Path) -> str:
        stem = discovery.get_relative_stem(mask_directory, mask_file)
        candidates = (stem, _MASK_STEM_SUFFIX.sub("", stem), stem.rpartition(".")[0])
        return next((name for name in candidates if name in image_files), stem)

    mask_files = discovery.index_paths(discovery.list_files(mask_directory, _MASK_FILE_SUFFIXES), get_sample_name)
    return discovery.pair_files(image_files, mask_files)


def _get_stem(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)


def _get_stem_without_mask_suffix(path: Path) -> str:
    return _MASK_STEM_SUFFIX.sub("", _get_stem(path))


def pair_side_by_side(directory: Path) -> discovery.Pairing:
    """Pairs `a_mask.png` with any image `a.*`, or else `a.png` with `a.jpg`, without searching subdirectories."""
    paths = discovery.list_files(directory, recurse=False)
    mask_paths = {path for path in paths if _MASK_STEM_SUFFIX.search(path.stem)}
    jpeg_stems = {_get_stem(path) for path in paths if path.suffix.lower() in (".jpg", ".jpeg")}
    unpaired_stems = jpeg_stems - set(map(_get_stem_without_mask_suffix, mask_paths))
    mask_paths |= {path for path in paths if path.suffix.lower() == ".png" and _get_stem(path) in unpaired_stems}
    if not mask_paths:
        return discovery.Pairing({}, [])
    # FSS-1000 has an extra 1.jpeg beside some 1.jpg files, and the standard loaders use the .jpg.
    redundant_paths = {
        path for path in paths if path.suffix == ".jpeg" and path.stem.isdigit() and path.with_suffix(".jpg").exists()
    }
    image_paths = [path for path in paths if path not in mask_paths and path not in redundant_paths]
    pairing = discovery.pair_files(
        discovery.index_paths(image_paths, _get_stem),
        discovery.index_paths(sorted(mask_paths), _get_stem_without_mask_suffix),
    )
    pairing.problems.extend(f"{path} has the name of a .jpg, which is used instead" for path in sorted(redundant_paths))
    return pairing


def read_pairing(
    path: Path,
    format_name: str,
    pairing: discovery.Pairing,
    options: ReadOptions,
    *class_list_directories: Path,
    default_class_list: str = "",
) -> Dataset | None:
    """Reads paired images and masks. Returns None if there is no pair.

    Args:
        path: the dataset's directory, which may have a class list or CVAT's `labelmap.txt`.
        format_name: becomes `Dataset.format_name`.
        pairing: the image and mask files.
        options: how to interpret the masks.
        *class_list_directories: further directories to search for a class list.
        default_class_list: see `mask_images.read_pairs`.
    """
    if not pairing.pairs:
        return None
    if (path / cvat_masks.LABELMAP_FILE_NAME).is_file() and options.mask_values != "binary":
        return cvat_masks.read_pairing(path, pairing)
    class_list = options.classes or class_names.find_class_list(path, *class_list_directories)
    options = dataclasses.replace(options, classes=class_list)
    is_cellpose = all(mask_file.stem.endswith("_cp_masks") for _, mask_file in pairing.pairs.values())
    if options.mask_values == "auto" and is_cellpose:  # Cellpose's mask values are instance ids.
        options = dataclasses.replace(options, mask_values="binary")
    return mask_images.read_pairs(path.name, format_name, pairing.pairs, options, pairing.problems, default_class_list)
