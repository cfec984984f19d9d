"""Label maps: one class label for each pixel, where 0 is the background."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import UInt16

LabelMap = UInt16[np.ndarray, "h w"]

IGNORE_INDEX = 65535  # marks the pixels that losses and metrics exclude


def remap_labels(labels: np.ndarray, old_label_by_new: Mapping[int, int]) -> LabelMap:
    """Replaces each value of `old_label_by_new` in `labels` with its key. All other pixels become background."""
    conditions = [labels == old_label for old_label in old_label_by_new.values()]
    return np.select(conditions, list(old_label_by_new)).astype(np.uint16)
