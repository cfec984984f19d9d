"""Reads images and masks with arbitrary names, paired by two patterns such as `image_*.png` and `labels_*.png`."""

import re
import unicodedata
from pathlib import Path

from pcnet_jax.data import discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.formats import mask_directories
from pcnet_jax.errors import PcnetError


def _match_files(directory: Path, pattern: str) -> dict[Path, str]:
    """Returns the sample name of each matching file: the parts that the wildcards match, joined by slashes."""
    literals = unicodedata.normalize("NFC", pattern).replace("\\", "/").split("*")
    expression = re.compile("([^/]*)".join(map(re.escape, literals)), re.IGNORECASE)
    name_by_file = {}
    for file in discovery.list_files(directory):
        if match := expression.fullmatch(discovery.get_relative_stem(directory, file) + file.suffix):
            name_by_file[file] = "/".join(match.groups())
    if not name_by_file:
        raise PcnetError(
            f"No image in {directory} matches {pattern}; write the pattern relative to that directory, with * for the "
            "part that an image and its mask have in common."
        )
    return name_by_file


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads the files under `path` that match `options.image_pattern` and `options.mask_pattern`, if they are set."""
    image_pattern, mask_pattern = options.image_pattern, options.mask_pattern
    if not image_pattern and not mask_pattern:
        return None
    if not 0 < image_pattern.count("*") == mask_pattern.count("*"):
        raise PcnetError(
            "image_pattern and mask_pattern need the same number of *, at least one, as in image_*.png and "
            f"labels_*.png; got {image_pattern!r} and {mask_pattern!r}."
        )
    mask_names = _match_files(path, mask_pattern)
    image_names = {file: name for file, name in _match_files(path, image_pattern).items() if file not in mask_names}
    pairing = discovery.pair_files(
        discovery.index_paths(image_names, image_names.__getitem__),
        discovery.index_paths(mask_names, mask_names.__getitem__),
    )
    if not pairing.pairs:
        raise PcnetError(
            f"Every file in {path} that matches image_pattern={image_pattern} also matches mask_pattern={mask_pattern}."
        )
    return mask_directories.read_pairing(path, "files paired by two patterns", pairing, options)
