"""Aspect ratios, rotations, color spaces and containers of videos from phones and cameras."""

import fractions

import av
import numpy as np
import pytest

from pcnet_jax.batch.inputs.discovery import find_input_files
from pcnet_jax.data.io import video
from tests.helpers.common import make_disc_mask
from tests.helpers.videos import make_gray_frame, write_frames

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))


def read_first_frame(path):
    return next(video.read_frames(path, [0])).pixels


def make_flat_frame(rgb, red_weight, blue_weight, size=(64, 48), bit_count=8):
    """Returns limited-range YUV 4:4:4 of a signal from 0 to 1."""
    red, green, blue = rgb
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = [(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)]
    values = (np.array([16 + 219 * luma, *(128 + 224 * np.array(chroma))]) * 2 ** (bit_count - 8)).round()
    frame = av.VideoFrame(*size, "yuv444p" if bit_count == 8 else "yuv444p10le")
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, np.uint8 if bit_count == 8 else np.uint16)[:] = value
    return frame


@pytest.mark.parametrize("ratio", [fractions.Fraction(2), fractions.Fraction(1, 2)])
def test_anamorphic_video_has_square_pixels(tmp_path, ratio):
    expected = make_disc_mask((96, 128), (48, 64), 30)
    stored = expected[:, ::2] if ratio > 1 else expected[::2]
    path = write_frames(tmp_path / "a.mp4", make_gray_frame(255 * stored), sample_aspect_ratio=ratio)
    assert np.mean((read_first_frame(path)[..., 0] > 127) == expected) > 0.99


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_rotates_and_mirrors_frames(tmp_path, degrees, is_mirrored):
    stored = make_disc_mask(centre=(14, 16))
    path = write_frames(
        tmp_path / "a.mp4",
        make_gray_frame(255 * stored),
        configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(stored, degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.mean((read_first_frame(path)[..., 0] > 127) == expected) > 0.99


def test_12_bit_gray_video_spans_black_to_white(tmp_path):
    frame = av.VideoFrame(64, 48, "gray12le")
    np.frombuffer(frame.planes[0], np.uint16).reshape(48, -1)[:, :64] = 4095 * RAMP
    np.testing.assert_allclose(
        read_first_frame(write_frames(tmp_path / "a.mkv", frame, "ffv1"))[..., 0], 255 * RAMP, atol=2
    )


@pytest.mark.parametrize(("size", "weights"), [((1280, 720), (0.2126, 0.0722)), ((640, 480), (0.299, 0.114))])
def test_untagged_video_is_bt709_in_hd_and_bt601_below(tmp_path, size, weights):
    path = write_frames(tmp_path / "a.mkv", make_flat_frame(np.array([200, 30, 30]) / 255, *weights, size), "ffv1")
    np.testing.assert_allclose(read_first_frame(path)[9, 9], (200, 30, 30), atol=3)
    video.write_mp4(tmp_path / "overlay.mp4", video.read_frames(path, [0]))
    np.testing.assert_allclose(read_first_frame(tmp_path / "overlay.mp4")[9, 9], (200, 30, 30), atol=5)


def encode_hdr(rgb, transfer):
    """Maps 8-bit BT.709 to a BT.2100 signal by display light, with white at 203 cd/m² (ITU-R BT.2408)."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * to_bt2020 @ (np.array(rgb) / 255) ** 2.4
    if transfer == "pq":
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


@pytest.mark.parametrize("rgb", [(200, 30, 30), (60, 160, 90), (128, 128, 128)])
@pytest.mark.parametrize(("transfer", "code"), [("pq", 16), ("hlg", 18)])
def test_hdr_video_is_converted_to_bt709(tmp_path, rgb, transfer, code):
    frame = make_flat_frame(encode_hdr(rgb, transfer), 0.2627, 0.0593, bit_count=10)
    tags = {"color_trc": code, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    np.testing.assert_allclose(
        read_first_frame(write_frames(tmp_path / "a.mkv", frame, "ffv1", **tags))[9, 9], rgb, atol=8
    )


@pytest.mark.parametrize(
    ("name", "container_format", "codec"),
    [
        ("a.MTS", "mpegts", "h264"),
        ("a.ts", "mpegts", "h264"),
        ("a.3gp", "3gp", "h264"),
        ("a.flv", "flv", "h264"),
        ("a.mpg", "mpeg", "mpeg2video"),
        ("a.wmv", "asf", "wmv2"),
        ("a.h264", "h264", "h264"),
        ("recording", "mp4", "h264"),
    ],
)
def test_video_is_detected_by_content(tmp_path, name, container_format, codec):
    path = write_frames(tmp_path / name, make_gray_frame(255 * make_disc_mask()), codec, container_format)
    (tmp_path / "source.ts").write_text("let a = 1;")
    assert list(find_input_files([tmp_path], ())) == [path]
    info = video.probe_video(path)
    assert (info.frame_count, info.error_message) == (4, "")
    assert [frame.time for frame in video.read_frames(path, range(4))] == [0, 0.04, 0.08, 0.12]
