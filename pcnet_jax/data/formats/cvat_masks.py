"""Reads CVAT's color masks, whose `labelmap.txt` has the color of each class."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.formats import mask_images
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.data.label_mapping import VOC_IGNORE_COLOR, LabelMapping
from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files
from pcnet_jax.structures.label_maps import IGNORE_INDEX

LABELMAP_FILE_NAME = "labelmap.txt"
# A line is name:r,g,b:parts:actions.
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?")
_BLACK = 0


def _read_label_mapping(file: Path) -> LabelMapping:
    """Parses `labelmap.txt`. Its foreground classes get labels from 1, in order."""
    label_by_color: dict[int, int] = {}
    classes: dict[int, str] = {}
    for line_number, line in enumerate(map(str.strip, files.read_text(file).splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        match = _LABELMAP_LINE.fullmatch(line)
        rgb = [int(value) for value in match.group(2, 3, 4)] if match else []
        if not match or max(rgb) > 255:
            raise PcnetError(f"{file}, line {line_number}: expected a line such as `cat:255,0,0::`, got {line!r}.")
        name, colour = match[1], int(mask_files.pack_rgb(np.array(rgb, np.uint8)))
        if colour in label_by_color:
            raise PcnetError(f"{file}, line {line_number}: {name} has the colour of another class; use unique colours.")
        label = 0 if class_names.is_background(name) else len(classes) + 1
        label_by_color[colour] = label
        if label:
            classes[label] = name
    if black_label := label_by_color.get(_BLACK):
        raise PcnetError(
            f"{file} assigns black to {classes[black_label]}, but black is the background; use another colour."
        )
    table = {VOC_IGNORE_COLOR: IGNORE_INDEX} | label_by_color
    return LabelMapping(f"colours as in {LABELMAP_FILE_NAME}", table, classes, is_color=True)


def _read_color_mask(source: images.ImageSource) -> mask_files.RawMask:
    """Reads a mask in any image mode as packed RGB colors, with black for transparent pixels."""
    with images.open_image(source) as stored_image:
        if isinstance(stored_image, Image.Image):
            upright_image = images.load_upright(stored_image)
        else:
            upright_image = Image.fromarray(images.read_image(source))
        image = Image.alpha_composite(Image.new("RGBA", upright_image.size, "black"), upright_image.convert("RGBA"))
    return mask_files.RawMask(mask_files.pack_rgb(np.asarray(image)), is_color=True)


def read_pairing(path: Path, pairing: discovery.Pairing) -> Dataset:
    """Reads paired images and masks with the `labelmap.txt` in `path`, which must list every color of the masks."""
    mapping = _read_label_mapping(path / LABELMAP_FILE_NAME)
    summaries = mask_images.summarize_masks(pairing.pairs, _read_color_mask, mask_files.summarize_exact_values)
    for summary in summaries:
        if unknown_colors := summary.counts.keys() - mapping.table.keys():
            colour = ",".join(map(str, mask_files.unpack_rgb(min(unknown_colors))))
            raise PcnetError(
                f"{summary.name} has the colour {colour}, which {LABELMAP_FILE_NAME} lacks; add it, or save the mask "
                "without antialiasing."
            )
    dataset = mask_images.build_dataset(
        path.name, "CVAT colour masks", pairing.pairs, summaries, mapping, pairing.problems, _read_color_mask
    )
    return dataset.mark_empty_as_unannotated()
