"""Expands input files into inputs. An image file is one input, and so is each frame of a video."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pcnet_jax.data.io import video
from pcnet_jax.errors import PcnetError


class BatchInput(NamedTuple):
    """One image or video frame.

    Attributes:
        path: the absolute path of the image or video file.
        relative_path: the file's path relative to its input directory.
        frame_index: the index of a video frame, or None for an image.
        is_skipped: whether `--every` skips this frame. It then keeps a valid result, but gets no new one.
        needs_display_conversion: whether decoding converts this frame for display. The record's build id includes
            this, so that a result from a release without the conversion is recomputed.
    """

    path: Path
    relative_path: Path
    frame_index: int | None = None
    is_skipped: bool = False
    needs_display_conversion: bool = False

    @property
    def is_frame(self) -> bool:
        return self.frame_index is not None


class InputListing(NamedTuple):
    """The inputs of a run, and an error message for each damaged video."""

    inputs: list[BatchInput]
    error_messages: list[str]


def list_inputs(relative_paths: Mapping[Path, Path], frame_step: int) -> InputListing:
    """Returns an input for each image, and for each readable frame of each video.

    Args:
        relative_paths: maps each file's absolute path to its path relative to its input directory.
        frame_step: frames whose index is not a multiple of this are marked as skipped.
    """
    listing = InputListing([], [])
    for path, relative_path in relative_paths.items():
        if not video.is_video(path):
            listing.inputs.append(BatchInput(path, relative_path))
            continue
        try:
            video_info = video.probe_video(path)
        except PcnetError as error:
            listing.error_messages.append(str(error))
            continue
        if video_info.error_message:
            listing.error_messages.append(video_info.error_message)
        needs_conversion = video_info.frame_count > 0 and video.needs_display_conversion(path)
        for frame_index in range(video_info.frame_count):
            is_skipped = frame_index % frame_step > 0
            listing.inputs.append(BatchInput(path, relative_path, frame_index, is_skipped, needs_conversion))
    return listing
