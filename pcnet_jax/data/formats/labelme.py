"""Reads and writes LabelMe JSON, which has one file of shapes for each image. X-AnyLabeling's variant is read too."""

import base64
import dataclasses
import functools
import urllib.parse
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.formats import class_labels, shapes
from pcnet_jax.data.formats.shapes import ImageShape, Shape
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.data.orientation import TRANSPOSING_ORIENTATIONS, UPRIGHT_ORIENTATION, orient_box, orient_points
from pcnet_jax.errors import PcnetError
from pcnet_jax.runtime.prefetch import parallel_map
from pcnet_jax.storage import files
from pcnet_jax.structures.instances import Instance

_FORMAT_NAME = "LabelMe JSON"
# The file in which `pcnet label` stores the class colors.
APP_METADATA = ".pcnet-label"


def build_document(
    instances: Iterable[Instance], image_shape: tuple[int, ...], image_path: str, is_reviewed: bool = False
) -> dict[str, Any]:
    """Returns a LabelMe document with a polygon for each connected component of each instance.

    Args:
        instances: in back-to-front order. Their ids become `group_id`s.
        image_shape: the (height, width) of the upright image.
        image_path: the image's path, relative to the document.
        is_reviewed: the `reviewed` flag. LabelMe shows it as a checkbox, with which users accept a prediction unedited.
    """
    shape_entries = [
        {
            "label": instance.name,
            "points": vertices.astype(float).tolist(),
            "group_id": instance.id,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
        }
        for instance in instances
        for vertices in instance.polygons
    ]
    return {
        "version": "5.5.0",
        "flags": {"reviewed": is_reviewed},
        "shapes": shape_entries,
        "imagePath": image_path,
        "imageData": None,
        "imageHeight": image_shape[0],
        "imageWidth": image_shape[1],
    }


def is_rejected(document: dict[str, Any]) -> bool:
    """Returns whether a reviewer marked the image as failed in X-AnyLabeling."""
    return document.get("checked") == "failed"


def is_accepted(document: dict[str, Any]) -> bool:
    """Returns whether a reviewer set the `reviewed` flag, or marked the image as checked in X-AnyLabeling."""
    return document.get("checked") is True or bool((document.get("flags") or {}).get("reviewed"))


def _resolve_image_path(file: Path, document: dict[str, Any]) -> Path | None:
    """Returns the image at `imagePath`, or of that name beside `file`, since datasets are moved between machines."""
    image_path = PureWindowsPath(document.get("imagePath") or "")
    candidates = [
        file.parent / image_path.as_posix(),
        file.with_name(image_path.name or file.name),
        file.parent / urllib.parse.unquote(image_path.as_posix()),
    ]
    return next((path for path in candidates if path != file and path.is_file()), None)


def _find_image_file(file: Path, document: dict[str, Any]) -> Path | None:
    """Returns the image with the same stem as `file`, or else the one at `imagePath`, which is stale in a copy."""
    referenced_file = _resolve_image_path(file, document)
    if referenced_file and file.stem in (referenced_file.stem, referenced_file.name):
        return referenced_file
    suffixes = [PureWindowsPath(document.get("imagePath") or "").suffix or ".jpg"]
    directories = [file.parent]
    if referenced_file:
        # Other suffixes are not tried, because a file in another format is more likely a mask than a copy of the image.
        directories.append(referenced_file.parent)
    else:
        suffixes += [variant for suffix in sorted(images.SUFFIXES) for variant in (suffix, suffix.upper())]
    candidates = (directory / f"{file.stem}{suffix}" for directory in directories for suffix in suffixes)
    return next((path for path in candidates if path != file and path.is_file()), referenced_file)


def _read_image_source(file: Path, document: dict[str, Any] | None = None) -> Path | bytes:
    """Returns the embedded `imageData`, or the image file if that data is missing or stale.

    The data is stale if its size differs from the document's, or if `file` was copied from another image's.
    """
    document = document or files.read_json(file)
    image_file = _find_image_file(file, document)
    if not document.get("imageData"):
        if image_file is None:
            raise PcnetError(
                f"{file} has imagePath {document.get('imagePath')!r}, which was not found; put the image beside it."
            )
        return image_file
    image_data = base64.b64decode(document["imageData"])
    declared_sides = sorted(int(document.get(key) or 0) for key in ("imageHeight", "imageWidth"))
    has_declared_size = not all(declared_sides) or sorted(images.read_image_shape(image_data)) == declared_sides
    if image_file and (not has_declared_size or image_file != _resolve_image_path(file, document)):
        return image_file
    if not has_declared_size:
        raise PcnetError(
            f"{file} has `imageData` of another size than its `imageWidth` and `imageHeight` "
            f"({document['imageWidth']} × {document['imageHeight']}); put the image beside it."
        )
    return image_data


def _parse_class_name(shape_entry: dict[str, Any]) -> str:
    return class_names.parse_name(shape_entry["label"])


def _parse_shape_entry(shape_entry: dict[str, Any], label_by_name: Mapping[str, int]) -> list[Shape]:
    """Parses one entry of `shapes`. An entry of several points becomes one shape for each point."""
    label = class_labels.get_label(_parse_class_name(shape_entry), label_by_name)
    kind = shape_entry.get("shape_type") or "polygon"
    points = shapes.parse_coordinates([[x, y] for x, y in shape_entry["points"]], "points")
    group = shape_entry.get("group_id")
    if kind == "mask":
        bitmap = mask_files.read_raw_mask(base64.b64decode(shape_entry["mask"])).values > 0
        return [Shape(label, kind, points, bitmap, group)]
    if kind == "ellipse":
        # The points are two opposite corners of the enclosing box, or all four.
        axes = np.diag(points[1] - points[0]) if len(points) == 2 else np.diff(points.reshape(4, 2)[:3], axis=0)
        return [Shape(label, "polygon", shapes.build_ellipse(points.mean(axis=0), axes / 2), group=group)]
    if kind in ("point", "points"):
        return [Shape(label, "point", point[None], group=group) for point in points]
    return [Shape(label, kind, points, group=group)]


def _find_ignored_orientation(file: Path, document: dict[str, Any], declared_shape: ImageShape) -> int:
    """Returns the EXIF orientation that X-AnyLabeling ignored when it saved a document from `build_document`, or 1.

    X-AnyLabeling then declares the stored size in place of the upright size. It leaves the existing polygons upright,
    but the shapes that the user adds are in stored coordinates.
    """
    is_resaved = "checked" in document and "reviewed" in (document.get("flags") or {})
    height, width = declared_shape
    image_file = _find_image_file(file, document) if is_resaved and height != width else None
    if image_file is None:
        return UPRIGHT_ORIENTATION
    with images.open_image(image_file) as image:
        orientation = images.get_exif_orientation(image)
    is_ignored = orientation in TRANSPOSING_ORIENTATIONS and images.read_image_shape(image_file) == (width, height)
    return orientation if is_ignored else UPRIGHT_ORIENTATION


def _orient_shape(shape: Shape, stored_shape: ImageShape, orientation: int) -> Shape:
    """Maps a shape from the stored image to the upright image."""
    is_from_build_document = shape.kind == "polygon" and shape.group is not None and (shape.points % 1 == 0).all()
    if is_from_build_document:  # It is already upright.
        return shape
    if shape.bitmap is None:
        return shape._replace(points=orient_points(shape.points, stored_shape, orientation))
    x0, y0, x1, y1 = orient_box(shape.bitmap_box, stored_shape, orientation).xyxy
    corner_pixels = np.array([[x0, y0], [x1 - 1, y1 - 1]], float)
    return shape._replace(points=corner_pixels, bitmap=images.apply_exif_orientation(shape.bitmap, orientation))


def read_shapes(file: Path, label_by_name: Mapping[str, int]) -> tuple[list[Shape], ImageShape]:
    """Reads one LabelMe file.

    Args:
        file: the JSON file.
        label_by_name: must contain every name of `read_class_names(file)`.

    Returns:
        The shapes in back-to-front order, and the (height, width) that their coordinates refer to.
    """
    document = files.read_json(file)
    with files.wrap_parse_errors(file, _FORMAT_NAME):
        height, width = document.get("imageHeight"), document.get("imageWidth")
        if height and width:
            image_shape = int(height), int(width)
        else:
            image_shape = images.read_image_shape(_read_image_source(file, document))
        images.check_size(*image_shape, str(file))
        parsed_shapes = [shape for entry in document["shapes"] for shape in _parse_shape_entry(entry, label_by_name)]
        orientation = _find_ignored_orientation(file, document, image_shape)
        if orientation != UPRIGHT_ORIENTATION:
            parsed_shapes = [_orient_shape(shape, image_shape, orientation) for shape in parsed_shapes]
            image_shape = image_shape[::-1]
        for shape in parsed_shapes:
            shapes.validate_shape(shape, image_shape)
    return parsed_shapes, image_shape


@dataclasses.dataclass(frozen=True)
class _LabelMeHeader:
    """The properties of a LabelMe file that are needed before labels are assigned to class names."""

    file: Path
    class_names: frozenset[str]
    image_file: Path | None
    has_image: bool
    is_rejected: bool


def _read_header(file: Path) -> _LabelMeHeader | None:
    """Returns the file's header, or None if it is another kind of JSON."""
    document = files.read_json(file)
    if not isinstance(document, dict) or "shapes" not in document:
        return None
    with files.wrap_parse_errors(file, _FORMAT_NAME):
        image_file = _find_image_file(file, document)
        return _LabelMeHeader(
            file=file,
            class_names=class_labels.filter_foreground_names(map(_parse_class_name, document["shapes"])),
            image_file=image_file,
            has_image=bool(image_file or document.get("imageData")),
            is_rejected=is_rejected(document),
        )


def read_class_names(file: Path) -> frozenset[str]:
    """Returns the foreground class names that the file's shapes use."""
    header = _read_header(file)
    if header is None:
        raise PcnetError(f"{file} is not LabelMe JSON, since it has no `shapes`; save it again.")
    return header.class_names


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads one LabelMe file, or all that are under a directory."""
    directory = discovery.get_split_directory(path, options.split) if path.is_dir() else path.parent
    json_files = discovery.list_files(directory, {".json"}) if path.is_dir() else [path]
    all_headers = [header for header in parallel_map(_read_header, json_files) if header]
    if not all_headers:
        return None
    headers = [header for header in all_headers if not header.is_rejected]
    used_names = {name for header in headers for name in header.class_names}
    classes = class_labels.assign_labels(used_names, options.classes or class_names.find_class_list(directory))
    label_by_name = {name: label for label, name in classes.items()}

    def build_sample(header: _LabelMeHeader) -> Sample:
        return shapes.build_sample(
            name=discovery.get_relative_stem(directory, header.file),
            read_shapes=functools.partial(read_shapes, header.file, label_by_name),
            get_image_source=functools.partial(_read_image_source, header.file),
            image_file=header.image_file,
            label_file=header.file,
        )

    problems = [f"{header.file} has no image" for header in headers if not header.has_image]
    problems += [f"{header.file} is marked as rejected" for header in all_headers if header.is_rejected]
    if path.is_dir():
        paired_files = {header.image_file.resolve() for header in all_headers if header.image_file}
        image_files = discovery.list_files(directory)
        problems += [f"{file} has no labels" for file in image_files if file.resolve() not in paired_files]
    metadata_file = directory / APP_METADATA
    return Dataset(
        name=directory.name,
        format_name="LabelMe",
        mask_description=shapes.MASK_DESCRIPTION,
        classes=classes,
        samples=parallel_map(build_sample, [header for header in headers if header.has_image]),
        problems=problems,
        class_colors=files.read_json(metadata_file)["classes"] if metadata_file.is_file() else {},
    )
