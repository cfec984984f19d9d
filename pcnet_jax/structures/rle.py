"""COCO's compressed run-length encoding (RLE) of cropped masks. No step allocates an array of the image's size.

Runs go down each column of the image, and alternate between background and foreground.
"""

import numpy as np
from jaxtyping import Bool, Int
from pycocotools import mask as coco_mask

from pcnet_jax.structures.boxes import Box

_FIRST_CHARACTER, _BITS_PER_CHARACTER = 48, 5
_CONTINUATION_BIT, _SIGN_BIT, _VALUE_BITS = 0x20, 0x10, 0x1F


def encode_rle(cropped_mask: Bool[np.ndarray, "h w"], bounds: Box, image_shape: tuple[int, int]) -> str:
    """Returns the `counts` string of a mask that covers `bounds` in the image."""
    height, width = image_shape
    columns, rows = np.nonzero(np.diff(cropped_mask.T, axis=1, prepend=False, append=False))
    # A run that continues in the next column ends and starts at the same offset.
    offsets, occurrences = np.unique((columns + bounds.left) * height + rows + bounds.top, return_counts=True)
    counts = np.diff(offsets[occurrences == 1], prepend=0, append=height * width).tolist()
    uncompressed = {"size": [height, width], "counts": counts if counts[-1] else counts[:-1]}
    return coco_mask.frPyObjects(uncompressed, height, width)["counts"].decode()


def parse_run_lengths(rle: str) -> Int[np.ndarray, " runs"]:
    """Decompresses a `counts` string. pycocotools can only decode it to a mask of the image's size."""
    codes = np.frombuffer(rle.encode(), np.uint8).astype(np.int64) - _FIRST_CHARACTER
    last_indices = np.flatnonzero(codes & _CONTINUATION_BIT == 0)
    code_counts = np.diff(last_indices, prepend=-1)
    first_indices = last_indices + 1 - code_counts
    shifts = _BITS_PER_CHARACTER * (np.arange(len(codes)) - np.repeat(first_indices, code_counts))
    values = np.add.reduceat((codes & _VALUE_BITS) << shifts, first_indices)
    values -= (codes[last_indices] & _SIGN_BIT > 0) << _BITS_PER_CHARACTER * code_counts
    # From the fourth on, a value is the difference from the run before the previous one.
    values[1::2], values[2::2] = values[1::2].cumsum(), values[2::2].cumsum()
    return values


def decode_rle(rle: str, bounds: Box, image_shape: tuple[int, int]) -> Bool[np.ndarray, "h w"]:
    """Returns the mask within `bounds`, which must contain every foreground pixel."""
    run_lengths = parse_run_lengths(rle)
    lengths = run_lengths[1::2]
    starts = run_lengths.cumsum()[1::2] - lengths
    columns, rows = np.divmod(starts[lengths > 0], image_shape[0])
    # A run spans several columns only if `bounds` has the image's height, so it stays contiguous.
    starts, lengths = (columns - bounds.left) * bounds.height + rows - bounds.top, lengths[lengths > 0]
    transitions = np.column_stack([starts, starts + lengths]).ravel()
    cropped_lengths = np.diff(transitions, prepend=0, append=bounds.height * bounds.width)
    is_foreground = np.arange(len(cropped_lengths)) % 2 == 1
    return np.repeat(is_foreground, cropped_lengths).reshape(bounds.width, bounds.height).T
