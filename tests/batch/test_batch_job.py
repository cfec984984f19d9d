"""`BatchJob` with colliding names, unusual inputs, failures, and results from previous releases."""

import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from pcnet_jax import Segmenter
from pcnet_jax.batch.executor import multihost
from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.batch.inputs.listing import list_inputs
from pcnet_jax.batch.planner.actions import ArchiveResult
from pcnet_jax.batch.planner.file_view import FileView
from pcnet_jax.batch.planner.planning import plan_actions
from pcnet_jax.batch.planner.request import BatchRequest, DirectoryState
from pcnet_jax.batch.state.result_store import open_result_store
from pcnet_jax.data import result_paths
from pcnet_jax.data.class_names import build_palette
from pcnet_jax.data.io import video
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.inference import trained_model
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint
from tests.helpers.common import load_image, make_noise_image, make_shapes_scene, save_image
from tests.helpers.results import add_labelme_rectangle, assert_outputs_consistent, read_csv_rows
from tests.helpers.videos import FRAME_TIMES, make_gray_frame, write_frames, write_video

RESULTS = Path("out")


@pytest.fixture(scope="module")
def tiny_support(tiny_segmenter):
    return tiny_segmenter.encode(*make_shapes_scene(0))


@pytest.fixture
def run_job(tmp_path, tiny_segmenter, tiny_support, monkeypatch):
    """Enters `tmp_path`, and returns a function that segments `in/`, or its arguments, into `out/`."""
    monkeypatch.chdir(tmp_path)

    def run(*inputs, segmenter=tiny_segmenter, **options):
        return BatchJob(segmenter, tiny_support, Path("out"), **options).run(list(map(Path, inputs or ["in"])))

    return run


def save_scene(path, scene_index=4, **options):
    return save_image(Path(path), make_shapes_scene(scene_index)[0], **options)


def read_output_files():
    return {path: path.read_bytes() for path in RESULTS.rglob("*") if path.is_file()}


def assert_counts(report, *, segmented, up_to_date):
    assert (report.segmented_count, report.up_to_date_count) == (segmented, up_to_date)
    assert (report.reviewed_count, report.failures) == (0, [])


def test_planning_changes_no_file(run_job):
    for name in "abc":
        save_scene(f"in/{name}.png", ord(name))
    run_job(formats=["labelme"])
    add_labelme_rectangle(RESULTS / "labelme/a.json", "dent")
    Path("in/b.png").rename("in/renamed.png")
    Path("in/c.png").unlink()
    relative_paths = {path.absolute(): Path(path.name) for path in sorted(Path("in").iterdir())}
    inputs = list_inputs(relative_paths, frame_step=1).inputs
    request = BatchRequest(
        classes={1: "red"},
        settings_fingerprint="other settings",
        equivalent_fingerprints=(),
        build_id="",
        correction_fingerprint="",
        label_files={},
    )
    with open_result_store(RESULTS) as store:
        previous_files = read_output_files()
        plan = plan_actions(DirectoryState(store.list_records(), store.classes), inputs, FileView(store), request)
    assert read_output_files() == previous_files
    assert [record.name for record in plan.records_to_segment] == ["renamed"]
    assert [record.name for record in plan.records_to_correct] == ["a"]
    assert [action.record.name for action in plan.actions if isinstance(action, ArchiveResult)] == ["c"]


@pytest.mark.parametrize("inputs_by_run", [[["day1", "day2"]], [["day1"], ["day2"]]])
def test_videos_with_the_same_file_name_have_distinct_names_in_the_tables(run_job, inputs_by_run):
    for index, directory in enumerate(["day1", "day2"]):
        write_video(Path(directory, "clip.mp4"), FRAME_TIMES[:2], first_scene_index=index)
    for inputs in inputs_by_run:
        run_job(*inputs)
    assert len({row["image"] for row in read_csv_rows(RESULTS)}) == 2
    assert len(assert_outputs_consistent(RESULTS)) == 4


def test_image_named_like_a_frame_has_a_separate_result(run_job):
    write_video(Path("in/clip.mp4"), FRAME_TIMES[:2])
    run_job()
    save_scene("in/clip/000001.jpg")
    assert_counts(run_job(), segmented=1, up_to_date=2)
    assert_counts(run_job(), segmented=0, up_to_date=3)
    assert sorted(assert_outputs_consistent(RESULTS)) == ["clip/000000", "clip/000001", "clip/000001.jpg"]


def test_video_decoded_without_its_aspect_ratio_is_segmented_again(run_job, monkeypatch):
    Path("in").mkdir()
    write_frames(Path("in/wide.mp4"), make_gray_frame(make_noise_image(0)[..., 0]), sample_aspect_ratio=Fraction(2))
    write_video(Path("in/plain.mp4"), FRAME_TIMES[:2])
    with monkeypatch.context() as patch:
        patch.setattr(video, "needs_display_conversion", lambda _: False)
        patch.setattr(video, "to_display_pixels", lambda frame, _: frame.to_ndarray(format="rgb24"))
        run_job()
    assert_counts(run_job(), segmented=4, up_to_date=2)
    assert_counts(run_job(), segmented=0, up_to_date=6)
    assert load_image(RESULTS / "masks/wide/000000.png").shape == (48, 128)


def test_extreme_shapes_and_non_utf8_names_get_every_output(run_job):
    for index, shape in enumerate([(1, 5000), (5000, 1), (1, 1)]):
        save_image(Path(f"in/{index}.png"), make_noise_image(0, shape))
    save_scene(os.fsdecode(b"in/caf\xe9.png"))
    save_scene("in/line\nbreak.png")
    assert_counts(run_job(formats=["yolo", "coco", "labelme"]), segmented=5, up_to_date=0)
    assert len(load_dataset("out/yolo/data.yaml").samples) == 5


def test_unexpected_error_fails_only_its_image(run_job, monkeypatch):
    save_scene("in/a.png")
    save_image(Path("in/b.png"), make_noise_image(0, (9, 9)))
    segment = Segmenter.segment

    def segment_or_fail(segmenter, image, *arguments, **keywords):
        if image.shape[0] == 9:
            raise ZeroDivisionError
        return segment(segmenter, image, *arguments, **keywords)

    monkeypatch.setattr(Segmenter, "segment", segment_or_fail)
    report = run_job()
    assert report.segmented_count == 1
    assert "b.png could not be processed (ZeroDivisionError" in report.failures[0]


def test_rerun_after_a_host_failure_segments_only_the_missing_results(run_job, shapes_dataset, monkeypatch):
    class HostFailure(BaseException):
        pass

    def run_two_hosts_and_fail(store, records, options, segment_shard, _previous_failures):
        segment_shard(store, records[:8:2], options)
        with open_result_store(RESULTS, host_index=1) as worker_store:
            segment_shard(worker_store, records[1:12:2], options)
        raise HostFailure

    with monkeypatch.context() as patch, pytest.raises(HostFailure):
        patch.setattr(multihost, "run_coordinator", run_two_hosts_and_fail)
        run_job(shapes_dataset / "images")
    assert_counts(run_job(shapes_dataset / "images"), segmented=6, up_to_date=10)
    assert len(assert_outputs_consistent(RESULTS)) == 16
    assert [path.name for path in RESULTS.glob(".pcnet-journal*")] == [".pcnet-journal"]


@pytest.mark.parametrize("is_from_previous_release", [False, True])
def test_ultralytics_finds_the_labels_of_images_under_a_directory_called_images(
    run_job, monkeypatch, is_from_previous_release
):
    save_scene("in/day/images/a.png")
    with monkeypatch.context() as patch:
        if is_from_previous_release:
            patch.setattr(result_paths, "to_portable_name", str)
        run_job(formats=["yolo"])
    assert Path("out/yolo/images/day/images/a.jpg").exists() == is_from_previous_release
    assert run_job().segmented_count == 0
    image_path = Path("out/yolo", Path("out/yolo/val.txt").read_text().strip())
    assert [image_path] == list(Path("out/yolo").rglob("*.jpg"))
    ultralytics_label_path = Path("/labels/".join(str(image_path).rsplit("/images/", 1))).with_suffix(".txt")
    assert ultralytics_label_path.read_text()


@pytest.mark.parametrize("location", ["exif", "xmp", "comment", "trailer"])
def test_yolo_images_have_no_metadata(run_job, location):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "secret"
    save_options = {"exif": {"exif": exif}, "xmp": {"xmp": b"secret"}, "comment": {"comment": "secret"}, "trailer": {}}
    path = save_scene("in/a.jpg", **save_options[location])
    if location == "trailer":
        path.write_bytes(path.read_bytes() + b"secret")
    assert b"secret" in path.read_bytes()
    run_job(formats=["yolo"])
    assert not any(b"secret" in content for content in read_output_files().values())


def test_min_area_applies_to_a_corrected_mask(run_job, tiny_export):
    save_scene("in/a.png")
    run_job()
    labels = np.zeros_like(load_image(RESULTS / "masks/a.png"))
    labels[10:30, 10:30] = labels[50, 50:53] = labels[2, 2] = 1
    mask = Image.fromarray(labels)
    mask.putpalette(build_palette().tobytes())
    mask.save(RESULTS / "masks/a.png")
    for min_area, expected_areas in [(0, [400]), (1, [1, 3, 400]), (2, [3, 400])]:
        run_job(segmenter=Segmenter.load(tiny_export, min_area=min_area))
        assert sorted(int(row["area"]) for row in read_csv_rows(RESULTS, "objects.csv")) == expected_areas


def test_rerun_removes_partial_files_and_writes_labelme_until_its_directory_is_removed(run_job):
    save_scene("in/a.png")
    run_job(formats=["labelme"])
    for name in (f"overlays/.{'a' * 32}.part", f".{'b' * 32}.part", "overlays/.notes.part"):
        (RESULTS / name).touch()
    save_scene("in/b.png", 8)
    assert_counts(run_job(), segmented=1, up_to_date=1)
    assert [path.name for path in RESULTS.rglob("*.part")] == [".notes.part"]
    assert (RESULTS / "labelme/b.json").exists()
    shutil.rmtree(RESULTS / "labelme")
    save_scene("in/c.png", 12)
    run_job()
    assert not (RESULTS / "labelme").exists()


def test_bands_have_distinct_fingerprints_and_legacy_fingerprints_still_match(tmp_path, tiny_export, monkeypatch):
    image_path = save_scene(tmp_path / "a.png")

    def compute_without_separators(*parts):
        return compute_stored_fingerprint(*(repr(part).encode() if type(part) is int else part for part in parts))

    def encode_and_segment(bands):
        segmenter = Segmenter.load(tiny_export, bands=bands)
        support = segmenter.encode(*make_shapes_scene(0))
        return segmenter, support, BatchJob(segmenter, support, tmp_path / "out").run([image_path])

    with monkeypatch.context() as patch:
        patch.setattr(trained_model, "compute_stored_fingerprint", compute_without_separators)
        _, legacy_support, _ = encode_and_segment((1, 12, 3))
    segmenter, support, report = encode_and_segment((1, 12, 3))
    assert report.segmented_count == 0
    assert support.model_fingerprint != legacy_support.model_fingerprint
    stored_mask = load_image(tmp_path / "out/masks/a.png")
    np.testing.assert_array_equal(segmenter.segment(image_path, legacy_support).mask, stored_mask)

    other_segmenter, _, report = encode_and_segment((11, 2, 3))
    assert report.segmented_count == 1
    assert other_segmenter.model_fingerprint != segmenter.model_fingerprint
