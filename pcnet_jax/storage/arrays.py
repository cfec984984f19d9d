"""Saves and loads trees of arrays, on disk or in a bucket. Orbax's API is unstable, so only this module imports it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files


def _to_absolute_path(directory: files.PathLike) -> epath.Path:
    return epath.Path(directory if files.is_remote(directory) else os.path.abspath(directory))


def _build_single_host_options() -> Any:
    """Disables Orbax's synchronization between hosts, since every host holds complete arrays."""
    host_index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=host_index, active_processes={host_index})


def _create_checkpointer() -> Any:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_build_single_host_options())
    return ocp.Checkpointer(handler, multiprocessing_options=_build_single_host_options())


# Orbax and TensorStore raise many exception types, including a bare `Exception`.
@contextlib.contextmanager
def _wrap_read_errors(directory: files.PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PcnetError(
            f"The arrays in {directory} are missing or damaged ({type(error).__name__}); copy them again."
        ) from error


@contextlib.contextmanager
def _wrap_write_errors(directory: files.PathLike) -> Iterator[None]:
    try:
        with files.wrap_write_errors(directory):
            yield
    except files.WriteError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(" [")[0]  # without TensorStore's bracketed details
        raise files.WriteError(directory, cause) from error


def save_tree(directory: files.PathLike, tree: Any) -> None:
    """Writes a tree of arrays to a new directory."""
    with _wrap_write_errors(directory), _create_checkpointer() as checkpointer:
        checkpointer.save(_to_absolute_path(directory), jax.device_get(tree))
        # Orbax writes the directory's absolute path to this file, which a shared model should not disclose.
        (_to_absolute_path(directory) / "commit_success.txt").write_text("Checkpoint commit was successful.")


def load_tree(directory: files.PathLike) -> Any:
    """Returns what `save_tree` wrote, as nested dictionaries of NumPy arrays."""
    with _wrap_read_errors(directory), _create_checkpointer() as checkpointer:
        return checkpointer.restore(_to_absolute_path(directory))


def find_latest_step(directory: files.PathLike) -> int | None:
    """Returns the step of the latest complete checkpoint in a `CheckpointManager`'s directory, or None."""
    return max(ocp.utils.checkpoint_steps(_to_absolute_path(directory)), default=None)


def load_checkpoint(directory: files.PathLike, step: int) -> Any:
    """Returns a checkpoint in a `CheckpointManager`'s directory, as nested dictionaries of NumPy arrays."""
    return load_tree(_to_absolute_path(directory) / str(step) / "default")


class CheckpointManager:
    """Writes numbered checkpoints atomically and in the background, and keeps the latest `max_to_keep`."""

    def __init__(self, directory: files.PathLike, max_to_keep: int) -> None:
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            max_to_keep=max_to_keep, cleanup_tmp_directories=True, multiprocessing_options=_build_single_host_options()
        )
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=_build_single_host_options())
        with _wrap_write_errors(directory):
            self._manager = ocp.CheckpointManager(_to_absolute_path(directory), options=options, item_handlers=handler)

    def save(self, step: int, tree: Any) -> None:
        """Starts to write `tree`, and returns without waiting for the write."""
        # On a CPU, `device_get` does not copy, and the next training step reuses the buffers.
        snapshot = jax.tree.map(np.array, jax.device_get(tree))
        with _wrap_write_errors(self._directory):
            self._manager.save(step, args=ocp.args.StandardSave(snapshot), force=True)

    def restore(self, step: int, template: Any) -> Any:
        """Returns the checkpoint of `step` as NumPy arrays in the structure of `template`, whose shapes must match."""
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.local_devices()[:1]), "device"), jax.P())
        target = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), template)
        with _wrap_read_errors(f"{self._directory}/{step}"):
            return jax.device_get(self._manager.restore(step, args=ocp.args.StandardRestore(target)))

    def check_for_errors(self) -> None:
        """Raises the error of a save that failed in the background."""
        with _wrap_write_errors(self._directory):
            self._manager.check_for_errors()

    def wait_until_finished(self) -> None:
        with _wrap_write_errors(self._directory):
            self._manager.wait_until_finished()

    def close(self) -> None:
        with _wrap_write_errors(self._directory):
            self._manager.close()
