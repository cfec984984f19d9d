"""Importing labels, and extracting a video's frames."""

import numpy as np
import pytest

from pcnet_jax import PcnetError
from pcnet_jax.app import startup
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.common import write_shapes_dataset
from tests.helpers.videos import write_video
from tests.helpers.workspaces import edit_image


def read_class_name_map(dataset, sample):
    name_by_label = dataset.classes | {0: "", IGNORE_INDEX: "ignore"}
    return np.vectorize(name_by_label.get)(sample.read_label_map())


def test_imported_labels_keep_their_classes_and_ignored_pixels(open_workspace, tmp_path):
    workspace = open_workspace()
    source = load_dataset(write_shapes_dataset(tmp_path / "copy", 3))
    image_paths = dict(zip(workspace.names, workspace.models.image_paths, strict=True))
    startup.import_labels(source, image_paths, workspace.store)
    edit_image(workspace, 0, "confirm")
    imported = load_dataset(tmp_path / "labels")
    for source_sample, imported_sample in zip(source.samples, imported.samples, strict=True):
        expected = read_class_name_map(source, source_sample)
        np.testing.assert_array_equal(read_class_name_map(imported, imported_sample), expected)


def test_frames_are_extracted_from_only_one_video(tmp_path):
    frame_directory = startup.sample_frames(write_video(tmp_path / "a.mp4"), tmp_path / "labels", 4)
    assert list(startup.find_images_by_name(frame_directory)) == ["000000", "000004", "000008"]
    with pytest.raises(PcnetError, match="another video"):
        startup.sample_frames(write_video(tmp_path / "b.mp4", first_scene_index=1), tmp_path / "labels", 4)
