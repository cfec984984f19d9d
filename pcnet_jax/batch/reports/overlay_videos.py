"""Writes the overlay video of a segmented video."""

from collections.abc import Iterator, Mapping

import numpy as np

from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data.io import video
from pcnet_jax.visualization import overlays


def write_overlay_video(store: ResultStore, records: Mapping[int, ResultRecord], options: OutputOptions) -> None:
    """Writes one video's overlay, unless it is up to date.

    It is drawn from the frames' stored masks and instances, so resuming an interrupted run needs no inference.

    Args:
        store: the results directory.
        records: the video's finished results, by frame index.
        options: provides the class colors.
    """
    first_record = next(iter(records.values()))
    if store.directory.is_unmodified(first_record.overlay_name):
        return
    colours = options.get_colors_by_label(store.classes)

    def draw_frames() -> Iterator[video.VideoFrame]:
        for frame in video.read_frames(store.get_source_path(first_record), records):
            record = records[frame.number]
            label_map = store.read_label_map(record)
            instances, _, is_reviewed = store.read_instances(record)
            overlay = overlays.draw_instances(frame.pixels, label_map, instances, colours, is_reviewed)
            yield frame._replace(pixels=np.asarray(overlay))

    with store.directory.open_for_writing(first_record.overlay_name) as temporary_path:
        video.write_mp4(temporary_path, draw_frames())
