"""Computes and writes the pending results of a plan, from the model's predictions or from the user's corrections."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from pcnet_jax.batch.executor.failures import collect_failure, wrap_unexpected_errors
from pcnet_jax.batch.executor.multihost import ShardReport
from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.reports.result_files import render_result
from pcnet_jax.batch.state import annotations
from pcnet_jax.batch.state.annotations import Annotation, PromptMaskFn, SourceImage
from pcnet_jax.batch.state.records import ResultRecord, group_by_video
from pcnet_jax.batch.state.result_store import RenderedResult, ResultStore
from pcnet_jax.data.io import images, video
from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.feature_extractor import Embedding
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.inference.support import Support
from pcnet_jax.runtime import devices, prefetch
from pcnet_jax.storage import fingerprints


class _PendingResult(NamedTuple):
    """A result to compute. A frame comes with its pixels, because a video can be decoded only in order."""

    record: ResultRecord
    frame_pixels: RgbImage | None = None


class _OpenedImage(NamedTuple):
    """A result whose image is decoded, but whose features are not yet computed."""

    record: ResultRecord
    embedding: Embedding


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultProcessor:
    """Computes results on one host. An error in one input does not affect the others.

    Attributes:
        settings_fingerprint: the value to store in each prediction's record.
        label_files: by resolved image path, the LabelMe file that is used instead of a prediction.
        prompt_mask_fn: converts the boxes and points in LabelMe files to masks, or is None to fill them as drawn.
        on_progress, cancellation_token: see `BatchJob`.
    """

    segmenter: Segmenter
    support: Support
    settings_fingerprint: str
    label_files: Mapping[Path, Path]
    prompt_mask_fn: PromptMaskFn | None
    on_progress: Callable[[int, int], None]
    cancellation_token: CancellationToken | None

    def apply_corrections(
        self, store: ResultStore, records: Sequence[ResultRecord], options: OutputOptions
    ) -> list[str]:
        """Derives each result's other files from its edited file, and returns an error message for each failure."""
        failures: list[str] = []
        for pending in _iter_pending_results(store, records, failures):
            with collect_failure(failures), wrap_unexpected_errors(store.get_source_path(pending.record)):
                store.write(self._render_correction(store, pending, options))
        return failures

    def segment_records(
        self, store: ResultStore, records: Sequence[ResultRecord], options: OutputOptions
    ) -> ShardReport:
        """Segments the sources of `records` and writes the results. Decoding, inference and writing are pipelined."""
        failures: list[str] = []

        def iter_rendered_results() -> Iterator[RenderedResult]:
            result_getters = devices.map_on_devices(
                lambda pending: self._open_image(store, pending),
                lambda opened: self._render_prediction(store, opened, options),
                _iter_pending_results(store, records, failures),
            )
            for get_result in tqdm(result_getters, total=len(records), unit="image", leave=False, disable=None):
                with collect_failure(failures):
                    yield get_result()

        segmented_count = 0
        with ThreadPoolExecutor(1) as write_pool:
            for write_future in prefetch.prefetch_map(store.write, iter_rendered_results(), 1, write_pool):
                with collect_failure(failures):
                    write_future.result()
                    segmented_count += 1
                self.on_progress(segmented_count, len(records))
        return ShardReport(segmented_count, failures)

    def _open_image(self, store: ResultStore, pending: _PendingResult) -> _OpenedImage:
        record = pending.record
        if pending.frame_pixels is not None:
            return _OpenedImage(record, self.segmenter.open_image(pending.frame_pixels, cached=False))
        path = store.get_source_path(record)
        # The stat fingerprint is taken before reading, so that the next run detects an edit made in between.
        stat_fingerprint = fingerprints.compute_stat_fingerprint([path]) if path.exists() else ""
        with wrap_unexpected_errors(path):
            embedding = self.segmenter.open_image(path)
            embedding.read_image()  # the overlay needs the pixels, even if the features are cached
        record = record.replace(stat_fingerprint=stat_fingerprint, content_hash=embedding.content_hash)
        return _OpenedImage(record, embedding)

    def _render_prediction(self, store: ResultStore, opened: _OpenedImage, options: OutputOptions) -> RenderedResult:
        record = opened.record.replace(settings_fingerprint=self.settings_fingerprint)
        source_path = store.get_source_path(record)
        with wrap_unexpected_errors(source_path):
            image = self._to_source_image(opened.embedding)
            if label_file := self.label_files.get(source_path.resolve()):
                annotation = self._read_labelme_annotation(store, label_file, image)
            else:
                result = self.segmenter.segment(
                    opened.embedding, self.support, cancellation_token=self.cancellation_token
                )
                annotation = Annotation(result.mask, result.peak_probability, result.objects)
            return render_result(store, record, annotation, image, options)

    def _render_correction(self, store: ResultStore, pending: _PendingResult, options: OutputOptions) -> RenderedResult:
        record = pending.record
        assert record.correction_kind
        edited_path, source_path = store.get_path(record, record.correction_kind), store.get_source_path(record)
        image = None
        if source_path.exists():
            source = source_path if pending.frame_pixels is None else pending.frame_pixels
            image = self._to_source_image(self.segmenter.open_image(source, cached=False))
        if record.correction_kind == "labelme":
            annotation = self._read_labelme_annotation(store, edited_path, image)
        else:
            annotation = annotations.read_mask_annotation(
                edited_path, image, store.classes, self.support, self.segmenter.min_area
            )
        return render_result(store, record, annotation, image, options)

    def _to_source_image(self, embedding: Embedding) -> SourceImage:
        return SourceImage(embedding.source, images.to_rgb8(embedding.read_image(), self.support.intensity_window))

    def _read_labelme_annotation(self, store: ResultStore, path: Path, image: SourceImage | None) -> Annotation:
        return annotations.read_labelme_annotation(path, image, store.classes, self.support, self.prompt_mask_fn)


def _iter_pending_results(
    store: ResultStore, records: Sequence[ResultRecord], failures: list[str]
) -> Iterator[_PendingResult]:
    """Yields the images, and then each video's decoded frames. A decoding error is appended to `failures`."""
    yield from (_PendingResult(record) for record in records if not record.is_frame)
    for frame_records in group_by_video(records):
        video_path = store.get_source_path(next(iter(frame_records.values())))
        if not video_path.exists():
            yield from map(_PendingResult, frame_records.values())
            continue
        with collect_failure(failures):
            for frame_index, time_seconds, pixels in video.read_frames(video_path, frame_records):
                yield _PendingResult(frame_records[frame_index].replace(time_seconds=time_seconds), pixels)
