"""Label files stay matched to their images when those are renamed or replaced."""

import contextlib

import pytest

from pcnet_jax.app.edits import Edit
from pcnet_jax.app.history import ClassCommand
from pcnet_jax.app.label_files import HASH_KEY
from pcnet_jax.app.workspace import EditConflictError
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.storage import files
from tests.helpers.common import (
    make_noise_image,
    make_shapes_scene,
    save_image,
)
from tests.helpers.results import add_labelme_rectangle
from tests.helpers.workspaces import edit_image, paint_red_instance

# The state and the instance count that `label_images` gives each image.
LABEL_00, LABEL_01, LABEL_02 = ("confirmed", 1), ("confirmed", 2), ("draft", 3)


def label_images(workspace):
    """Confirms 00 with one instance and 01 with two, and leaves 02 a draft with three."""
    workspace.change_class(ClassCommand("add", "red"))
    for index in range(3):
        for number in range(index + 1):
            edit_image(workspace, index, "brush", name="red", points=((10 + 20 * number, 30),), radius=8)
    for index in range(2):
        edit_image(workspace, index, "confirm")


def describe_labels(workspace):
    """Returns the state and the number of red instances of each labelled image, by name."""
    rows_by_name = zip(workspace.names, workspace.list_changed_rows(0, 50).rows, strict=True)
    return {name: (row["state"], row["counts"]["red"]) for name, row in rows_by_name if row["counts"]}


def remove_hashes(label_directory):
    for path in label_directory.rglob("*.json"):
        files.write_json(path, {key: value for key, value in files.read_json(path).items() if key != HASH_KEY})


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ({"00": "sub/x", "02": "y"}, {"sub/x": LABEL_00, "01": LABEL_01, "y": LABEL_02}),
        ({"00": "tmp", "01": "00", "02": "01", "tmp": "02"}, {"02": LABEL_00, "00": LABEL_01, "01": LABEL_02}),
        ({"04": "00"}, {"01": LABEL_01, "02": LABEL_02}),
        ({"00": "x", "04": "00"}, {"x": LABEL_00, "01": LABEL_01, "02": LABEL_02}),
    ],
)
@pytest.mark.parametrize("move_count", [0, 1, 2, 3, 4, 99])
def test_labels_follow_renamed_images_even_after_a_crash(
    open_workspace, tmp_path, monkeypatch, renames, expected, move_count
):
    workspace = open_workspace()
    label_images(workspace)
    workspace.store.close()
    image_directory = tmp_path / "set" / "images"
    (image_directory / "sub").mkdir()
    for old_name, new_name in renames.items():
        (image_directory / f"{old_name}.png").replace(image_directory / f"{new_name}.png")
    allowed_moves, move = iter(range(move_count)), files.move
    with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
        patch.setattr(files, "move", lambda *paths: (next(allowed_moves), move(*paths)))
        patch.setattr("filelock.FileLock.acquire", lambda *_, **__: None)  # a kill releases the lock
        open_workspace()
    assert describe_labels(open_workspace()) == expected
    linked_images = {sample.name: sample.image_file.resolve() for sample in load_dataset(tmp_path / "labels").samples}
    assert linked_images == {name: image_directory / f"{name}.png" for name in expected if expected[name] != LABEL_02}


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_new_image_with_the_same_stem_gets_no_label(open_workspace, tmp_path, has_hashes):
    label_images(open_workspace())
    if not has_hashes:
        remove_hashes(tmp_path / "labels")
    save_image(tmp_path / "set" / "images" / "00.jpg", make_noise_image(0, (60, 80)))
    assert describe_labels(open_workspace()) == {"00.png": LABEL_00, "01": LABEL_01, "02": LABEL_02}


def test_the_label_of_a_replaced_image_is_detached_until_the_image_is_restored(open_workspace, tmp_path):
    workspace = open_workspace()
    label_images(workspace)
    snapshot, path = workspace.open_image(0, 50), tmp_path / "set" / "images" / "00.png"
    original = path.read_bytes()
    save_image(path, make_shapes_scene(9)[0])
    with pytest.raises(EditConflictError):
        workspace.edit_image(0, Edit(action="confirm", version=snapshot.version))
    assert workspace.open_image(0, 50).annotations.state == "new"
    assert [sample.name for sample in load_dataset(tmp_path / "labels").samples] == ["01"]
    assert [sample.name for sample in load_dataset(tmp_path / "labels" / ".detached" / "confirmed" / "1").samples] == [
        "00"
    ]
    workspace.change_class(ClassCommand("rename", "red", "rust"))
    path.write_bytes(original)
    assert [instance.name for instance in open_workspace().open_image(0, 50).annotations.instances] == ["rust"]


def test_undo_reverts_class_changes_but_not_external_edits(open_workspace, tmp_path):
    workspace = open_workspace()
    label_images(workspace)
    workspace.change_class(ClassCommand("rename", "red", "rust"))
    add_labelme_rectangle(tmp_path / "labels" / "00.json", "rust")
    messages = [workspace.step_history("undo").message for _ in range(2)]
    assert messages == ["Undid renaming red to rust.", "Undid the confirmation in 01."]
    with pytest.raises(EditConflictError, match="changed elsewhere"):
        workspace.step_history("undo")
    assert workspace.step_history("undo").message == "Undid a brush stroke in 02."
    assert describe_labels(workspace) == {"00": LABEL_01, "01": ("draft", 2), "02": ("draft", 2)}


def test_an_edit_parses_the_label_file_once(open_workspace, monkeypatch):
    workspace = open_workspace()
    paint_red_instance(workspace, 0)
    parsed_paths, read_json = [], files.read_json

    def record_path(path):
        parsed_paths.append(path)
        return read_json(path)

    monkeypatch.setattr(files, "read_json", record_path)
    edit_image(workspace, 0, "brush", name="red", points=((5, 5),))
    assert [path.name for path in parsed_paths] == ["00.json"]
