"""The `pcnet` command. Each subcommand imports its dependencies only when it runs, so that `--help` is fast."""

import argparse
import gc
import io
import logging
import sys
from collections.abc import Sequence

from pcnet_jax import __version__
from pcnet_jax.cli import demo, diagnose, evaluate, export, inspect, label, process, segment, train
from pcnet_jax.errors import PcnetError

_COMMANDS = {
    "label": label,
    "demo": demo,
    "segment": segment,
    "inspect": inspect,
    "train": train,
    "export": export,
    "evaluate": evaluate,
    "diagnose": diagnose,
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pcnet", description="Few-shot segmentation: label a few images, and segment the same classes in others."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def _configure_logging() -> None:
    log = logging.getLogger("pcnet_jax")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the traceback of each error that it also raises


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, which defaults to the process's arguments, and returns its exit code."""
    parser = _build_parser()
    arguments, unknown_arguments = parser.parse_known_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    if unknown_arguments and arguments.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    arguments.overrides = unknown_arguments  # the --config.KEY=VALUE flags of `train`
    _configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console's encoding may lack a name's characters
    try:
        return _COMMANDS[arguments.command].run(arguments) or 0
    except (PcnetError, OSError) as error:
        print(f"pcnet: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return process.INTERRUPTED_EXIT_CODE


def run_program() -> int:
    """Configures the process and runs `main`. This is the entry point of the `pcnet` executable."""
    process.configure_devices("".join(sys.argv[1:2]))
    process.install_interrupt_handlers()
    # With the default thresholds, scanning JAX's objects for reference cycles takes a tenth of a short run.
    gc.set_threshold(2_000, 10, 100)
    exit_code = main()
    gc.freeze()  # skips the collection at interpreter exit
    return exit_code
