"""The options that determine how results are rendered."""

from collections.abc import Mapping
from typing import NamedTuple


class OutputOptions(NamedTuple):
    """The rendering options of a run.

    Attributes:
        formats: the export formats to write, among coco, labelme and yolo.
        colours_by_name: the #rrggbb color of each class that does not have its default color.
    """

    formats: frozenset[str]
    colours_by_name: Mapping[str, str]

    def get_colors_by_label(self, classes: Mapping[int, str]) -> dict[int, str]:
        """Returns `colours_by_name`, keyed by the labels in `classes`."""
        return {label: self.colours_by_name[name] for label, name in classes.items() if name in self.colours_by_name}
