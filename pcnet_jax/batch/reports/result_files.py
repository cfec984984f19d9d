"""Renders the files of one result: its mask, instances, overlay, thumbnail and export formats."""

import functools
from collections.abc import Callable

from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.state.annotations import Annotation, SourceImage
from pcnet_jax.batch.state.records import ClassStatistics, ResultRecord
from pcnet_jax.batch.state.result_store import RenderedResult, ResultStore
from pcnet_jax.data.formats import instance_files, labelme, yolo
from pcnet_jax.data.formats.instance_files import ImageInstances
from pcnet_jax.data.io import mask_files
from pcnet_jax.data.io.image_encoding import encode_image, encode_mask_png
from pcnet_jax.data.result_paths import ResultFileKind
from pcnet_jax.storage import files
from pcnet_jax.visualization import drawing, overlays


def render_result(
    store: ResultStore, record: ResultRecord, annotation: Annotation, image: SourceImage | None, options: OutputOptions
) -> RenderedResult:
    """Encodes a result's files in memory, except the file of its correction. Any thread may call this.

    Args:
        store: provides the classes and paths. Nothing is written to it.
        record: the result's record.
        annotation: the prediction or the correction.
        image: the source image, or None if it is missing. The files that derive from it are then omitted.
        options: the export formats and the class colors.
    """
    label_map, instances = annotation.label_map, annotation.instances
    height, width = label_map.shape
    contents = _render_image_derived_files(store, record, annotation, image, options) if image else {}
    image_instances = ImageInstances(instances, (height, width), annotation.is_reviewed)
    contents["objects"] = files.encode_json(instance_files.to_document(image_instances))
    if record.correction_kind != "mask":
        contents["mask"] = encode_mask_png(label_map)
    if record.needs_labelme_file and record.correction_kind != "labelme":
        image_link = store.get_labelme_image_link(record)
        document = labelme.build_document(instances, (height, width), image_link, annotation.is_reviewed)
        contents["labelme"] = files.encode_json(document)

    areas = mask_files.count_values(label_map)
    class_statistics = tuple(
        ClassStatistics(label, areas.get(label, 0), round(peak_probability, 4))
        for label, peak_probability in annotation.peak_probabilities.items()
    )
    contents_by_name = {record.get_file_name(kind): content for kind, content in contents.items()}
    return RenderedResult(record, contents_by_name, class_statistics)


def _render_image_derived_files(
    store: ResultStore, record: ResultRecord, annotation: Annotation, image: SourceImage, options: OutputOptions
) -> dict[ResultFileKind, bytes]:
    classes = store.classes
    colours = options.get_colors_by_label(classes)
    overlay = overlays.draw_instances(
        image.pixels, annotation.label_map, annotation.instances, colours, annotation.is_reviewed
    )
    encode_source = functools.cache(lambda: yolo.encode_image(image.source, image.pixels))
    encoders: dict[ResultFileKind, Callable[[], bytes]] = {
        "overlay": lambda: encode_image(overlay, "JPEG", quality=90),
        "thumbnail": lambda: drawing.encode_thumbnail(overlay),
        "frame": encode_source,
        "yolo_image": encode_source,
        "yolo_labels": lambda: yolo.encode_labels(annotation.instances, classes),
    }
    return {kind: encoders[kind]() for kind in record.list_image_derived_kinds(options.formats)}
