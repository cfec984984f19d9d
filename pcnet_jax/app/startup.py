"""Prepares the app's inputs: lists the images, extracts a video's frames, and imports existing labels."""

import collections
import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.batch.inputs.discovery import find_input_files
from pcnet_jax.data import class_names
from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.data.formats import yolo
from pcnet_jax.data.io import video
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.paths import normalize_name
from pcnet_jax.structures.label_maps import IGNORE_INDEX

_log = logging.getLogger(__name__)

_DEFAULT_FRAME_COUNT = 200


def find_images_by_name(directory: Path) -> dict[str, Path]:
    """Returns the images under `directory` by name, and warns about videos, which are skipped.

    An image's name is its relative path without the extension. Images whose names would collide keep the extension.
    """
    stems, skipped_videos = {}, []
    for path, relative_path in find_input_files([directory], ()).items():
        if video.is_video(path):
            skipped_videos.append(relative_path)
        else:
            stems[path] = relative_path.with_suffix("").as_posix()
    if skipped_videos:
        _log.warning(
            "Skipped %d videos (%s). To label a video, pass its path.",
            len(skipped_videos),
            format_truncated_list(skipped_videos, 3),
        )
    if not stems:
        raise PcnetError(f"Found no image in {directory}.")
    stem_counts = collections.Counter(map(normalize_name, stems.values()))
    return {
        stem if stem_counts[normalize_name(stem)] == 1 else stem + path.suffix: path for path, stem in stems.items()
    }


def sample_frames(video_path: Path, label_directory: Path, frame_step: int | None) -> Path:
    """Saves a video's frames as JPEG files. Existing frames are never replaced, because label files refer to them.

    Args:
        video_path: if the video is damaged, the frames before the damage are saved, with a warning.
        label_directory: the frames are saved in its `.frames/`.
        frame_step: the interval in frames. None selects at most `_DEFAULT_FRAME_COUNT` evenly spaced frames.

    Returns:
        The directory of the frames.
    """
    info = video.probe_video(video_path)
    if info.error_message:
        _log.warning("%s", info.error_message)
    frame_directory = label_directory / ".frames"
    hash_path, video_hash = frame_directory / ".video", fingerprints.hash_file(video_path)
    if hash_path.exists() and files.read_text(hash_path) != video_hash:
        raise PcnetError(f"{label_directory} contains the frames of another video; choose another --out.")
    files.write_bytes(hash_path, video_hash.encode())

    def get_frame_path(number: int) -> Path:
        return frame_directory / f"{number:06}.jpg"

    frame_step = frame_step or max(1, math.ceil(info.frame_count / _DEFAULT_FRAME_COUNT))
    missing_numbers = {n for n in range(0, info.frame_count, frame_step) if not get_frame_path(n).exists()}
    try:
        frames = video.read_frames(video_path, missing_numbers)
        for frame in tqdm(frames, total=len(missing_numbers), leave=False, disable=None):
            files.write_bytes(get_frame_path(frame.number), yolo.encode_image(frame.pixels, frame.pixels))
    except PcnetError as error:
        _log.warning("%s", error)
    return frame_directory


def import_labels(dataset: Dataset, image_paths: Mapping[str, Path], store: LabelStore) -> None:
    """Saves the dataset's annotations as confirmed labels, for the images that have no labels in `store` yet.

    A sample matches the image in `image_paths` that has its path, or else its content.
    """
    name_by_path = {path.resolve(): name for name, path in image_paths.items()}
    names_by_size = collections.defaultdict(list)
    for name, path in image_paths.items():
        names_by_size[path.stat().st_size if path.exists() else 0].append(name)

    def find_image_name(sample: Sample) -> str | None:
        source = sample.get_image_source()
        size = source.stat().st_size if isinstance(source, Path) else len(source)  # type: ignore[arg-type]
        if sample.image_file and (name := name_by_path.get(sample.image_file.resolve())):
            return name
        candidates = names_by_size[size]
        return next((n for n in candidates if fingerprints.hash_file(image_paths[n]) == sample.content_hash), None)

    unmatched_names, imported_count = [], 0
    for sample in tqdm(dataset.samples, unit="image", leave=False, disable=None):
        image_name = find_image_name(sample)
        if image_name is None:
            unmatched_names.append(sample.name)
        elif image_name not in store.entries:
            _import_sample(dataset, sample, image_name, store)
            imported_count += 1
    _log.info("Imported the labels of %d images from %s.", imported_count, dataset.name)
    if unmatched_names:
        _log.warning(
            "Skipped %d samples that match none of the images (%s).",
            len(unmatched_names),
            format_truncated_list(unmatched_names, 3),
        )


def _import_sample(dataset: Dataset, sample: Sample, image_name: str, store: LabelStore) -> None:
    instances, image_shape = dataset.read_instances(sample)
    name_by_label = {IGNORE_INDEX: class_names.IGNORE}
    for label in sorted({instance.label for instance in instances} - {IGNORE_INDEX}):
        name_by_label[label] = _get_or_add_class(dataset.classes[label], store)
    named_instances = [dataclasses.replace(instance, name=name_by_label[instance.label]) for instance in instances]
    store.write(image_name, ImageAnnotations(image_shape, "confirmed", named_instances))


def _get_or_add_class(name: str, store: LabelStore) -> str:
    """Returns the store's class that equals `name` apart from case and whitespace, and adds it if there is none."""
    folded_name = class_names.fold_name_case(" ".join(name.split()))
    for existing_name in store.classes:
        if class_names.fold_name_case(existing_name) == folded_name:
            return existing_name
    return store.add_class(name)
