"""The synthetic scenes of `pcnet demo`, and the contact sheet that shows its results."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pcnet_jax.batch.reports import tables
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.io.image_encoding import encode_image, encode_mask_png
from pcnet_jax.data.result_paths import get_result_path
from pcnet_jax.data.synthetic import cabin
from pcnet_jax.data.synthetic.canvas import SyntheticScene
from pcnet_jax.evaluation import metrics
from pcnet_jax.storage.journal import OutputDirectory
from pcnet_jax.visualization import drawing

CLASSES = {1: "handrail", 2: "bolt", 3: "locker"}
EXAMPLE_COUNT = 2
QUERY_COUNT = 4

_SUPPORT_INDICES = range(EXAMPLE_COUNT)
_QUERY_INDICES = range(EXAMPLE_COUNT, EXAMPLE_COUNT + QUERY_COUNT)
_UNLABELLED_SCENE_COUNT = 12
# The labels of `CLASSES` in the cabin dataset. They are in its first fold, so they are novel to the shipped model.
_CABIN_LABELS = (1, 4, 8)
_CONTACT_SHEET_NAME = "demo.jpg"


class DemoDirectories(NamedTuple):
    support_directory: Path
    query_directory: Path


@functools.cache
def _generate_scene(index: int) -> SyntheticScene:
    """Returns a cabin scene with the three `CLASSES`, and three distractors that are labelled as background."""
    rng = np.random.default_rng([1, index])
    distractor_labels = rng.integers(10, 37, 3).tolist()
    pixels, cabin_labels = cabin.draw_scene(cabin.CABIN_DESIGNS, [*_CABIN_LABELS, *distractor_labels], rng)
    labels = np.select([cabin_labels == label for label in _CABIN_LABELS], list(CLASSES))
    return SyntheticScene(pixels, labels.astype(np.uint8))


def _encode_scene(index: int) -> bytes:
    return encode_image(Image.fromarray(_generate_scene(index).pixels), "PNG", compress_level=1)


def _read_predicted_mask(output_directory: Path, index: int) -> np.ndarray:
    return mask_files.read_raw_mask(output_directory / get_result_path("mask", f"scene{index}")).values


def write_scenes(output_directory: Path) -> DemoDirectories:
    """Writes the labelled support set and the query images into subdirectories of `output_directory`."""
    contents = {"examples/classes.txt": tables.encode_class_list(CLASSES)}
    for index in _SUPPORT_INDICES:
        contents[f"examples/images/scene{index}.png"] = _encode_scene(index)
        contents[f"examples/masks/scene{index}.png"] = encode_mask_png(_generate_scene(index).labels)
    for index in _QUERY_INDICES:
        contents[f"queries/scene{index}.png"] = _encode_scene(index)
    OutputDirectory(output_directory).write_files(contents)
    return DemoDirectories(output_directory / "examples", output_directory / "queries")


def write_unlabelled_scenes(output_directory: Path) -> Path:
    """Writes the images for `pcnet demo --label`, and returns their directory."""
    contents = {f"scenes/scene{index:02}.png": _encode_scene(index) for index in range(_UNLABELLED_SCENE_COUNT)}
    OutputDirectory(output_directory).write_files(contents)
    return output_directory / "scenes"


def write_contact_sheet(output_directory: Path) -> Path:
    """Writes a sheet with each scene above its ground-truth or predicted overlay, and returns its path."""
    image_cells, overlay_cells = [], []
    for index in (*_SUPPORT_INDICES, *_QUERY_INDICES):
        pixels, labels = _generate_scene(index)
        if index in _SUPPORT_INDICES:
            image_caption, overlay_caption = "Example", "Given mask"
        else:
            image_caption, overlay_caption = "New scene", "Found"
            labels = _read_predicted_mask(output_directory, index)
        image_cells.append((image_caption, drawing.fit_to_cell(Image.fromarray(pixels))))
        overlay_cells.append((overlay_caption, drawing.fit_to_cell(drawing.draw_overlay(pixels, labels))))
    sheet = drawing.draw_contact_sheet(image_cells + overlay_cells, column_count=len(image_cells))
    OutputDirectory(output_directory).write_files({_CONTACT_SHEET_NAME: encode_image(sheet, "JPEG", quality=85)})
    return output_directory / _CONTACT_SHEET_NAME


def compute_miou(output_directory: Path) -> float:
    """Returns the mIoU, in percent, of the query masks in the results directory `output_directory`."""
    pixel_counts = []
    for index in _QUERY_INDICES:
        prediction = _read_predicted_mask(output_directory, index)
        ground_truth = _generate_scene(index).labels.astype(np.uint16)
        pixel_counts += [metrics.count_pixels(prediction == label, ground_truth, label) for label in CLASSES]
    return metrics.compute_iou_scores(list(CLASSES.values()) * QUERY_COUNT, np.array(pixel_counts)).miou
