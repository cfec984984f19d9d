"""Kills a training run repeatedly, and checks that its parameters and logged steps equal an uninterrupted run's.

    python -m tools.kill_and_resume --kills=20 --config=RECIPE [--config.KEY=VALUE ...]

The kills cycle through three phases: while a checkpoint is saved, during training, and while the run is restored.
"""

import argparse
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from pcnet_jax import cli
from pcnet_jax.training.work_directory import export_run

_MAIN_SCRIPT = Path(__file__).parent.parent / "main.py"
# The longest random delay between the start of each phase and the kill.
_MAX_DELAY_SECONDS = {"saving": 0.02, "training": 0.1, "restoring": 1.0}


def read_logged_steps(workdir: Path) -> list[int]:
    """Returns the steps in a run's metrics.jsonl, without a last line that is still being written."""
    path = workdir / "metrics.jsonl"
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _has_incomplete_checkpoint(workdir: Path) -> bool:
    return any(workdir.glob("*/*.orbax-checkpoint-tmp*"))


def _run_and_kill(arguments: Sequence[str], workdir: Path, phase: str, min_step: int, rng: random.Random) -> None:
    def wait_until(condition: Callable[[], bool]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.001)

    start_time, log_path = time.time(), workdir / "metrics.jsonl"
    with subprocess.Popen([sys.executable, _MAIN_SCRIPT, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: log_path.exists() and log_path.stat().st_mtime > start_time)
        if phase != "restoring":
            wait_until(lambda: max(read_logged_steps(workdir), default=0) >= min_step)
        if phase == "saving":
            wait_until(lambda: _has_incomplete_checkpoint(workdir))
        time.sleep(rng.uniform(0, _MAX_DELAY_SECONDS[phase]))
        process.kill()
    if process.returncode != -signal.SIGKILL:
        raise RuntimeError(f"The run exited with status {process.returncode} before the kill; increase train.steps.")


def kill_repeatedly(arguments: Sequence[str], workdir: Path, kill_count: int, last_step: int, seed: int = 0) -> int:
    """Starts `pcnet` with `arguments` and kills it, `kill_count` times, at random steps below `last_step` / 2.

    Returns:
        The number of kills that left an incomplete checkpoint.
    """
    rng = random.Random(seed)
    kill_steps = sorted(rng.randrange(1, last_step // 2) for _ in range(kill_count))
    incomplete_count = 0
    for step, phase in zip(kill_steps, itertools.cycle(_MAX_DELAY_SECONDS)):
        _run_and_kill(arguments, workdir, phase, step, rng)
        incomplete_count += _has_incomplete_checkpoint(workdir)
    return incomplete_count


def find_run_differences(workdir: Path, reference_workdir: Path) -> list[str]:
    """Returns which of the logged steps, the last parameters and the best parameters differ between two runs."""
    differences = []
    if read_logged_steps(workdir) != read_logged_steps(reference_workdir):
        differences.append("the logged steps")
    for description, prefer_best in (("the last parameters", False), ("the best parameters", True)):
        actual, expected = (export_run(directory, prefer_best).params for directory in (workdir, reference_workdir))
        if not jax.tree.all(jax.tree.map(np.array_equal, actual, expected)):
            differences.append(description)
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments, config_flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as directory:
        reference_workdir, workdir = Path(directory, "reference"), Path(directory, "interrupted")
        if cli.main(["train", *config_flags, f"--workdir={reference_workdir}"]):
            sys.exit("The uninterrupted run failed.")
        last_step = read_logged_steps(reference_workdir)[-1]
        train_arguments = ["train", *config_flags, f"--workdir={workdir}"]
        incomplete_count = kill_repeatedly(train_arguments, workdir, arguments.kills, last_step, arguments.seed)
        if cli.main(train_arguments):
            sys.exit("The last resumed run failed.")
        if differences := find_run_differences(workdir, reference_workdir):
            sys.exit(f"The interrupted run differs in {', '.join(differences)}.")
    print(f"After {arguments.kills} kills, {incomplete_count} during a save, the run equals the uninterrupted one.")


if __name__ == "__main__":
    main()
