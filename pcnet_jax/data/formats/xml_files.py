"""Reads XML annotations: CVAT's single file for a dataset, or PASCAL VOC's file for each image."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pcnet_jax.data import class_names, discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample, make_constant_fn
from pcnet_jax.data.formats import class_labels, cvat_xml, shapes, voc, voc_xml
from pcnet_jax.data.formats.shapes import ImageShape, Shape
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import files

_CVAT_ROOT_TAG = "annotations"
_VOC_ROOT_TAG = "annotation"
_FORMAT_NAME = "CVAT or VOC XML"


class _XmlEntry(NamedTuple):
    """The annotations of one image.

    Attributes:
        name: the relative path, with its suffix, of the image (CVAT) or the XML file (VOC).
        xml_file: the file that has the annotations.
        image_file: None if the image was not found.
        image_shape: the (height, width) that the coordinates refer to.
        class_names: the class name of each object.
        parse_shapes: returns the shapes in back-to-front order, from the label of each class name.
        is_unannotated: whether CVAT lists the image with neither objects nor tags.
    """

    name: str
    xml_file: Path
    image_file: Path | None
    image_shape: ImageShape
    class_names: list[str]
    parse_shapes: Callable[[Mapping[str, int]], list[Shape]]
    is_unannotated: bool = False


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads one XML file, or those in a directory or its `annotations/` or `labels/`."""
    root = path if path.is_dir() else path.parent
    entries, expected_image_files = _read_entries(path, options.split)
    if not entries:
        return None
    used_names = class_labels.filter_foreground_names(name for entry in entries for name in entry.class_names)
    classes = class_labels.assign_labels(used_names, options.classes or class_names.find_class_list(root))
    label_by_name = {name: label for label, name in classes.items()}

    paired_files = discovery.collect_unique_images(
        (entry.name, entry.image_file) for entry in entries if entry.image_file
    )
    problems = [
        f"{entry.name} is listed in {entry.xml_file} but was not found" for entry in entries if not entry.image_file
    ]
    problems += [f"{file} has no labels" for file in expected_image_files if file not in paired_files]
    return Dataset(
        name=root.name,
        format_name=_FORMAT_NAME,
        mask_description=shapes.MASK_DESCRIPTION,
        classes=classes,
        samples=[_build_sample(entry, entry.image_file, label_by_name) for entry in entries if entry.image_file],
        problems=problems,
        lists_every_image=any(entry.is_unannotated for entry in entries),
    )


def _parse_xml(file: Path) -> Element:
    try:
        # ElementTree fetches no external entities, and expat limits entity expansion.
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise PcnetError(f"{file} is not valid XML ({error}); export it again.") from error


def _iter_cvat_entries(file: Path, document: Element, split: str) -> Iterator[_XmlEntry]:
    if document.find("track") is not None:
        raise PcnetError(f"{file} has video tracks; export it as `CVAT for images`, with the images.")
    for image in document.findall("image"):
        name, subset = image.attrib["name"], image.get("subset", "")
        if split and not discovery.is_split(subset, split):
            continue
        image_directories = [file.parent / "images" / subset, file.parent / "images", file.parent]
        image_shape = int(image.attrib["height"]), int(image.attrib["width"])
        yield _XmlEntry(
            name=name,
            xml_file=file,
            image_file=discovery.find_referenced_image(name, image_directories),
            image_shape=image_shape,
            class_names=cvat_xml.parse_class_names(image),
            parse_shapes=functools.partial(cvat_xml.parse_shapes, image, image_shape),
            is_unannotated=len(image) == 0,
        )


def _build_voc_entry(file: Path, document: Element, stem: str, image_by_stem: Mapping[str, Path]) -> _XmlEntry:
    # An image with the XML file's stem takes precedence, because `filename` is stale after files are renamed.
    reference = document.findtext("filename") or file.name
    image_file = image_by_stem.get(stem) or discovery.find_referenced_image(reference, [file.parent])
    height, width = (int(float(document.findtext(f"size/{key}") or 0)) for key in ("height", "width"))
    if image_file and not (height and width):
        height, width = images.read_image_shape(image_file)
    return _XmlEntry(
        name=f"{stem}.xml",
        xml_file=file,
        image_file=image_file,
        image_shape=(height, width),
        class_names=voc_xml.parse_class_names(document),
        parse_shapes=functools.partial(voc_xml.parse_shapes, document),
    )


def _read_entries(path: Path, split: str) -> tuple[list[_XmlEntry], list[Path]]:
    """Returns the entries of `split`, and the images that are expected to have one, if a whole directory is read."""
    root = path if path.is_dir() else path.parent
    xml_directory = image_directory = root
    if not path.is_dir():
        xml_files = [path]
    elif subdirectory := discovery.find_subdirectory(root, ("annotations", "labels"), {".xml"}):
        xml_directory = subdirectory
        image_directory = discovery.find_subdirectory(root, voc.VOC_IMAGE_DIRECTORY_NAMES) or root
        xml_files = discovery.list_files(xml_directory, {".xml"})
    else:
        xml_files = discovery.list_files(root, {".xml"}, recurse=False)
    image_files = discovery.list_files(image_directory) if xml_files else []
    image_by_stem = {discovery.get_relative_stem(image_directory, file): file for file in image_files}

    documents = {file: _parse_xml(file) for file in xml_files}
    cvat_files = [file for file, document in documents.items() if document.tag == _CVAT_ROOT_TAG]
    if len(cvat_files) > 1:
        raise PcnetError(f"{path} has several CVAT files ({format_truncated_list(cvat_files)}); pass one of them.")
    has_split_files = split and (root / "ImageSets").is_dir()
    split_ids = set(voc.read_split_ids(root, split, "Main")) if has_split_files else set()
    entries: list[_XmlEntry] = []
    for file, document in documents.items():
        with files.wrap_parse_errors(file, _FORMAT_NAME):
            if document.tag == _CVAT_ROOT_TAG:
                entries += _iter_cvat_entries(file, document, split)
            elif document.tag == _VOC_ROOT_TAG and (not split or file.stem in split_ids):
                stem = discovery.get_relative_stem(xml_directory, file)
                entries.append(_build_voc_entry(file, document, stem, image_by_stem))
    return entries, image_files if path.is_dir() and not split else []


def _read_shapes(entry: _XmlEntry, label_by_name: Mapping[str, int]) -> tuple[list[Shape], ImageShape]:
    with files.wrap_parse_errors(entry.xml_file, _FORMAT_NAME):
        images.check_size(*entry.image_shape, entry.name)
        parsed_shapes = entry.parse_shapes(label_by_name)
        for shape in parsed_shapes:
            shapes.validate_shape(shape, entry.image_shape)
    return parsed_shapes, entry.image_shape


def _build_sample(entry: _XmlEntry, image_file: Path, label_by_name: Mapping[str, int]) -> Sample:
    sample = shapes.build_sample(
        name=discovery.parse_stem(entry.name),
        read_shapes=functools.partial(_read_shapes, entry, label_by_name),
        get_image_source=make_constant_fn(image_file),
        image_file=image_file,
        label_file=entry.xml_file,
    )
    return dataclasses.replace(sample, is_unannotated=entry.is_unannotated)
