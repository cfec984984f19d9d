"""Decides when to adapt the model to the confirmed images, which is too slow to do after every confirmation."""

import math
from collections.abc import Mapping, Set

# The class names in each confirmed image, by image index. A negative image has none.
ConfirmedClasses = Mapping[int, Set[str]]

_MIN_IMAGE_COUNT = 3
_GROWTH_FACTOR = 1.5


def _count_negatives(images: ConfirmedClasses) -> int:
    return sum(not names for names in images.values())


def _collect_classes(images: ConfirmedClasses) -> set[str]:
    return {name for names in images.values() for name in names}


def count_pending_confirmations(confirmed: ConfirmedClasses, adapted: ConfirmedClasses) -> int:
    """Returns the number of further confirmations until the next adaptation, or 0 if it should start now.

    It starts when the number of confirmed images, or of negatives, has grown by `_GROWTH_FACTOR`; when a class has been
    added; or when an image of the last adaptation has other classes or is no longer confirmed.

    Args:
        confirmed: the images that are confirmed now.
        adapted: the images that were confirmed at the last adaptation.
    """
    classes = _collect_classes(confirmed)
    is_outdated = any(confirmed.get(index) != names for index, names in adapted.items())
    has_new_class = len(classes) > 1 and len(confirmed) > 1 and not classes <= _collect_classes(adapted)
    has_new_negatives = _count_negatives(confirmed) >= max(1, _GROWTH_FACTOR * _count_negatives(adapted))
    if is_outdated or has_new_class or has_new_negatives:
        return 0
    required_count = max(_MIN_IMAGE_COUNT, math.ceil(_GROWTH_FACTOR * len(adapted)))
    return max(0, required_count - len(confirmed))
