"""Converts datasets to TFDS records, from which training reads them.

Only training imports this module, because ArrayRecord cannot be imported on Windows.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from tqdm import tqdm

from pcnet_jax.data.dataset import Dataset, Sample
from pcnet_jax.storage.fingerprints import compute_fingerprint, compute_stored_fingerprint
from pcnet_jax.structures.label_maps import LabelMap
from pcnet_jax.training import record_cache

_log = logging.getLogger(__name__)

# Part of the cache key. Increment it when the records' fields or encoding, or the builder's class name, change.
_RECORD_VERSION = 3
_CONTENT_FINGERPRINT_FILE_NAME = "content.txt"


class PreparedDataset(NamedTuple):
    """A dataset whose samples read from records.

    Attributes:
        dataset: the samples, in their original order.
        content_fingerprint: covers the images and labels, and not their paths. Work directories store it.
    """

    dataset: Dataset
    content_fingerprint: str


class SampleRecordBuilder(tfds.core.GeneratorBasedBuilder):  # type: ignore[misc]
    """Writes one record for each sample, without shuffling.

    `image` is the image file's bytes. `labels` is the EXIF-aligned uint16 label map as a zlib-compressed `.npy` file,
    which decodes faster than a PNG. TFDS's image feature is not used, because it silently converts label maps to
    colors when OpenCV is installed.
    """

    VERSION = tfds.core.Version(f"{_RECORD_VERSION}.0.0")

    def __init__(self, samples: Sequence[Sample], **builder_arguments: Any) -> None:
        self._samples = samples
        self.sample_fingerprints: list[str] = []
        super().__init__(file_format="array_record", **builder_arguments)

    def _info(self) -> Any:
        raw_bytes = tfds.features.Tensor(shape=(), dtype=np.bytes_)
        features = tfds.features.FeaturesDict({"name": tfds.features.Text(), "image": raw_bytes, "labels": raw_bytes})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, sample in enumerate(tqdm(self._samples, unit="image", leave=False, disable=None)):
            source = sample.get_image_source()
            image_bytes = source.read_bytes() if isinstance(source, Path) else source
            # This also decodes the image, so that a corrupt file fails now and not hours into the run.
            _, labels = sample.read()
            labels = np.ascontiguousarray(labels, "<u2")
            self.sample_fingerprints.append(compute_stored_fingerprint(image_bytes, labels.data))
            yield index, {"name": sample.name, "image": image_bytes, "labels": _encode_labels(labels)}


def _encode_labels(labels: LabelMap) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, labels)
    return zlib.compress(buffer.getvalue(), level=1)


def _decode_labels(encoded_labels: bytes) -> LabelMap:
    return np.load(io.BytesIO(zlib.decompress(encoded_labels)))


class _RecordReader:
    """Reads a record's fields from any thread. It can be pickled, for worker processes."""

    _lock = threading.Lock()  # A TFDS data source opens its readers lazily, and is not thread-safe.

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_record: dict[int, dict[str, bytes]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _RecordReader, (self._directory,)

    @functools.cached_property
    def _data_source(self) -> Any:
        return SampleRecordBuilder((), data_dir=self._directory).as_data_source(split="train")

    def _read_record(self, index: int) -> dict[str, bytes]:
        """Returns a record, and caches it, because its image and its labels are read in consecutive calls."""
        with self._lock:
            if index not in self._last_record:
                self._last_record = {index: self._data_source[index]}
            return self._last_record[index]

    def read_image(self, index: int) -> bytes:
        return bytes(self._read_record(index)["image"])

    def read_labels(self, index: int) -> LabelMap:
        return _decode_labels(self._read_record(index)["labels"])


def _write_records(dataset: Dataset, directory: Path) -> None:
    _log.info("Preparing %s for training; this happens once.", dataset.name)
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints download messages and three nested progress bars.
        builder = SampleRecordBuilder(dataset.samples, data_dir=directory)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    (directory / _CONTENT_FINGERPRINT_FILE_NAME).write_text(compute_stored_fingerprint(builder.sample_fingerprints))


def prepare_dataset(dataset: Dataset) -> PreparedDataset:
    """Writes `dataset` to the record cache unless it is already there. An edit to any of its files is a cache miss."""
    paths = dataset.list_files()
    dataset_key = compute_fingerprint(directory=os.path.commonpath(paths) if paths else "", name=dataset.name)
    version_key = compute_fingerprint(version=_RECORD_VERSION, dataset=dataset.compute_fingerprint())
    directory = record_cache.get_or_build(dataset_key, version_key, functools.partial(_write_records, dataset))

    reader = _RecordReader(directory)
    samples = [
        dataclasses.replace(
            sample,
            get_image_source=functools.partial(reader.read_image, index),
            read_label_map=functools.partial(reader.read_labels, index),
            read_instances=None,
            prompt_annotations=None,
        )
        for index, sample in enumerate(dataset.samples)
    ]
    content_fingerprint = (directory / _CONTENT_FINGERPRINT_FILE_NAME).read_text()
    return PreparedDataset(dataclasses.replace(dataset, samples=samples), content_fingerprint)
