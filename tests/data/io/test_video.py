"""Probing and decoding of video files."""

import numpy as np
import pytest

from pcnet_jax import PcnetError
from pcnet_jax.data.io import video
from tests.helpers.common import make_shapes_scene
from tests.helpers.videos import FRAME_TIMES, write_video


@pytest.mark.parametrize(
    ("name", "rotation", "codec"),
    [
        ("a.mp4", 0, "h264"),
        ("a.MOV", -90, "h264"),
        ("a.mp4", 180, "h264"),
        ("a.mkv", 90, "h264"),
        ("a.avi", 0, "mpeg4"),
    ],
)
def test_frames_are_upright_and_keep_their_times(tmp_path, name, rotation, codec):
    times = [number / 25 for number in range(10)] if name == "a.avi" else FRAME_TIMES
    path = write_video(tmp_path / name, times, rotation, codec)
    info = video.probe_video(path)
    assert (info.frame_count, info.error_message) == (10, "")
    frames = list(video.read_frames(path, range(0, 10, 3)))
    assert [(frame.number, frame.time) for frame in frames] == [(number, times[number]) for number in (0, 3, 6, 9)]
    for frame in frames:
        errors = [np.abs(frame.pixels - make_shapes_scene(index)[0].astype(int)).mean() for index in range(10)]
        assert np.argmin(errors) == frame.number
        assert min(errors) < 15


def test_playlist_with_video_suffix_is_rejected(tmp_path):
    write_video(tmp_path / "real.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(PcnetError, match="not a whole MP4"):
        video.probe_video(tmp_path / "list.mp4")
