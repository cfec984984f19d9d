"""Loads a dataset: detects its format, and applies the read options."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pcnet_jax.data import class_merging, discovery, review
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.formats import (
    class_directories,
    coco,
    labelme,
    mask_directories,
    mvtec,
    patterns,
    voc,
    xml_files,
    yolo,
)
from pcnet_jax.data.io import images
from pcnet_jax.data.synthetic import generators
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import files

_log = logging.getLogger(__name__)

_Reader = Callable[[Path, ReadOptions], Dataset | None]

# The first reader that recognizes a path is used.
_DIRECTORY_READERS: Sequence[_Reader] = (
    patterns.read_dataset,
    voc.read_dataset,
    mvtec.read_dataset,
    mask_directories.read_dataset,
    yolo.read_dataset,
    coco.read_dataset,
    labelme.read_dataset,
    mask_directories.read_side_by_side,
    class_directories.read_dataset,
    xml_files.read_dataset,
    yolo.read_side_by_side,
)
_FILE_READERS_BY_SUFFIX: dict[str, Sequence[_Reader]] = {
    ".json": (coco.read_dataset, labelme.read_dataset),
    ".xml": (xml_files.read_dataset,),
    **dict.fromkeys(yolo.YAML_SUFFIXES, (yolo.read_dataset,)),
}


def load_dataset(source: files.PathLike, options: ReadOptions | None = None, root: files.PathLike = "") -> Dataset:
    """Loads a dataset in any supported format.

    Args:
        source: a directory or an annotation file. If no such path exists, it may name a synthetic dataset, such as
            "cabin", which is generated into the cache on first use.
        options: how to read the files. Synthetic datasets ignore them.
        root: the directory that a relative `source` is in.

    Returns:
        A dataset with at least one sample.

    Raises:
        PcnetError: if the format is not recognized, or a file is malformed.
    """
    path = Path(os.path.abspath(Path(root, Path(source).expanduser())))
    generator = None if path.exists() else _find_generator(str(source), root)
    if generator:
        directory = generators.materialize_dataset(str(source).partition(":")[0], generator)
        return dataclasses.replace(_read_path(directory, ReadOptions()), is_synthetic=True)

    options = options or ReadOptions()
    if options.boxes not in ("outline", "fill"):
        raise PcnetError(f"boxes must be outline or fill, got {options.boxes!r}.")
    if options.unannotated not in ("auto", "negative", "skip"):
        raise PcnetError(f"unannotated must be auto, negative or skip, got {options.unannotated!r}.")
    dataset = class_merging.merge_duplicate_classes(_read_path(path, options))
    if options.unannotated == "skip" or (options.unannotated == "auto" and dataset.lists_every_image):
        dataset = _skip_unannotated(dataset)
    if bands := images.validate_bands(options.bands):
        dataset = _select_bands(dataset, bands)
    if options.boxes == "fill" and dataset.prompt_count:
        dataset = _discard_prompts(dataset)
    return dataset


def load_support_dataset(source: files.PathLike, options: ReadOptions | None = None) -> Dataset:
    """Loads a support set, by default without its unannotated images.

    From a results directory, only the reviewed samples are loaded, unless there are none.
    """
    dataset = load_dataset(source, (options or ReadOptions()).skip_unannotated_by_default())
    reviewed = review.select_reviewed(dataset)
    if not reviewed.samples:
        _log.warning("The support examples in %s are predictions that nobody has reviewed.", source)
        return dataset
    if unreviewed_count := len(dataset.samples) - len(reviewed.samples):
        _log.warning("Skipped in %s: %d predictions that nobody has reviewed.", source, unreviewed_count)
    return reviewed


def _find_generator(name: str, root: files.PathLike) -> generators.SceneGenerator | None:
    """Returns the generator for a built-in name, `pasted:OBJECTS+BACKGROUNDS`, `marks:IMAGES` or `cabin:COUNT`."""
    if match := re.fullmatch(r"pasted:(.+)\+(.+)", name):
        objects, backgrounds = load_dataset(match[1], root=root), load_dataset(match[2], root=root)
        return generators.create_copy_paste_generator(objects, backgrounds)
    if match := re.fullmatch(r"marks:(.+)", name):
        return generators.create_texture_target_generator(load_dataset(match[1], root=root))
    if match := re.fullmatch(r"cabin:([1-9]\d{0,3})", name):
        return generators.BUILT_IN_GENERATORS["cabin"]._replace(scene_count=int(match[1]), input_fingerprint=match[1])
    return generators.BUILT_IN_GENERATORS.get(name)


def _skip_unannotated(dataset: Dataset) -> Dataset:
    """Drops the unannotated samples, unless all samples are unannotated."""
    annotated_samples = [sample for sample in dataset.samples if not sample.is_unannotated]
    skipped_names = [sample.name for sample in dataset.samples if sample.is_unannotated]
    if not annotated_samples or not skipped_names:
        return dataset
    _log.warning(
        "Skipped in %s: %d images without annotations (%s). If they contain no class, pass --unannotated=negative.",
        dataset.name,
        len(skipped_names),
        format_truncated_list(skipped_names, 3),
    )
    problems = [*dataset.problems, *(f"{name} has no annotations" for name in skipped_names)]
    return dataclasses.replace(dataset, samples=annotated_samples, problems=problems)


def _select_bands(dataset: Dataset, bands: tuple[int, ...]) -> Dataset:
    samples = [dataclasses.replace(sample, bands=bands) for sample in dataset.samples]
    mask_description = f"{dataset.mask_description}; bands {format_truncated_list(bands)}"
    return dataclasses.replace(dataset, samples=samples, mask_description=mask_description)


def _discard_prompts(dataset: Dataset) -> Dataset:
    """Leaves boxes and points filled as drawn, so that SAM does not replace them."""
    samples = [dataclasses.replace(sample, prompt_annotations=None) for sample in dataset.samples]
    mask_description = f"{dataset.mask_description}; boxes and points are filled"
    return dataclasses.replace(dataset, samples=samples, mask_description=mask_description)


def _read_path(path: Path, options: ReadOptions) -> Dataset:
    """Reads `path` with the first reader that recognizes it, or else its subdirectory for `options.split`."""
    if not path.exists():
        raise PcnetError(f"{path} does not exist.")
    readers = _DIRECTORY_READERS if path.is_dir() else _FILE_READERS_BY_SUFFIX.get(path.suffix.lower(), ())
    dataset = next(filter(None, (read(path, options) for read in readers)), None)
    if dataset is None:
        if path.is_dir() and options.split:
            split_directory = discovery.get_split_directory(path, options.split)
            if split_directory.is_dir():
                return _read_path(split_directory, dataclasses.replace(options, split=""))
        raise PcnetError(_describe_unrecognized_path(path))
    if not dataset.samples:
        reason = format_truncated_list(dataset.problems, 2) or "it lists none"
        raise PcnetError(f"{path} has no usable image: {reason}.")
    if dataset.problems:
        _log.warning("Skipped in %s: %s.", dataset.name, format_truncated_list(dataset.problems, 3))
    return dataset


def _is_label_studio_export(file: Path) -> bool:
    tasks = files.read_json(file)
    first_task = tasks[0] if isinstance(tasks, list) and tasks else None
    return isinstance(first_task, dict) and ("data" in first_task or "annotator" in first_task)


def _describe_unrecognized_path(path: Path) -> str:
    """Returns the error message for a path that no reader recognizes."""
    if splits := sorted(name for name in discovery.SPLITS if (path / name).is_dir()):
        return f"{path} is split into {format_truncated_list(splits)}; pass one split, such as {path / splits[0]}."
    for file in discovery.list_files(path, {".json"}, recurse=False) if path.is_dir() else [path]:
        if (path.is_dir() or file.suffix == ".json") and _is_label_studio_export(file):
            return (
                f"{file} is in Label Studio's native JSON format, which is not supported; export `COCO with Images`, "
                "or `Brush labels to COCO` for brush labels."
            )
    return (
        f"Found no labelled images in {path}. The simplest layout is images/ and masks/, with the same file names "
        "in both."
    )
