"""Encodes the class list and the CSV tables, results.csv and objects.csv."""

import collections
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.data.formats.instance_files import ImageInstances
from pcnet_jax.errors import PcnetError
from pcnet_jax.migrations import journals
from pcnet_jax.structures.instances import Instance

RESULTS_TABLE_NAME = "results.csv"
OBJECTS_TABLE_NAME = "objects.csv"

Row = Sequence[str | float | None]

_RESULT_COLUMNS = "image class label area peak_score source count".split()
_OBJECT_COLUMNS = "image object class label score x0 y0 x1 y1 centre_x centre_y area length width".split()
_PIXEL_SIZE_PATTERN = re.compile(
    r"\s*(?P<length>(?:\d+\.?\d*|\.\d+)(?:e-?\d)?)\s*(?P<unit>nm|[uµμ]m|mm|cm|m|km|in|ft)\s*"
)


class PixelSize(NamedTuple):
    """The physical side length of one pixel."""

    length: float
    unit: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a positive number and a unit, such as "0.05mm". Micrometres are normalized to "um"."""
        match = _PIXEL_SIZE_PATTERN.fullmatch(text)
        if not match or float(match["length"]) <= 0:
            raise PcnetError(
                "pixel_size must be a positive number with a unit (nm, um, mm, cm, m, km, in or ft), "
                f"like 0.05mm, got {text!r}."
            )
        return cls(float(match["length"]), re.sub("[µμ]", "u", match["unit"]))


class ResultTables:
    """Accumulates results.csv, with a row for each class of each image, and objects.csv, with one for each instance."""

    def __init__(self, classes: Mapping[int, str], pixel_size: PixelSize | None, has_frames: bool) -> None:
        """Creates empty tables.

        Args:
            classes: the class names by label.
            pixel_size: if it is not None, objects.csv also has each instance's measurements in its unit.
            has_frames: whether both tables have the columns `frame` and `time`.
        """
        self._classes, self._pixel_size, self._has_frames = classes, pixel_size, has_frames
        self._result_rows: list[Row] = []
        self._object_rows: list[Row] = []

    def add_result(self, image_name: str, record: ResultRecord, image: ImageInstances) -> None:
        frame_cells = (record.frame_index, record.time_seconds) if self._has_frames else ()
        source = _get_source_cell(record, image.is_reviewed)
        instance_counts = collections.Counter(instance.label for instance in image.instances)
        for label, area, peak_probability in record.class_statistics:
            cells = (self._classes[label], label, area, peak_probability, source, instance_counts[label])
            self._result_rows.append((image_name, *cells, *frame_cells))
        for instance in image.instances:
            self._object_rows.append((image_name, *self._list_object_cells(instance), *frame_cells))

    def _list_object_cells(self, instance: Instance) -> Row:
        cells: list[str | float] = [instance.id, instance.name, instance.label, instance.score]
        cells += [*instance.box, *instance.centre, instance.area, instance.length, instance.width]
        if self._pixel_size:
            scale = self._pixel_size.length
            physical_sizes = (instance.area * scale**2, instance.length * scale, instance.width * scale)
            cells += [float(f"{size:.6g}") for size in physical_sizes]
        return cells

    def encode_files(self) -> dict[str, bytes]:
        """Returns the content of both tables, by file name."""
        frame_columns = ["frame", "time"] if self._has_frames else []
        physical_columns = []
        if self._pixel_size:
            unit = self._pixel_size.unit
            physical_columns = [f"area_{unit}2", f"length_{unit}", f"width_{unit}"]
        return {
            RESULTS_TABLE_NAME: encode_csv(_RESULT_COLUMNS + frame_columns, self._result_rows),
            OBJECTS_TABLE_NAME: encode_csv(_OBJECT_COLUMNS + physical_columns + frame_columns, self._object_rows),
        }


def _get_source_cell(record: ResultRecord, is_reviewed: bool) -> str:
    if is_reviewed:
        return "reviewed"
    return journals.VERSION_1_SOURCE if record.settings_fingerprint == journals.VERSION_1_SETTINGS else "model"


def encode_class_list(classes: Mapping[int, str]) -> bytes:
    """Returns classes.txt, in which line n, counted from 0, names label n. An unused label is named by its number."""
    lines = ["background"]
    for label in range(1, max(classes, default=0) + 1):
        name = classes.get(label, str(label))
        lines.append(" ".join(name.split()))
    return "".join(f"{line}\n" for line in lines).encode()


def encode_csv(columns: Sequence[str], rows: Iterable[Row]) -> bytes:
    """Returns a UTF-8 CSV file. It has a byte order mark, without which Excel misreads non-ASCII text."""
    text = io.StringIO()
    text.write(",".join(columns) + "\r\n")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue().encode("utf-8-sig", "replace")


def _escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell
