"""Finds the images and videos to segment, and excludes the masks and sidecar files among them."""

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pcnet_jax.batch.state.result_store import OUTPUT_SUBDIRECTORIES
from pcnet_jax.data import discovery, transforms
from pcnet_jax.data.formats import mask_directories
from pcnet_jax.data.io import images, mask_files, video
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage.journal import JOURNAL_NAME

_log = logging.getLogger(__name__)

# Files with these suffixes are skipped without a warning.
_SIDECAR_SUFFIXES = frozenset(".json .txt .xml .csv .yaml .yml .md .html .db .ini .xmp .aae .safetensors".split())
# The directories of a dataset, including those of PASCAL VOC.
_IMAGE_DIRECTORY_NAMES = (*mask_directories.IMAGE_DIRECTORY_NAMES, "jpegimages")
_MASK_DIRECTORY_NAMES = (
    *mask_directories.MASK_DIRECTORY_NAMES,
    "segmentationclass",
    "segmentationclassaug",
    "segmentationobject",
)
# In a lossless mask, more than this fraction of the pixels equal their left neighbor.
_MIN_MASK_FLAT_FRACTION = 0.7
_MAX_MASK_VALUE_COUNT = 64
# Two files are the same image if their thumbnails of this size differ by at most this mean 8-bit value.
_COMPARISON_SIZE = 32
_MAX_DUPLICATE_DIFFERENCE = 2


def find_input_files(inputs: Sequence[Path], label_files: Collection[Path]) -> dict[Path, Path]:
    """Finds the images and videos in `inputs`.

    Args:
        inputs: files, which are always included, and directories, which are searched recursively.
        label_files: the absolute paths of known masks, which are excluded from the directories.

    Returns:
        A mapping from each file's absolute path to its path relative to its input directory.

    Raises:
        PcnetError: if there is no image or video.
    """
    relative_paths: dict[Path, Path] = {}
    for input_path in map(Path, map(os.path.abspath, inputs)):
        if input_path.is_dir():
            paths, root = _find_media_files(input_path, label_files), input_path
        else:
            paths, root = [input_path], input_path.parent
        root_depth = len(root.parts)
        for path in paths:
            relative_paths.setdefault(path, Path(*path.parts[root_depth:]))
    if not relative_paths:
        raise PcnetError(f"Found no {images.FORMAT_NAMES} image, and no video, in {format_truncated_list(inputs)}.")
    return relative_paths


def _find_media_files(root: Path, label_files: Collection[Path]) -> list[Path]:
    """Returns the images and videos under `root`, and logs the files that it skips."""

    @functools.cache
    def is_excluded(directory: str) -> bool:
        path = Path(directory)
        return path != root and (_is_mask_directory(path) or is_excluded(os.path.dirname(directory)))

    media_paths, unsupported_paths = [], []
    for path in discovery.list_files(root, None):
        suffix = path.suffix.lower()
        if suffix in _SIDECAR_SUFFIXES or is_excluded(os.path.dirname(path)):
            continue
        if suffix in images.SUFFIXES or video.is_video(path):
            media_paths.append(path)
        else:
            unsupported_paths.append(path)
    if unsupported_paths:
        _log.warning("Skipped %s: not a supported image or video format.", _format_file_count(unsupported_paths))

    mask_paths = {path for path in media_paths if path in label_files}
    for directory in set(map(os.path.dirname, media_paths)):
        mask_paths |= _find_masks_beside_images(Path(directory))
    if mask_paths:
        _log.info("Skipped %s: detected as masks.", _format_file_count(mask_paths))
    return [path for path in media_paths if path not in mask_paths]


def _is_mask_directory(directory: Path) -> bool:
    """Returns whether `directory` contains the output of a batch job, or the masks of a dataset."""
    if directory.name in OUTPUT_SUBDIRECTORIES and (directory.parent / JOURNAL_NAME).exists():
        return True
    if directory.name.lower() not in _MASK_DIRECTORY_NAMES:
        return False
    return bool(discovery.find_subdirectory(directory.parent, _IMAGE_DIRECTORY_NAMES))


def _find_masks_beside_images(directory: Path) -> set[Path]:
    try:
        pairs = mask_directories.pair_side_by_side(directory).pairs.values()
    except PcnetError:  # the files do not form pairs, so all are images
        return set()
    return {mask_path for image_path, mask_path in pairs if _is_mask_of_image(mask_path, image_path)}


def _is_mask_of_image(mask_path: Path, image_path: Path) -> bool:
    """Returns whether `mask_path` has the statistics of a mask, and is not the same image in another format."""
    with contextlib.suppress(PcnetError):
        mask = mask_files.read_raw_mask(mask_path)
        summary = mask_files.summarize_mask(mask, mask_path.name)
        is_flat = mask.is_lossy or np.mean(mask.values[:, 1:] == mask.values[:, :-1]) > _MIN_MASK_FLAT_FRACTION
        has_background = sum(summary.counts.values()) < summary.pixel_count
        if is_flat and has_background and len(summary.counts) <= _MAX_MASK_VALUE_COUNT:
            difference = np.abs(_read_thumbnail(image_path) - _read_thumbnail(mask_path)).mean()
            return bool(difference > _MAX_DUPLICATE_DIFFERENCE)
    return False


def _read_thumbnail(path: Path) -> np.ndarray:
    return transforms.resize_image(images.to_rgb8(images.read_image(path)), _COMPARISON_SIZE).astype(int)


def _format_file_count(paths: Collection[Path]) -> str:
    return f"{len(paths)} files ({format_truncated_list(sorted(path.name for path in paths), 3)})"
