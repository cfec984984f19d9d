"""Random sequences of user actions on a project, interleaved with runs that may be killed at any write.

Each generated image has a unique height, which identifies the image that an output file belongs to. Each edit has a
unique id, which is stored in the edited file.
"""

import contextlib
import functools
import itertools
import json
import random
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pcnet_jax import PcnetError
from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.data.class_names import build_palette
from pcnet_jax.storage.journal import OutputDirectory
from tests.helpers.common import load_image, make_shapes_scene, save_image
from tests.helpers.results import (
    add_labelme_rectangle,
    assert_outputs_consistent,
    get_result_name,
    rasterize_coco,
    read_class_name_mask,
)

FILE_NAMES = {
    "images": ["a.png", "a.bmp", "b.png", "B2.png", "c.png", "x/a.png", "x/d.png"],
    "collisions": ["v.mkv", "v.mov", "x/v.mkv", "w.mkv", "v.png", "v/000000.png", "w/000000.png", "v.mkv.png"],
}
# The seeds after each range reproduce past bugs.
SEEDS = {"images": (*range(30), 140, 432, 461, 473), "collisions": (*range(25), 87, 256)}
FAST_SEED_COUNT = 5
LABELME_PATTERN = "labelme/**/*.json"
MASK_PATTERN = "masks/**/*.png"


class SimulatedKill(BaseException):
    pass


class UserEdit(NamedTuple):
    image_height: int
    class_name_mask: np.ndarray


def make_image(height):
    return np.asarray(Image.fromarray(make_shapes_scene(height)[0]).resize((80, height)))


def is_video(path):
    return path.suffix in (".mkv", ".mov")


def write_input(path, height):
    """Writes an image, or a video with one lossless frame."""
    if not is_video(path):
        save_image(path, make_image(height))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=25, width=80, height=height, pix_fmt="bgr0")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(make_image(height), "rgb24")), *stream.encode(None)])


def read_height(path):
    """Returns the image height of an image, a video or a LabelMe file."""
    if path.suffix == ".json":
        return json.loads(path.read_text())["imageHeight"]
    if is_video(path) or path.suffix == ".mp4":
        with av.open(str(path)) as container:
            return container.streams.video[0].codec_context.height
    return len(load_image(path))


@pytest.fixture(scope="module")
def supports(tiny_segmenter):
    """Three supports. The last is the first with its class names swapped."""
    scenes = [(0, {1: "red", 2: "green"}), (4, {1: "red", 3: "blue"}), (0, {1: "green", 2: "red"})]
    return [tiny_segmenter.encode(*make_shapes_scene(scene_index), classes=classes) for scene_index, classes in scenes]


class Project:
    """An input directory, a results directory, and a model of what the results must contain.

    Attributes:
        edits: the edits that the user has not removed or overwritten, by id.
        unprocessed_edit_ids: the edits since the last completed run.
        backup_allowed: the image heights and edit ids whose edits a run may move to the backup directory.
        removed_labelme_heights: the images whose LabelMe file the user removed after a completed run.
        was_interrupted: whether the last run was killed.
    """

    def __init__(self, root, rng, segmenter, supports, file_names):
        self.root, self.rng, self.file_names = root, rng, file_names
        self.segmenter, self.supports, self.support = segmenter, supports, supports[0]
        self.input_directory, self.output_directory = root / "0" / "images", root / "0" / "results"
        self.unique_numbers = itertools.count(30)
        self.edits = {}
        self.unprocessed_edit_ids, self.backup_allowed, self.removed_labelme_heights = set(), set(), set()
        self.was_interrupted = False
        for _ in range(3):
            self.add_or_replace_input()

    def list_inputs(self):
        return sorted(path for path in self.input_directory.rglob("*.*") if path.is_file())

    def list_outputs(self, pattern):
        return sorted(path for path in self.output_directory.glob(pattern) if not path.name.startswith("."))

    def read_edit_ids(self, path):
        if path.suffix == ".json":
            return {shape["description"] for shape in json.loads(path.read_text())["shapes"]} & self.edits.keys()
        with Image.open(path) as image:
            return {image.info.get("edit_id")} & self.edits.keys()

    def discard_edits(self, path):
        """Stops tracking the edits in a file that the user is about to remove or overwrite."""
        for edit_id in self.read_edit_ids(path):
            del self.edits[edit_id]

    def add_or_replace_input(self):
        path = self.input_directory / self.rng.choice(self.file_names)
        if path.exists():
            self.backup_allowed.add(read_height(path))
        write_input(path, next(self.unique_numbers))

    def remove_input(self):
        if len(self.list_inputs()) > 1:
            path = self.rng.choice(self.list_inputs())
            self.backup_allowed.add(read_height(path))
            path.unlink()

    def rename_or_swap_inputs(self):
        source = self.rng.choice(self.list_inputs())
        target_names = [name for name in self.file_names if is_video(Path(name)) == is_video(source)]
        target = self.input_directory / self.rng.choice(target_names)
        target.parent.mkdir(exist_ok=True)
        new_contents = {target: source.read_bytes()}
        if target.exists():
            new_contents[source] = target.read_bytes()
        source.unlink()
        for path, content in new_contents.items():
            path.write_bytes(content)

    def move_directories(self):
        new_parent = self.root / str(next(self.unique_numbers)) / "nested"
        new_parent.mkdir(parents=True)
        selection = self.rng.choice(["inputs", "outputs", "both"])
        if selection != "outputs":
            self.input_directory = self.input_directory.rename(new_parent / "images")
        if selection != "inputs" and self.output_directory.exists():
            self.output_directory = self.output_directory.rename(new_parent / "results")

    def replace_support(self):
        self.support = self.rng.choice(self.supports)

    def edit_output(self):
        paths = self.list_outputs(LABELME_PATTERN) * 2 + self.list_outputs(MASK_PATTERN)
        if not paths:
            return
        path, edit_id = self.rng.choice(paths), f"edit {next(self.unique_numbers)}"
        self.discard_edits(path)
        corner_xy, height = (self.rng.randrange(70), self.rng.randrange(20)), read_height(path)
        if path.suffix == ".json":
            class_name_mask = add_labelme_rectangle(path, self.rng.choice(["red", "dent"]), corner_xy, edit_id)
        else:
            class_name_mask = self.paint_square(path, corner_xy, edit_id)

        superseded_ids = {other_id for other_id, edit in self.edits.items() if edit.image_height == height}
        self.backup_allowed |= superseded_ids
        if superseded_ids & self.unprocessed_edit_ids:
            self.backup_allowed.add(edit_id)  # no run completed between the two edits, so either may apply
        self.edits[edit_id] = UserEdit(height, class_name_mask)
        self.unprocessed_edit_ids.add(edit_id)

    def paint_square(self, mask_path, corner_xy, edit_id):
        """Paints label 1 into a mask file, and returns its class-name mask."""
        labels, (x, y) = load_image(mask_path), corner_xy
        labels[y : y + 4, x : x + 4] = 1
        image, png_info = Image.fromarray(labels), PngInfo()
        image.putpalette(build_palette().tobytes())
        png_info.add_text("edit_id", edit_id)
        save_image(mask_path, image, pnginfo=png_info)
        return read_class_name_mask(self.output_directory, get_result_name(mask_path, self.output_directory / "masks"))

    def remove_output(self):
        patterns = (LABELME_PATTERN, MASK_PATTERN, "overlays/**/*.jpg")
        paths = [path for pattern in patterns for path in self.list_outputs(pattern)]
        if not paths:
            return
        path = self.rng.choice(paths)
        self.discard_edits(path)
        if path.suffix == ".json" and not self.was_interrupted:
            self.removed_labelme_heights.add(read_height(path))
        path.unlink()

    def run_job(self):
        job = BatchJob(self.segmenter, self.support, self.output_directory, formats=["coco", "labelme"])
        return job.run([self.input_directory])

    def run_until_killed(self):
        max_write_count, write_counter = self.rng.randrange(25), itertools.count()

        def write_or_kill(write, *arguments, **keywords):
            if next(write_counter) >= max_write_count:
                raise SimulatedKill
            return write(*arguments, **keywords)

        write_methods = ((OutputDirectory, "append_entry"), (Path, "replace"), (Path, "rename"), (Path, "unlink"))
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedKill, PcnetError):
            for owner, name in write_methods:
                replacement = functools.partial(write_or_kill, getattr(owner, name))
                patch.setattr(owner, name, functools.partialmethod(replacement))
            self.run_job()
        self.was_interrupted = True
        self.assert_no_edit_lost()

    def run_to_completion(self):
        try:
            report = self.run_job()
        except PcnetError as error:
            assert "has corrected masks" in str(error)
            assert any(self.read_edit_ids(path) for path in self.output_directory.glob(MASK_PATTERN))
            return
        assert report.failures == []
        assert report.segmented_count + report.up_to_date_count == len(self.list_inputs())
        self.was_interrupted = False
        self.unprocessed_edit_ids.clear()
        active_edits = self.assert_no_edit_lost()
        assert not list(self.output_directory.rglob("*.part"))

        masks = assert_outputs_consistent(self.output_directory)
        name_by_height = {len(mask): name for name, mask in masks.items()}
        assert len(name_by_height) == len(masks), "an image has two results"
        coco_images = {(path, len(mask)) for path, mask in rasterize_coco(self.output_directory)}
        for input_path in self.list_inputs():
            height = read_height(input_path)
            name = name_by_height[height]
            edited_masks = [edit.class_name_mask for edit in active_edits if edit.image_height == height]
            assert len(edited_masks) <= 1
            np.testing.assert_array_equal(masks[name], edited_masks[0] if edited_masks else self.predict_mask(height))
            self.assert_files_match_input(input_path, name, height, coco_images)

    def assert_files_match_input(self, input_path, name, height, coco_images):
        """Asserts that the result's name, overlay and image links all refer to `input_path`."""
        assert input_path.stem in name
        if is_video(input_path):
            linked_image = self.output_directory / "frames" / f"{name}.jpg"
            overlay_path = self.output_directory / "overlays" / f"{name.rpartition('/')[0]}.mp4"
            assert read_height(overlay_path) == height + height % 2
        else:
            linked_image = input_path
            assert read_height(self.output_directory / "overlays" / f"{name}.jpg") == height
        assert (linked_image, height) in coco_images
        labelme_path = self.output_directory / "labelme" / f"{name}.json"
        if labelme_path.exists():
            assert height not in self.removed_labelme_heights
            assert (labelme_path.parent / json.loads(labelme_path.read_text())["imagePath"]).resolve() == linked_image

    def predict_mask(self, height):
        result = self.segmenter.segment(make_image(height), self.support)
        return np.array([result.classes.get(label, "") for label in range(4)], object)[result.mask]

    def assert_no_edit_lost(self):
        """Asserts that every edit is in some file, and returns those that are not in the backup directory."""
        paths = [*self.output_directory.rglob(LABELME_PATTERN), *self.output_directory.rglob(MASK_PATTERN)]
        path_by_edit_id = {edit_id: path for path in paths for edit_id in self.read_edit_ids(path)}
        assert path_by_edit_id.keys() == self.edits.keys()
        backed_up_ids = {edit_id for edit_id, path in path_by_edit_id.items() if "set-aside" in path.parts}
        for edit_id in backed_up_ids:
            assert {edit_id, self.edits[edit_id].image_height} & self.backup_allowed
        return [edit for edit_id, edit in self.edits.items() if edit_id not in backed_up_ids]


STEP_WEIGHTS = {
    Project.run_to_completion: 4,
    Project.run_until_killed: 4,
    Project.edit_output: 4,
    Project.remove_output: 2,
    Project.rename_or_swap_inputs: 3,
    Project.move_directories: 1,
    Project.replace_support: 2,
    Project.add_or_replace_input: 1,
    Project.remove_input: 1,
}


@pytest.mark.parametrize(
    ("scenario", "seed"),
    [
        pytest.param(scenario, seed, marks=() if seed < FAST_SEED_COUNT else pytest.mark.slow)
        for scenario, seeds in SEEDS.items()
        for seed in seeds
    ],
)
def test_outputs_stay_consistent_and_no_edit_is_lost(tiny_segmenter, supports, tmp_path, scenario, seed):
    rng = random.Random(seed)
    project = Project(tmp_path, rng, tiny_segmenter, supports, FILE_NAMES[scenario])
    steps = rng.choices(list(STEP_WEIGHTS), list(STEP_WEIGHTS.values()), k=30)
    for step in (*steps, Project.run_to_completion):
        print(step.__name__)
        step(project)
