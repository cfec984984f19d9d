"""Class list files, class name comparison, and the label palette."""

import csv
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files

VOC = tuple(
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant "
    "sheep sofa train tvmonitor".split()
)
COCO = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush".split(",")
)
_BUILT_IN_LISTS = {"voc": VOC, "coco": COCO}

# The name of regions with the ignore index, as in LabelMe.
IGNORE = "__ignore__"

_COCO_TO_VOC = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"}
_BACKGROUND_NAMES = frozenset({"background", "bg", "unlabeled", "unlabelled", "none", "null", "void"})
_CLASS_LIST_FILE_NAMES = ("classes.txt", "class_names.txt", "labels.txt", "_classes.csv", "obj.names")
# The group captures the table's delimiter.
_ROBOFLOW_HEADER = re.compile(r'pixel\svalue[" ]*([,;\t])', re.IGNORECASE)


def canonicalize_name(name: str) -> str:
    """Returns a key that ignores case, spaces and underscores, and is equal for COCO's and VOC's names of a class."""
    compact_name = re.sub(r"[\s_]", "", unicodedata.normalize("NFC", name).casefold())
    return _COCO_TO_VOC.get(compact_name, compact_name)


def fold_name_case(name: str) -> str:
    """Returns a key that ignores case, except for a single letter, since `a` and `A` may be different classes."""
    return name.casefold() if len(name) > 1 else name


def parse_name(name: object) -> str:
    """Returns a class name from a document, stripped and in Unicode NFC. Raises ValueError if it is null or blank."""
    if name is None or not str(name).strip():
        raise ValueError(f"a class has no name: got {name!r}")
    return unicodedata.normalize("NFC", str(name).strip())


def is_background(name: str) -> bool:
    """Returns whether `name` is a common name for label 0."""
    return canonicalize_name(name) in _BACKGROUND_NAMES


def find_class_list(*directories: Path) -> str:
    """Returns the path of the first class list file in `directories`, whatever its case, or an empty string."""
    for directory in filter(Path.is_dir, directories):
        path_by_name = {name.lower(): directory / name for name in sorted(os.listdir(directory))}
        for name in _CLASS_LIST_FILE_NAMES:
            if name in path_by_name and path_by_name[name].is_file():
                return str(path_by_name[name])
    return ""


def read_class_list_lines(source: str) -> list[str]:
    """Returns the entries of a built-in list ("voc" or "coco"), a file with one on each line, or Roboflow's CSV."""
    if source in _BUILT_IN_LISTS:
        return list(_BUILT_IN_LISTS[source])
    path = Path(source)
    if not path.is_file():
        raise PcnetError(f"The class list must be a file or one of {', '.join(_BUILT_IN_LISTS)}, got {source}.")
    lines = [line.strip() for line in files.read_text(path).splitlines()]
    if not any(lines):
        raise PcnetError(f"The class list {source} is empty; list the classes in it, or remove it.")
    if path.name.lower() == "_classes.csv" or any(map(_ROBOFLOW_HEADER.match, lines)):
        return _parse_roboflow_table(source, lines)
    return [line for line in lines if line and line != IGNORE]


def _parse_roboflow_table(source: str, lines: list[str]) -> list[str]:
    """Returns entries such as "7 cat" from Roboflow's `_classes.csv`, which a spreadsheet may have reformatted."""
    delimiter = ","
    for index, line in enumerate(lines):
        if header := _ROBOFLOW_HEADER.search(line):
            lines, delimiter = lines[index:], header[1]
            break
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    column_names = [" ".join(cell.lower().split()) for cell in rows[0]] if rows else []
    try:
        value_column, name_column = column_names.index("pixel value"), column_names.index("class")
        return [f"{int(row[value_column].removesuffix('.0'))} {parse_name(row[name_column])}" for row in rows[1:]]
    except (ValueError, IndexError) as error:
        raise PcnetError(
            f"{source} needs the columns Pixel Value and Class, with an integer and a name in each row ({error})."
        ) from error


def parse_numbered_lines(lines: list[str]) -> dict[int, str] | None:
    """Returns the names by number if every line has the form "7 cat" or "7: cat" with a unique number, or else None."""
    matches = [re.fullmatch(r"(\d+)\s*[\s:,;=]\s*(\S.*)", line) for line in lines]
    name_by_number = {int(match[1]): match[2] for match in matches if match}
    return name_by_number if lines and len(name_by_number) == len(lines) else None


def read_class_list(source: str, highest_label: int) -> dict[int, str]:
    """Returns the class name of each foreground label.

    Args:
        source: see `read_class_list_lines`. Unnumbered entries count from label 1, after an optional background entry.
        highest_label: the highest label in the masks.

    Raises:
        PcnetError: if a file has more entries than `highest_label`, so that its first could be label 0 or label 1.
    """
    lines = read_class_list_lines(source)
    if name_by_label := parse_numbered_lines(lines):
        return {label: name for label, name in name_by_label.items() if label}
    if lines and is_background(lines[0]):
        lines = lines[1:]
    elif source not in _BUILT_IN_LISTS and len(lines) > max(highest_label, 1):
        raise PcnetError(
            f"In {source}, {lines[0]!r} could be label 0 or label 1; make the first line `background`, the name of "
            "label 0."
        )
    return dict(enumerate(lines, start=1))


def build_palette(count: int = 256) -> UInt8[np.ndarray, "count 3"]:
    """Returns the first `count` RGB colors of PASCAL VOC's palette, which spreads a label's bits over the channels."""
    labels = np.arange(count)[:, None]
    bit_planes = [((labels >> (3 * plane + np.arange(3))) & 1) << (7 - plane) for plane in range(6)]
    return np.sum(bit_planes, axis=0).astype(np.uint8)
