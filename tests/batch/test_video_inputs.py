"""Batch segmentation of videos."""

import av
import numpy as np
import pytest

from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.data.io import video
from tests.helpers.common import load_image, run_cli
from tests.helpers.results import add_labelme_rectangle, rasterize_coco, read_class_name_mask, read_csv_rows
from tests.helpers.videos import FRAME_TIMES, write_video


@pytest.fixture
def run_job(tmp_path, tiny_segmenter, shapes_dataset):
    """Returns a function that segments `tmp_path/in`, and gives the report's counts and failures."""

    def run(**options):
        report = BatchJob(tiny_segmenter, tiny_segmenter.encode(shapes_dataset), tmp_path / "out", **options).run(
            [tmp_path / "in"]
        )
        return report.segmented_count, report.up_to_date_count, report.reviewed_count, report.failures

    return run


def test_video_job_writes_masks_rows_and_overlay_and_resumes(tmp_path, run_job, tiny_segmenter, shapes_dataset):
    path, output_directory = write_video(tmp_path / "in" / "run.mp4", rotation=-90), tmp_path / "out"
    assert run_job(frame_step=3) == (4, 0, 0, [])
    assert sorted(
        {(row["image"], int(row["frame"]), float(row["time"])) for row in read_csv_rows(output_directory)}
    ) == [("run.mp4", number, FRAME_TIMES[number]) for number in (0, 3, 6, 9)]
    assert run_job() == (6, 4, 0, [])
    assert run_job(frame_step=5) == (0, 10, 0, [])
    support = tiny_segmenter.encode(shapes_dataset)
    for number, _, pixels in video.read_frames(path, range(10)):
        np.testing.assert_array_equal(
            load_image(output_directory / "masks" / "run" / f"{number:06}.png"),
            tiny_segmenter.segment(pixels, support).mask,
        )
    with av.open(str(output_directory / "overlays" / "run.mp4")) as overlay:
        assert [(round(frame.time, 3), frame.height) for frame in overlay.decode()] == [
            (time, 60) for time in FRAME_TIMES
        ]

    path.rename(path.with_name("moved.mp4"))
    assert run_job() == (0, 10, 0, [])
    assert {row["image"] for row in read_csv_rows(output_directory)} == {"moved.mp4"}
    assert [path.name for path in (*output_directory.glob("masks/*"), *output_directory.glob("overlays/*"))] == [
        "moved",
        "moved.mp4",
    ]
    write_video(path.with_name("moved.mp4"), FRAME_TIMES[:2], first_scene_index=5)
    assert run_job() == (2, 0, 0, [])
    assert len(list((output_directory / "masks").rglob("*.png"))) == 2


def test_labelme_correction_applies_to_video_frame(tmp_path, run_job):
    write_video(tmp_path / "in" / "run.mkv", FRAME_TIMES[:3])
    output_directory = tmp_path / "out"
    run_job(formats=["labelme", "coco"])
    previous_overlay = (output_directory / "overlays" / "run.mp4").read_bytes()
    expected = add_labelme_rectangle(output_directory / "labelme" / "run" / "000001.json", "dent")
    assert run_job() == (0, 3, 1, [])
    np.testing.assert_array_equal(read_class_name_mask(output_directory, "run/000001"), expected)
    assert [load_image(path).shape for path, _ in rasterize_coco(output_directory)] == [(60, 80, 3)] * 3
    assert (output_directory / "overlays" / "run.mp4").read_bytes() != previous_overlay


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mkv", "h264"), ("a.avi", "mpeg4")])
def test_truncated_video_reports_error_and_keeps_readable_frames(
    tmp_path, tiny_export, shapes_dataset, capsys, name, codec
):
    path = write_video(tmp_path / "in" / name, [number / 25 for number in range(30)], codec=codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "in" / "empty.mov").write_bytes(b"")
    for _ in range(2):
        assert (
            run_cli(
                "segment", f"--model={tiny_export}", f"--support={shapes_dataset}", f"--out={tmp_path}/out", path.parent
            )
            == 1
        )
        errors = capsys.readouterr().err
        assert f"{name} is corrupt or truncated" in errors
        assert "empty.mov is not a whole" in errors
        assert 10 <= len(list((tmp_path / "out" / "masks" / "a").iterdir())) <= 16
        assert (tmp_path / "out" / "overlays" / "a.mp4").exists()
