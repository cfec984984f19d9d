"""Train or fine-tune a model from a recipe. Running the same command again resumes the run."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pcnet_jax.cli import options, process
from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.training.loop import TrainingResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, help="a recipe file, or the name of a built-in recipe, such as finetune or pcnet_cpu"
    )
    parser.add_argument("--workdir", required=True, help="the directory or gs:// path for checkpoints and logs")
    options.add_host_arguments(parser)
    parser.epilog = "Override any key of the recipe with --config.KEY=VALUE, such as --config.data.path=my_dataset."


def _parse_overrides(tokens: Sequence[str]) -> dict[str, str]:
    """Parses `--config.KEY=VALUE` and `--config.KEY VALUE` into values by dotted key."""
    overrides = {}
    remaining_tokens = iter(tokens)
    for token in remaining_tokens:
        flag, separator, inline_value = token.partition("=")
        value = inline_value if separator else next(remaining_tokens, None)
        if not flag.startswith("--config.") or value is None:
            raise PcnetError(f"Cannot parse the argument {token}; override a recipe's key with --config.KEY=VALUE.")
        overrides[flag.removeprefix("--config.")] = value
    return overrides


def _print_validation_summary(result: "TrainingResult") -> None:
    before, after = result.initial_validation, result.latest_validation
    if before and after:
        print(f"Validation on {after.image_count} held-out images:" if after.image_count else "Validation:")
        print(f"  before: {before}\n  after:  {after}")
        if not result.best_step:
            print("Training did not improve the validation score, so the export is the initial model.")
        elif result.best_step != result.end_step:
            print(f"The export is the checkpoint of step {result.best_step}, which scored {result.best_miou:.1f}.")
    elif result.best_miou is not None:
        print(f"Best validation mIoU: {result.best_miou:.1f}.")


def run(arguments: argparse.Namespace) -> int:
    from pcnet_jax.recipes import load_recipe

    options.connect_hosts(arguments)
    overrides = _parse_overrides(arguments.overrides)
    config = load_recipe(arguments.config, overrides)

    from pcnet_jax.training.resuming import describe_origin
    from pcnet_jax.training.run import train

    result = train(config, arguments.workdir, describe_origin(arguments.config, overrides))
    if result.end_step == result.start_step:
        print(f"Nothing to train: the run in {arguments.workdir} has already taken its {result.end_step} steps.")
        return 0
    if result.end_step < result.total_steps:
        print(f"Stopped and saved at step {result.end_step}. Run the same command to resume.")
        return process.INTERRUPTED_EXIT_CODE
    _print_validation_summary(result)
    print(f"Trained for {result.end_step} steps. `pcnet export` turns {arguments.workdir} into a model.")
    return 0
