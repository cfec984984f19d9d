"""Locks, reads and exports a run's work directory, which is on a file system or in a Cloud Storage bucket."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import filelock
import jax
from etils import epath

from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference.exports import Export
from pcnet_jax.models import treatments
from pcnet_jax.runtime import hosts
from pcnet_jax.storage import arrays, files, leases
from pcnet_jax.training.run_description import RunDescription

# The subdirectories for the latest training states, and for the parameters with the best validation score.
LATEST_CHECKPOINTS = "checkpoints"
BEST_CHECKPOINTS = "best"
_DESCRIPTION_FILE_NAME = "run.json"


class StoredRun(NamedTuple):
    """The run that a work directory contains.

    Attributes:
        description: its run.json.
        resume_step: the step of its latest checkpoint, or 0 if it has only a best checkpoint.
        description_mtime: the modification time of run.json, in seconds since the epoch.
    """

    description: RunDescription
    resume_step: int
    description_mtime: float


def resolve_path(directory: files.PathLike) -> epath.Path:
    """Returns `directory` as an `epath.Path`. It rejects URLs other than gs://."""
    if "://" in str(directory) and not files.is_remote(directory):
        raise PcnetError(f"--workdir must be a local directory or a gs:// path, got {directory}.")
    return epath.Path(directory)


@contextlib.contextmanager
def acquire_lock(workdir: epath.Path) -> Iterator[None]:
    """Holds an exclusive lock on `workdir`, or raises `PcnetError`. Every host must call it.

    If the process is killed, a file lock is released at once, and a lease in a bucket expires.
    """
    with contextlib.ExitStack() as stack:

        def acquire_file_lock() -> None:
            workdir.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(workdir / ".lock").acquire(blocking=False))
            except filelock.Timeout as error:
                raise PcnetError(f"Another run is using {workdir}; stop it, or choose another --workdir.") from error

        if files.is_remote(workdir):
            _check_shared_by_all_hosts(workdir)
            hosts.run_on_leader(lambda: stack.enter_context(leases.hold_lease(str(workdir))))
        else:
            hosts.run_on_leader(acquire_file_lock)
            if jax.process_count() > 1:
                _check_shared_by_all_hosts(workdir)
        yield


def _check_shared_by_all_hosts(workdir: epath.Path) -> None:
    """Checks that every host sees a file that the leader writes, since any host may be the leader after a restart."""

    def write_probe_file() -> str:
        name = f".mark-{uuid.uuid4().hex}"  # A unique name cannot be in any host's cache of missing files.
        try:
            (workdir / name).write_bytes(b"mark")
        except Exception as error:  # The Cloud Storage client does not wrap its transport's exceptions.
            raise PcnetError(
                f"Could not write to {workdir} ({type(error).__name__}); check its name and your permissions."
            ) from error
        return name

    probe_path = workdir / hosts.run_on_leader(write_probe_file)
    is_visible_by_host = hosts.all_gather(probe_path.exists())
    hosts.run_on_leader(probe_path.unlink)
    isolated_hosts = [index for index, is_visible in enumerate(is_visible_by_host) if not is_visible]
    if isolated_hosts:
        raise PcnetError(
            f"Host {format_truncated_list(isolated_hosts)} does not share {workdir} with host 0; use a shared file "
            "system or a gs:// path."
        )


def find_stored_run(workdir: epath.Path) -> StoredRun | None:
    """Returns the run in `workdir`, or None if it has no checkpoint after step 0. Every host must call it.

    A best checkpoint at step 0 without any other is removed: it is a copy of a warm start, and the next command may
    use a different one.
    """

    def find_resume_step() -> int | None:
        latest_step = arrays.find_latest_step(workdir / LATEST_CHECKPOINTS)
        best_step = arrays.find_latest_step(workdir / BEST_CHECKPOINTS)
        if latest_step or best_step:
            return latest_step or 0
        if best_step == 0:
            (workdir / BEST_CHECKPOINTS).rmtree()
        return None

    resume_step = hosts.run_on_leader(find_resume_step)
    if resume_step is None:
        return None
    path = workdir / _DESCRIPTION_FILE_NAME
    document, mtime = hosts.run_on_leader(lambda: (files.read_json(path), path.stat().mtime))
    return StoredRun(RunDescription.from_json(document, workdir), resume_step, mtime)


def write_description(workdir: epath.Path, description: RunDescription) -> None:
    files.write_json(workdir / _DESCRIPTION_FILE_NAME, description.to_json())


def export_run(directory: files.PathLike, prefer_best: bool = True) -> Export:
    """Returns a run's checkpoint as an `Export`, without the optimizer's state or the superpixel branch.

    Args:
        directory: the work directory.
        prefer_best: selects the best checkpoint by validation if there is one. Otherwise the latest is used.
    """
    workdir = resolve_path(directory)
    subdirectory_names = [BEST_CHECKPOINTS, LATEST_CHECKPOINTS] if prefer_best else [LATEST_CHECKPOINTS]
    for subdirectory_name in subdirectory_names:
        step = arrays.find_latest_step(workdir / subdirectory_name)
        if step is not None:
            break
    else:
        raise PcnetError(f"{workdir} has no checkpoint; pass the --workdir of `pcnet train`.")

    description = RunDescription.from_json(files.read_json(workdir / _DESCRIPTION_FILE_NAME), workdir)
    # An export may be shared, so it must not reveal the local path of the data.
    config = {**description.config, "data": {**description.config["data"], "root": ""}}
    params = arrays.load_checkpoint(workdir / subdirectory_name, step)["params"]
    params.pop(treatments.SUPERPIXEL_BRANCH_NAME, None)
    return Export(
        config=config,
        params=params,
        backbone_checksum=description.backbone_checksum,
        trained_classes=description.trained_classes,
        trained_images=description.trained_images,
        step=step,
    )
