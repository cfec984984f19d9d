"""Drives a `Workspace` directly, without a server or a browser."""

import numpy as np

from pcnet_jax import PcnetError
from pcnet_jax.app import startup
from pcnet_jax.app.edits import Edit
from pcnet_jax.app.history import ClassCommand
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.app.model_service import ModelService
from pcnet_jax.app.workspace import Workspace
from tests.helpers.common import make_shapes_scene


def create_workspace(image_directory, label_directory, segmenter=None):
    """Returns a workspace without SAM, whose scheduler is not started."""
    image_paths = startup.find_images_by_name(image_directory)
    models = ModelService(list(image_paths.values()), None, lambda: segmenter)
    models.sam.set_exception(PcnetError("no SAM"))
    return Workspace(list(image_paths), LabelStore(label_directory, image_paths), models)


def edit_image(workspace, index, action, **fields):
    """Opens the image, applies one edit, and returns the saved annotations."""
    edit = Edit(action=action, version=workspace.open_image(index, 50).version, **fields)
    return workspace.edit_image(index, edit).snapshot.annotations


def paint_red_instance(workspace, index):
    """Paints one brush dot of the class red on the scene's red shape."""
    y, x = np.argwhere(make_shapes_scene(index)[1] == 1).mean(axis=0)
    if "red" not in workspace.store.classes:
        workspace.change_class(ClassCommand("add", "red"))
    return edit_image(workspace, index, "brush", name="red", points=((x, y),), radius=12)


def confirm_red_instance(workspace, index):
    paint_red_instance(workspace, index)
    edit_image(workspace, index, "confirm")


def run_scheduler(workspace):
    """Runs every pending task, and returns the image index of each suggestion task, in order."""
    suggested_indices = []
    while task := workspace.scheduler.get_next_task():
        workspace.scheduler.run_task(task)
        if task.description == "Suggesting":
            suggested_indices.append(task.image_index)
    assert not workspace.scheduler.get_status().error
    return suggested_indices
