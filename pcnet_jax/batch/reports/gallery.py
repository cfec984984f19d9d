"""Renders index.html, a static page on which the results of a directory can be filtered and sorted."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from pcnet_jax.batch.reports.tables import PixelSize
from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.data.formats.instance_files import ImageInstances
from pcnet_jax.structures.instances import Instance
from pcnet_jax.visualization import drawing

PAGE_NAME = "index.html"


class ClassSummary(NamedTuple):
    """One class's instances in one image. Ranges are (minimum, maximum) in pixels. gallery.js relies on the order."""

    label: int
    instance_count: int
    max_score: float
    area_range: tuple[float, float]
    length_range: tuple[float, float]


class GalleryCard(NamedTuple):
    """One image or video frame on the page. Paths are relative to the page, and `time_seconds` is None for an image."""

    title: str
    thumbnail_path: str
    overlay_path: str
    time_seconds: float | None
    is_reviewed: bool
    class_summaries: list[ClassSummary]

    def to_json(self) -> dict[str, object]:
        """Returns the `Card` type of gallery.js."""
        return {
            "name": self.title,
            "thumbnail": self.thumbnail_path,
            "link": self.overlay_path,
            "time": self.time_seconds,
            "reviewed": self.is_reviewed,
            "summaries": self.class_summaries,
        }


def build_card(image_name: str, record: ResultRecord, image: ImageInstances) -> GalleryCard:
    instances_by_label = collections.defaultdict(list)
    for instance in image.instances:
        instances_by_label[instance.label].append(instance)
    return GalleryCard(
        title=f"{image_name} at {record.time_seconds:.2f} s" if record.is_frame else image_name,
        thumbnail_path=record.get_file_name("thumbnail"),
        overlay_path=record.overlay_name,
        time_seconds=record.time_seconds,
        is_reviewed=image.is_reviewed,
        class_summaries=[_summarize_class(label, instances_by_label[label]) for label in sorted(instances_by_label)],
    )


def _summarize_class(label: int, instances: Sequence[Instance]) -> ClassSummary:
    areas = [instance.area for instance in instances]
    lengths = [instance.length for instance in instances]
    max_score = max(instance.score for instance in instances)
    return ClassSummary(label, len(instances), max_score, (min(areas), max(areas)), (min(lengths), max(lengths)))


def render_page(
    cards: Iterable[GalleryCard],
    classes: Mapping[int, str],
    colours: Mapping[int, str],
    table_names: Sequence[str],
    pixel_size: PixelSize | None = None,
) -> bytes:
    """Returns the page, with its script and data inlined so that it needs no server.

    Args:
        cards: the results, in their default order.
        classes: the class names by label.
        colors: #rrggbb by label, for the classes that do not have their default color.
        table_names: the files in the page's directory to link to.
        pixel_size: converts the displayed areas and lengths. If it is None, they are in pixels.
    """
    results = {
        "classes": {
            label: {"name": name, "colour": drawing.get_color(label, colours)} for label, name in classes.items()
        },
        "pixelSize": (pixel_size or PixelSize(1, "px"))._asdict(),
        "cards": [card.to_json() for card in cards],
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return environment.get_template("gallery.html").render(results=results, table_names=table_names).encode()
