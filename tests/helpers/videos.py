"""Writes small test videos."""

import fractions

import av
import numpy as np

from tests.helpers.common import make_shapes_scene

FRAME_TIMES = [0.0, 0.04, 0.08, 0.2, 0.24, 0.6, 0.64, 0.68, 0.72, 0.76]


def write_video(path, times=FRAME_TIMES, rotation=0, codec="h264", first_scene_index=0):
    """Writes consecutive shapes scenes at `times`, in seconds, with a display rotation of `rotation` degrees."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(codec, rate=25, options={"crf": "4", "bf": "2"}, bit_rate=10**7)
        stream.codec_context.height, stream.codec_context.width = (80, 60) if rotation % 180 else (60, 80)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, time in enumerate(times):
            stored = np.ascontiguousarray(np.rot90(make_shapes_scene(first_scene_index + index)[0], -rotation // 90))
            frame = av.VideoFrame.from_ndarray(stored, "rgb24")
            frame.pts, frame.time_base = round(time * 25), fractions.Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_frames(path, frame, codec="h264", container_format=None, configure=None, **codec_attributes):
    """Writes four copies of a PyAV `frame`. `configure` is called with the stream before encoding."""
    with av.open(str(path), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=25, width=frame.width, height=frame.height, pix_fmt=frame.format.name)
        for name, value in codec_attributes.items():
            setattr(stream.codec_context, name, value)
        if configure:
            configure(stream)
        for index in range(4):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def make_gray_frame(levels):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(levels, np.uint8), "gray").reformat(format="yuv420p")
