"""Runs the steps of an experiment as `pcnet` commands. A step whose result already exists is skipped."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from pcnet_jax import cli
from pcnet_jax.storage import files

_REPORT_FILE_NAMES = {"evaluate": "scores.json", "diagnose": "diagnosis.json"}


def parse_int_list(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def split_config_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the --config.KEY=VALUE flags, which are for `pcnet train`, and the remaining flags."""
    config_flags = [flag for flag in flags if flag.startswith("--config.")]
    return config_flags, [flag for flag in flags if flag not in config_flags]


def _run_once(arguments: Sequence[str], result_path: Path, command_path: Path) -> None:
    """Runs `pcnet` unless `result_path` exists.

    The arguments are stored in `command_path`, so that a result of different arguments is detected and rejected.
    """
    if result_path.exists():
        if files.read_json(command_path) != list(arguments):
            sys.exit(
                f"{result_path} was made with other settings ({command_path}); restore them, or choose another --out."
            )
        return
    files.write_json(command_path, list(arguments))
    print("pcnet", *arguments, file=sys.stderr, flush=True)
    if exit_status := cli.main(arguments):
        sys.exit(exit_status)
    jax.clear_caches()  # The caches would keep every run's programs and data in memory.


def train_and_export(directory: Path, train_flags: Sequence[str], checkpoint: str = "best") -> Path:
    """Trains a model in `directory`, exports its "best" or "latest" checkpoint, and returns the export's path."""
    workdir, model_path = directory / "run", directory / "model"
    _run_once(["train", f"--workdir={workdir}", *train_flags], model_path, directory / "command.json")
    export_arguments = ["export", f"--workdir={workdir}", f"--checkpoint={checkpoint}", f"--out={model_path}"]
    if not model_path.exists() and (exit_status := cli.main(export_arguments)):
        sys.exit(exit_status)
    return model_path


def score_model(
    command: Literal["evaluate", "diagnose"], model_path: Path, output_directory: Path, flags: Sequence[str]
) -> dict[str, Any]:
    """Runs `pcnet evaluate` or `pcnet diagnose`, and returns the content of its JSON report."""
    report_path = output_directory / _REPORT_FILE_NAMES[command]
    arguments = [command, f"--model={model_path}", f"--out={output_directory}", *flags]
    _run_once(arguments, report_path, output_directory / "command.json")
    return files.read_json(report_path)
