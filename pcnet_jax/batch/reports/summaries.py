"""Writes the summary files, which cover every result in a directory: tables, gallery, and COCO and YOLO indexes."""

from collections.abc import Collection, Container, Sequence
from pathlib import PurePosixPath

from pcnet_jax.batch.reports import gallery, tables
from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.reports.tables import PixelSize
from pcnet_jax.batch.state.records import LABELME_CLASS_LIST, ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data.formats import coco, yolo
from pcnet_jax.data.result_paths import COCO_FILE_NAME
from pcnet_jax.storage import files, fingerprints

_DEFAULT_FILE_NAMES = (tables.RESULTS_TABLE_NAME, tables.OBJECTS_TABLE_NAME, gallery.PAGE_NAME)
_YOLO_FILE_NAMES = ("yolo/data.yaml", "yolo/train.txt", "yolo/val.txt")
_FILE_NAMES_BY_FORMAT = {"coco": (COCO_FILE_NAME,), "labelme": (), "yolo": _YOLO_FILE_NAMES}
SUMMARY_FILE_NAMES = (*_DEFAULT_FILE_NAMES, COCO_FILE_NAME, *_YOLO_FILE_NAMES)
# A directory has a format if a previous run wrote this file, and the user has not removed it.
_MARKER_FILE_BY_FORMAT = {"coco": COCO_FILE_NAME, "labelme": LABELME_CLASS_LIST, "yolo": "yolo/data.yaml"}
# The metadata key for the formats of a run in progress, whose summary files may be missing until it ends.
PENDING_FORMATS_KEY = "pending_formats"
# This many consecutive video frames are near-duplicates, and are assigned to the same YOLO split.
_FRAMES_PER_SPLIT_GROUP = 100


def resolve_formats(store: ResultStore, requested_formats: Collection[str]) -> frozenset[str]:
    """Returns the export formats to write: the requested ones, the existing ones, and those of an interrupted run.

    Raises:
        PcnetError: if the user has edited a summary file that the run would overwrite.
    """
    directory = store.directory
    formats = {*requested_formats, *directory.metadata.get(PENDING_FORMATS_KEY, ())}
    for format_name, marker_file in _MARKER_FILE_BY_FORMAT.items():
        if directory.is_tracked(marker_file) and directory.has_file(marker_file):
            formats.add(format_name)
    file_names = list(_DEFAULT_FILE_NAMES)
    for format_name in formats:
        file_names += _FILE_NAMES_BY_FORMAT.get(format_name, ())
    directory.check_writable(dict.fromkeys(file_names))
    return frozenset(formats)


def write_summaries(store: ResultStore, options: OutputOptions, pixel_size: PixelSize | None) -> None:
    """Writes the summary files from the finished results. `pixel_size` adds measurements in physical units."""
    classes, all_records = store.classes, store.list_records()
    source_names = {record.source_name for record in all_records}
    records = [record for record in all_records if record.is_done]
    has_coco = "coco" in options.formats

    result_tables = tables.ResultTables(classes, pixel_size, has_frames=any(record.is_frame for record in records))
    cards, coco_images = [], []
    for record in records:
        image, image_name = store.read_instances(record), _format_image_name(record, source_names)
        result_tables.add_result(image_name, record, image)
        cards.append(gallery.build_card(image_name, record, image))
        if has_coco:
            image_path = record.get_file_name("frame") if record.is_frame else record.source_link
            coco_images.append(coco.CocoImage(image_path, image.image_shape, image.instances))

    contents = result_tables.encode_files()
    if has_coco:
        contents[COCO_FILE_NAME] = files.encode_json(coco.build_document(coco_images, classes))
    colours = options.get_colors_by_label(classes)
    contents[gallery.PAGE_NAME] = gallery.render_page(cards, classes, colours, list(contents), pixel_size)
    if "yolo" in options.formats:
        contents |= _encode_yolo_index(store, records)
    store.directory.write_files(contents)


def _format_image_name(record: ResultRecord, source_names: Container[str]) -> str:
    """Returns the source name with its file's extension, unless that would equal another of `source_names`."""
    name, suffix = record.source_name, PurePosixPath(record.source_link).suffix
    return name if name.endswith(suffix) or name + suffix in source_names else name + suffix


def _encode_yolo_index(store: ResultStore, records: Sequence[ResultRecord]) -> dict[str, bytes]:
    """Returns YOLO's data.yaml and split lists, by file name."""
    images = []
    for record in records:
        if store.has_file(record, "yolo_image"):
            frame_group = (record.frame_index or 0) // _FRAMES_PER_SPLIT_GROUP
            group_hash = fingerprints.compute_stored_fingerprint(record.content_hash, frame_group)
            images.append(yolo.YoloImage(record.get_file_name("yolo_image").removeprefix("yolo/"), group_hash))
    return {f"yolo/{name}": content for name, content in yolo.build_dataset_files(images, store.classes).items()}
