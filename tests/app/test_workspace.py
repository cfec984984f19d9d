"""Saving, conflict detection and undo in `Workspace`."""

import contextlib

import pytest

from pcnet_jax import PcnetError
from pcnet_jax.app.edits import Edit
from pcnet_jax.app.history import ClassCommand
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.app.workspace import EditConflictError
from pcnet_jax.storage import files
from tests.helpers.workspaces import (
    confirm_red_instance,
    edit_image,
    paint_red_instance,
    run_scheduler,
)


def test_a_draft_stores_which_instances_are_suggested(open_workspace):
    workspace = open_workspace()
    confirm_red_instance(workspace, 0)
    run_scheduler(workspace)
    before = edit_image(workspace, 4, "brush", name="red", points=((75, 55),), radius=2)
    after = open_workspace().open_image(4, 50).annotations
    assert after.suggested_ids & {instance.id for instance in after.instances} == before.suggested_ids
    assert 0 < len(before.suggested_ids) == len(after.instances) - 1


def test_an_edit_of_an_outdated_snapshot_is_rejected(open_workspace, tmp_path):
    workspace, path = open_workspace(), tmp_path / "labels" / "00.json"
    other_tab_snapshot = workspace.open_image(0, 50)
    paint_red_instance(workspace, 0)
    with pytest.raises(EditConflictError):
        workspace.edit_image(0, Edit(action="nothing", version=other_tab_snapshot.version))
    edit_image(workspace, 0, "confirm")
    snapshot = workspace.open_image(0, 50)
    path.write_text(path.read_text().replace('"red"', '"rust"'))
    with pytest.raises(EditConflictError):
        workspace.edit_image(0, Edit(action="nothing", version=snapshot.version))
    assert [instance.name for instance in workspace.open_image(0, 50).annotations.instances] == ["rust"]
    with pytest.raises(PcnetError, match="Another `pcnet label`"):
        LabelStore(tmp_path / "labels", {})
    path.write_text("{")
    with pytest.raises(PcnetError, match="not valid JSON"):
        edit_image(workspace, 0, "nothing")
    assert path.read_text() == "{"


@pytest.mark.parametrize("write_count", range(7))
@pytest.mark.parametrize("new_name", ["rust", None])
def test_renaming_or_removing_a_class_is_atomic(open_workspace, tmp_path, monkeypatch, new_name, write_count):
    workspace = open_workspace()
    for index in (0, 3):
        confirm_red_instance(workspace, index)
    allowed_writes, open_atomic_path = iter(range(write_count)), files.open_atomic_path

    def open_or_crash(path):
        next(allowed_writes)
        return open_atomic_path(path)

    with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
        patch.setattr(files, "open_atomic_path", open_or_crash)
        workspace.change_class(ClassCommand("rename" if new_name else "remove", "red", new_name))
    store = open_workspace().store
    is_recorded = write_count >= 2  # the second write records the rename in the metadata
    renamed_classes = [new_name] if new_name else []
    expected = renamed_classes if is_recorded else ["red"]
    assert [list(store.classes), *(list(entry.counts) for entry in store.entries.values())] == [expected] * 3
    assert len(list(tmp_path.glob("labels/.removed/1/*.json"))) == (0 if expected else 2)


def test_an_undone_confirmation_has_no_agreement(open_workspace):
    workspace = open_workspace()
    confirm_red_instance(workspace, 0)
    run_scheduler(workspace)
    for _ in range(3):
        edit_image(workspace, 4, "confirm")
        assert workspace.history.get_recent_agreements() == [1]
        workspace.step_history("undo")
        assert workspace.history.get_recent_agreements() == []
