"""Writes the directories of support images and negatives that tuned `pcnet segment` commands refer to.

A directory's name includes a fingerprint of its content, so a later run never overwrites one.
"""

import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pcnet_jax.batch.reports import tables
from pcnet_jax.data.dataset import Sample
from pcnet_jax.data.io import images
from pcnet_jax.data.io.image_encoding import encode_image, encode_mask_png
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.structures.label_maps import IGNORE_INDEX, remap_labels


def write_examples(
    output_directory: Path, examples: Sequence[tuple[Sample, Mapping[int, int]]], classes: Mapping[int, str]
) -> Path:
    """Writes a support set as images, label masks and a class list.

    Args:
        output_directory: the parent of the new directory.
        examples: each sample, with a mapping from the labels of `classes` to the labels in its ground truth.
        classes: the class names, by label.

    Returns:
        The directory that contains the support set.
    """
    mask_dtype = np.uint8 if max(classes) < 255 else np.uint16  # The cast to uint8 turns the ignore index into 255.
    contents = {"classes.txt": tables.encode_class_list(classes)}
    for number, (sample, label_mapping) in enumerate(examples, start=1):
        _, labels = sample.read()
        mask = remap_labels(labels, {**label_mapping, IGNORE_INDEX: IGNORE_INDEX})
        contents[f"masks/{number}.png"] = encode_mask_png(mask.astype(mask_dtype))
        suffix, image_content = _encode_source(sample.get_image_source())
        contents[f"images/{number}{suffix}"] = image_content
    return _write_directory(output_directory, "examples", contents)


def write_negatives(output_directory: Path, sources: Sequence[images.ImageSource]) -> Path:
    """Writes negative images to a new directory under `output_directory`, and returns that directory."""
    contents = {}
    for number, source in enumerate(sources, start=1):
        suffix, image_content = _encode_source(source)
        contents[f"{number}{suffix}"] = image_content
    return _write_directory(output_directory, "negatives", contents)


def _encode_source(source: images.ImageSource) -> tuple[str, bytes]:
    """Returns an image's file suffix and content. An image that is already encoded keeps its bytes."""
    if isinstance(source, Path):
        return source.suffix, source.read_bytes()
    if isinstance(source, bytes):  # An image that is embedded in a LabelMe file.
        file_format = str(Image.open(io.BytesIO(source)).format).lower()
        return (".jpg" if file_format == "mpo" else f".{file_format}"), source
    return ".png", encode_image(Image.fromarray(images.read_image(source)), "PNG")


def _write_directory(output_directory: Path, prefix: str, contents: Mapping[str, bytes]) -> Path:
    """Writes `contents`, which is keyed by relative path, atomically. An identical existing directory is reused."""
    fingerprint = fingerprints.compute_stored_fingerprint(*itertools.chain.from_iterable(contents.items()))
    name = f"{prefix}-{fingerprint[:8]}"

    def format_path(number: int) -> Path:
        return output_directory / (name if number == 1 else f"{name}-{number}")

    def is_unmodified(directory: Path) -> bool:
        paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
        return paths.keys() == contents.keys() and all(paths[key].read_bytes() == contents[key] for key in paths)

    directory = files.find_unused_path(format_path, is_reusable=is_unmodified)
    if not directory.exists():
        with files.open_atomic_path(directory) as temporary_directory:
            for relative_path, content in contents.items():
                files.write_bytes(temporary_directory / relative_path, content)
    return directory
