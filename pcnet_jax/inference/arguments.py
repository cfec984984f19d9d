"""Validation and conversion of the public API's arguments. Each error names the argument and its value."""

import contextlib
import copy
import io
import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pcnet_jax.data import discovery
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.feature_extractor import Embedding

_MAX_CHANNEL_COUNT = 4
_MAX_MASK_VALUE_COUNT = 8


def describe_value(value: Any) -> str:
    """Returns a short description of an argument's value for an error message."""
    return f"an array of shape {tuple(value.shape)}" if hasattr(value, "dtype") else reprlib.repr(value)


def _is_number(value: Any) -> bool:
    """Returns whether `value` is a real number or a numeric scalar array."""
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and value.dtype.kind in "iuf")


def check_threshold(threshold: Any) -> None:
    if threshold is not None and not (_is_number(threshold) and 0 < threshold < 1):
        raise PcnetError(f"threshold is {threshold!r}; it must be a number between 0 and 1.")


def check_non_negative(name: str, value: Any) -> None:
    if not (_is_number(value) and value >= 0):
        raise PcnetError(f"{name} is {value!r}; it must be a number >= 0.")


def parse_classes(classes: Any) -> str | Mapping[int, str]:
    """Returns the path of a class list, or class names by label."""
    if isinstance(classes, str | os.PathLike):
        return os.fspath(classes)
    if isinstance(classes, Mapping) and all(
        isinstance(label, numbers.Integral) and isinstance(name, str) for label, name in classes.items()
    ):
        return {int(label): name for label, name in classes.items()}
    raise PcnetError(
        f"classes is {describe_value(classes)}; pass names by integer label, such as {{1: 'bolt'}}, "
        "or the path of a class list."
    )


def is_single_image(value: Any) -> bool:
    """Returns whether `value` is one image rather than a collection.

    An array with three axes is a stack of grayscale images if its last axis is too long to be channels.
    """
    shape: tuple[int, ...] = getattr(value, "shape", ())
    is_image_array = len(shape) == 2 or (len(shape) == 3 and shape[-1] <= _MAX_CHANNEL_COUNT)
    return is_image_array or isinstance(value, str | os.PathLike | bytes | io.IOBase | Image.Image | Embedding)


def to_image_list(value: Any, argument_name: str) -> list[Any]:
    """Returns one image or an iterable of images as a list, with open files read into memory."""
    is_single = is_single_image(value)
    if not is_single and not isinstance(value, Iterable):
        raise PcnetError(f"{argument_name} must be one or more images, got {describe_value(value)}.")
    sources = []
    for source in map(images.read_if_stream, [value] if is_single else value):
        if isinstance(source, str):
            sources.append(Path(source))
        else:  # An iterator may reuse its buffer, so its items are copied.
            sources.append(copy.copy(source) if isinstance(value, Iterator) else source)
    return sources


def list_directory_images(value: Any) -> list[Any]:
    """Returns the image paths under `value` if it is a directory, and otherwise an empty list."""
    if not isinstance(value, str | os.PathLike):
        return []
    directory = Path(value).expanduser()
    if not directory.is_dir():
        return []
    paths = discovery.list_files(directory)
    if not paths:
        raise PcnetError(f"Found no {images.FORMAT_NAMES} image in {value}; pass a directory of images.")
    return paths


def _count_values(source: Any) -> np.ndarray:
    """Returns the frequency of each distinct value in a subsample of an image, in ascending order of value."""
    pixels = mask_files.read_raw_mask(source).values
    stride = max(1, max(pixels.shape) // 256)
    _, counts = np.unique(pixels[::stride, ::stride], return_counts=True)
    return counts


def _has_image_statistics(source: Any) -> bool:
    """Returns whether `source` has many distinct values, and under half of its pixels are at the two extremes.

    A mask with soft edges has many values too, but most of its pixels have the minimum or the maximum.
    """
    counts = _count_values(source)
    return len(counts) > 4 * _MAX_MASK_VALUE_COUNT and 2 * (counts[0] + counts[-1]) < counts.sum()


def check_not_swapped(example_images: Sequence[Any], masks: Sequence[Any]) -> None:
    """Raises `PcnetError` if the first image has the statistics of a mask, and the first mask those of an image."""
    image, mask = example_images[0], masks[0]
    is_swapped = isinstance(mask, Embedding)
    with contextlib.suppress(PcnetError):  # An unreadable file is reported when the example is read.
        if not is_swapped and not isinstance(image, Embedding):
            is_swapped = _has_image_statistics(mask) and len(_count_values(image)) <= _MAX_MASK_VALUE_COUNT
    if is_swapped:
        raise PcnetError(
            f"images ({describe_value(image)}) looks like a mask, and masks ({describe_value(mask)}) like an image; "
            "call encode(images, masks)."
        )
