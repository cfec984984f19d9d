"""The order of the scheduler's tasks, and the support set and suggestions that they produce."""

import numpy as np
import pytest

from pcnet_jax import PcnetError
from pcnet_jax.app.edits import Edit
from pcnet_jax.data.loading import load_dataset
from tests.helpers.results import rasterize_labelme
from tests.helpers.workspaces import confirm_red_instance, edit_image, paint_red_instance, run_scheduler


def test_only_confirmed_images_are_labels_and_active_images_are_suggested_first(open_workspace, tmp_path):
    workspace, labels = open_workspace(), tmp_path / "labels"
    paint_red_instance(workspace, 0)
    assert run_scheduler(workspace) == []
    with pytest.raises(PcnetError, match="no labelled images"):
        load_dataset(labels)
    edit_image(workspace, 0, "confirm")
    (tmp_path / "set" / "images" / "02.png").write_bytes(b"broken")
    workspace.scheduler.prioritize_images(active_indices=[4, 1], visible_indices=[3])
    assert run_scheduler(workspace) == [4, 1, 3, 5, 2]
    states = [row["state"] for row in workspace.list_changed_rows(0, 50).rows]
    assert states == ["confirmed", "suggested", "unreadable", "suggested", "suggested", "suggested"]

    # A confirmation applies to the snapshot that the user saw, not to a newer suggestion.
    snapshot = workspace.open_image(4, 50)
    edit_image(workspace, 1, "nothing")
    assert run_scheduler(workspace) == [4, 3, 4, 3, 5], "prioritised images precede and follow the adaptation"
    workspace.edit_image(4, Edit(action="confirm", version=snapshot.version))
    np.testing.assert_array_equal(
        rasterize_labelme(labels / "04.json") == "red", snapshot.annotations.to_label_map({"red": 1})
    )
    assert snapshot.annotations.instances
    assert workspace.history.get_recent_agreements()[-1] == 1
    assert [sample.name for sample in load_dataset(labels).samples] == ["00", "01", "04"]
    assert workspace.step_history("undo").snapshot.annotations.state == "suggested"
    assert not (labels / "04.json").exists()
    assert [row["state"] for row in open_workspace().list_changed_rows(0, 50).rows] == ["confirmed"] * 2 + ["new"] * 4


def test_parallel_suggestions_equal_sequential_ones(open_workspace, tmp_path, monkeypatch):
    def run_suggestion_tasks(cpu_count):
        monkeypatch.setattr("os.process_cpu_count", lambda: cpu_count, raising=False)
        workspace.scheduler.notify_labels_changed()
        task_count = len(run_scheduler(workspace))
        label_maps = {
            index: suggestion.to_annotations(50).to_label_map({"red": 1})
            for index, suggestion in workspace.scheduler.suggestions.items()
        }
        return task_count, label_maps

    workspace = open_workspace()
    confirm_red_instance(workspace, 0)
    (tmp_path / "set" / "images" / "03.png").write_bytes(b"broken")
    parallel_task_count, parallel_maps = run_suggestion_tasks(cpu_count=8)
    sequential_task_count, sequential_maps = run_suggestion_tasks(cpu_count=2)
    assert (parallel_task_count, sequential_task_count) == (2, 4)
    assert list(workspace.scheduler.image_errors) == [3]
    assert sorted(parallel_maps) == [1, 2, 4, 5]
    np.testing.assert_equal(parallel_maps, sequential_maps)


def test_suggestions_continue_when_a_confirmed_image_is_missing(open_workspace, tmp_path):
    workspace = open_workspace()
    for index in (0, 3):
        confirm_red_instance(workspace, index)
    run_scheduler(workspace)
    (tmp_path / "set" / "images" / "03.png").rename(tmp_path / "03.png")
    edit_image(workspace, 0, "confirm")
    assert sorted(run_scheduler(workspace)) == [1, 2, 4, 5]
    assert workspace.describe_image(3, 50)["state"] == "unreadable"


def test_the_first_negative_calibrates_the_threshold_until_it_is_undone(open_workspace):
    workspace = open_workspace()
    confirm_red_instance(workspace, 0)
    edit_image(workspace, 1, "nothing")
    run_scheduler(workspace)
    assert workspace.scheduler.support.checks[1].negatives == 1
    workspace.step_history("undo")
    run_scheduler(workspace)
    assert not workspace.scheduler.support.checks
