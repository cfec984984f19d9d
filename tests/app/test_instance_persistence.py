"""The app keeps overlapping instances apart when it imports, saves and reopens them."""

import numpy as np
import pytest

from pcnet_jax import Instance
from pcnet_jax.app import startup
from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.app.history import ClassCommand
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.structures.boxes import Box
from tests.helpers.annotation_files import write_coco_squares
from tests.helpers.common import make_noise_image, save_image
from tests.helpers.instances import describe_instances, generate_instances
from tests.helpers.workspaces import create_workspace


@pytest.mark.parametrize("seed", range(30))
def test_instances_are_unchanged_by_saving_reopening_and_renaming(tmp_path, seed):
    instances, shape = generate_instances(seed)
    save_image(tmp_path / "images" / "a.png", make_noise_image(0, shape))
    state = "draft" if seed % 3 else "confirmed"
    for restart_count in range(3):
        workspace = create_workspace(tmp_path / "images", tmp_path / "labels")
        annotations = (
            workspace.open_image(0, 50).annotations if restart_count else ImageAnnotations(shape, state, instances)
        )
        assert (annotations.state, describe_instances(annotations.instances)) == (state, describe_instances(instances))
        assert [instance.id for instance in annotations.instances] == [instance.id for instance in instances]
        workspace.store.write("a", annotations)
        workspace.store.close()

    workspace = create_workspace(tmp_path / "images", tmp_path / "labels")
    old_name = instances[0].name
    workspace.change_class(ClassCommand("rename", old_name, "new"))
    expected = {
        key: ("new" if name == old_name else name, mask) for key, (name, mask) in describe_instances(instances).items()
    }
    assert describe_instances(workspace.open_image(0, 50).annotations.instances) == expected


def test_an_edited_instance_is_in_front_of_larger_ones_and_of_ignored_regions():
    annotations = ImageAnnotations((9, 9))
    for name, size in [("__ignore__", 2), ("nucleus", 3), ("cell", 8)]:
        square = Instance(Box(0, 0, size, size), np.ones((size, size), bool), (9, 9), name=name)
        annotations = annotations.set_instance(annotations.next_id, square)
    assert [instance.name for instance in annotations.instances] == ["__ignore__", "cell", "nucleus"]


def test_importing_coco_gives_one_instance_per_annotation(tmp_path):
    """The first and third overlap and have one class, and the second is between them."""
    path = write_coco_squares(tmp_path / "set", [(0, 0), (2, 2), (4, 4), (4, 4)], 8, 20)
    workspace = create_workspace(tmp_path / "set", tmp_path / "labels")
    startup.import_labels(load_dataset(path), {"a": tmp_path / "set" / "a.png"}, workspace.store)
    instances = workspace.open_image(0, 50).annotations.instances
    expected = [("a", (0, 0, 8, 8)), ("b", (2, 2, 10, 10)), ("a", (4, 4, 12, 12)), ("b", (4, 4, 12, 12))]
    assert [(instance.name, instance.box) for instance in instances] == expected
    assert {instance.area for instance in instances} == {64}
    assert workspace.describe_image(0, 50)["counts"] == {"a": 2, "b": 2}
