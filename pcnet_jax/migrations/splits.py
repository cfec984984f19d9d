"""The name rule of `data.split_version=1`, with which a resumed run keeps the split that it started with.

The patterns are frozen: changing one would move images between the training and validation splits of stored runs.
"""

import re
from collections.abc import Sequence

_AUGMENTATION_WORDS = (
    "aug|augmented|copy|[hv]?flip(ped)?|mirror(ed)?|rot|rotated?|crop(ped)?|blur(red)?|noise|noisy|bright"
)
_AFFIXES = re.compile(r"(_[a-z]+\.rf\.\w+|[_-]aug\w*)$", re.IGNORECASE)
_AFFIXES_WITH_PIXEL_COMPARISON = re.compile(
    rf"\.rf\.[0-9a-f]{{32}}|([_ -]+({_AUGMENTATION_WORDS})[_ -]?\d*)+(?=$|\.)|(?<![^/])(aug|augmented)[_-]",
    re.IGNORECASE,
)


def strip_version_1_affixes(names: Sequence[str], compare_pixels: bool) -> list[str]:
    """Returns sample names without augmentation affixes. Version 1 had a pattern for each `compare_pixels` value."""
    affixes = _AFFIXES_WITH_PIXEL_COMPARISON if compare_pixels else _AFFIXES
    return [affixes.sub("", name) for name in names]
