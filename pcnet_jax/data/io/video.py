"""Reads and writes video files frame by frame. Frames are upright, and numbered from 0 in presentation order."""

import contextlib
import fractions
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.data.io import images
from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.data.io.video_frames import needs_conversion, to_display_pixels
from pcnet_jax.errors import PcnetError

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv"})
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,nut,dv,rm,ivf,yuv4mpegpipe,h264,hevc,m4v"
# Without these, a playlist with a video's suffix could make FFmpeg open other files or the network.
_WHITELIST_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
_OUTPUT_TIME_BASE = fractions.Fraction(1, 90_000)
_DURATION_TOLERANCE_SECONDS = 0.25
_DEFAULT_FRAME_RATE = 25
_BT601_MATRIX = 6  # FFmpeg converts RGB with it; without the tag, players would assume BT.709 for HD


class VideoFrame(NamedTuple):
    """A decoded frame. `number` counts from 0, and `time` is in seconds since the first frame."""

    number: int
    time: float
    pixels: RgbImage


class VideoInfo(NamedTuple):
    """The readable length of a video. `error_message` reports a corrupt tail, whose frames are not counted."""

    frame_count: int
    duration_seconds: float
    error_message: str


def is_video(path: Path) -> bool:
    """Returns whether `path` is a video: by its suffix if that is a known one, and otherwise by its content."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or suffix in images.SUFFIXES or not path.is_file():
        return suffix in SUFFIXES
    with contextlib.suppress(PcnetError), _open_video_stream(path) as stream:
        # Two frames are required, because a camera's raw image may be a one-frame MP4.
        return len(list(itertools.islice(_iter_packets(stream), 2))) == 2
    return False


@contextlib.contextmanager
def _open_video_stream(path: Path) -> Iterator[Any]:
    """Yields the first video stream that is not cover art."""
    import av  # noqa: PLC0415 - slow to import

    try:
        container = av.open(str(path.absolute()), container_options=_WHITELIST_OPTIONS)
    except av.FFmpegError as error:
        raise PcnetError(
            f"{path} is not a whole MP4, MOV, MKV, AVI or similar video ({error.strerror}); replace it."
        ) from error
    with container:
        streams = (stream for stream in container.streams.video if not _is_cover_art(stream))
        stream = next(streams, None)
        if stream is None or stream.codec_context is None:
            raise PcnetError(f"{path} has no decodable video stream; convert it to H.264.")
        images.check_size(stream.codec_context.height, stream.codec_context.width, str(path))
        yield stream


def _is_cover_art(stream: Any) -> bool:
    return bool(stream.disposition & stream.disposition.attached_pic)


def _iter_packets(stream: Any) -> Iterator[Any]:
    """Yields the non-empty packets before the first corrupt one."""
    import av  # noqa: PLC0415

    with contextlib.suppress(av.FFmpegError):
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                break
            if packet.size:
                yield packet


def _get_declared_duration(stream: Any) -> float:
    """Returns the duration in seconds according to the header, or 0 if it has none."""
    if stream.container.format.name == "avi":  # FFmpeg shortens an AVI's duration to match the file's size
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    with contextlib.suppress(KeyError, ValueError):  # Matroska's tag holds the end time
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        return 3600 * hours + 60 * minutes + seconds - float((stream.start_time or 0) * stream.time_base)
    return 0.0


def probe_video(path: Path) -> VideoInfo:
    """Counts the frames and detects truncation from the packets, without decoding them."""
    with _open_video_stream(path) as stream:
        frame_count, duration, max_frame_interval = 0, 0.0, 0.0
        for packet in _iter_packets(stream):
            if packet.is_discard:
                continue
            timestamp = packet.pts if packet.pts is not None else packet.dts or 0
            end_time = float((timestamp - (stream.start_time or 0) + (packet.duration or 0)) * stream.time_base)
            frame_count += 1
            max_frame_interval = max(max_frame_interval, end_time - duration)
            duration = max(duration, end_time)
        declared_duration = _get_declared_duration(stream)
    error_message = ""
    if not frame_count or duration + max_frame_interval + _DURATION_TOLERANCE_SECONDS < declared_duration:
        error_message = f"{path} is corrupt or truncated at {duration:.1f} of its {declared_duration:.1f} seconds."
    return VideoInfo(frame_count, duration, error_message)


def needs_display_conversion(path: Path) -> bool:
    """Returns `needs_conversion` of the first frame, or False if that cannot be decoded."""
    import av  # noqa: PLC0415

    with _open_video_stream(path) as stream, contextlib.suppress(av.FFmpegError, StopIteration):
        return needs_conversion(next(stream.container.decode(stream)), stream.sample_aspect_ratio)
    return False


def read_frames(path: Path, frame_numbers: Collection[int]) -> Iterator[VideoFrame]:
    """Yields the frames in `frame_numbers`, in ascending order.

    Raises:
        PcnetError: if a frame cannot be decoded, after the requested frames before it have been yielded.
    """
    import av  # noqa: PLC0415

    with _open_video_stream(path) as stream:
        start_time, number, last_number = None, -1, max(frame_numbers, default=-1)
        has_timestamps = stream.container.format.name != "avi"  # AVI stores only the order of its frames
        frame_rate = stream.average_rate or _DEFAULT_FRAME_RATE

        def decode_frames() -> Iterator[Any]:
            try:
                for packet in _iter_packets(stream):
                    yield from stream.decode(packet)
            except av.FFmpegError as error:
                yield from stream.decode(None)  # flushes the decoder
                raise PcnetError(f"{path} is corrupt after frame {number} ({error.strerror}).") from error
            yield from stream.decode(None)

        for number, frame in enumerate(decode_frames()):
            timestamp = frame.pts if has_timestamps or not stream.codec_context.has_b_frames else None
            time = float(number / frame_rate if timestamp is None else timestamp * stream.time_base)
            start_time = time if start_time is None else start_time
            if number in frame_numbers:
                pixels = to_display_pixels(frame, stream.sample_aspect_ratio)
                yield VideoFrame(number, round(time - start_time, 4), pixels)
            if number >= last_number:
                break


def write_mp4(path: Path, frames: Iterable[VideoFrame]) -> None:
    """Writes H.264 at the first frame's size, keeping each frame's time."""
    import av  # noqa: PLC0415

    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast", "crf": "20"})
        stream.time_base = stream.codec_context.time_base = _OUTPUT_TIME_BASE
        timestamp = -1
        for frame in frames:
            height, width = frame.pixels.shape[:2]
            padded = np.pad(frame.pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # H.264 needs even sizes
            if timestamp < 0:
                stream.codec_context.height, stream.codec_context.width = padded.shape[:2]
                stream.codec_context.colorspace = _BT601_MATRIX
            timestamp = max(timestamp + 1, round(frame.time / _OUTPUT_TIME_BASE))
            output_frame = av.VideoFrame.from_ndarray(padded, "rgb24")
            output_frame.pts, output_frame.time_base = timestamp, _OUTPUT_TIME_BASE
            container.mux(stream.encode(output_frame))
        if timestamp >= 0:
            container.mux(stream.encode(None))
