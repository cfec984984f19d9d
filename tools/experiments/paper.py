"""Reproduces the PCNet paper's tables on any labelled dataset, and writes DIR/NAME.md and DIR/NAME.png.

    python -m tools.experiments.paper NAME... --data=PATH --out=DIR [--size=cpu] [--config.KEY=VALUE ...]

The names are models (Tables 1 and 2), modules (Table 3), temperature (Table 4), attention (Figure 9) and shots
(Table 5 and Figure 10). The experiments share training runs. --config.KEY=VALUE flags are passed to every run.
"""

import argparse
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.inference import exports
from pcnet_jax.storage import files
from tools.benchmark.jax_workloads import prepare_episode
from tools.experiments import commands, published, report
from tools.experiments.published import DEFAULT_MODEL, NO_PROTOTYPES, PCNET, SUPERVISED, Condition


class Preset(NamedTuple):
    """The defaults that --size selects.

    Attributes:
        config: the recipe of the few-shot variants.
        supervised_config: the recipe of the supervised model.
        folds: the class folds to train and evaluate.
        seeds: the seeds of training and of the evaluation episodes.
        episodes: the evaluation episodes per fold.
        temperatures: the distillation temperatures of the temperature experiment.
        shots: the support set sizes of the shots experiment.
        shots_image_size: the image size of the shots experiment; 0 keeps the model's.
        overrides: KEY=VALUE overrides of `config`.
        supervised_overrides: KEY=VALUE overrides of `supervised_config`.
        feature_cache_gb: the size of the feature cache; 0 keeps the default of `pcnet evaluate`.
    """

    config: str
    supervised_config: str
    folds: list[int]
    seeds: list[int]
    episodes: int
    temperatures: list[float]
    shots: list[int]
    shots_image_size: int
    overrides: list[str]
    supervised_overrides: list[str]
    feature_cache_gb: int


PRESETS = {
    "paper": Preset(
        config="ss9i",
        supervised_config="pspnet_ss9i",
        folds=[0, 1, 2, 3],
        seeds=[0],
        episodes=500,
        temperatures=list(published.TEMPERATURE_VARIANTS),
        shots=list(published.SHOT_COUNTS),
        shots_image_size=350,
        overrides=[],
        supervised_overrides=[],
        feature_cache_gb=0,
    ),
    "cpu": Preset(
        config="pcnet_cpu",
        supervised_config="pspnet",
        folds=[0],
        seeds=[0, 1, 2],
        episodes=200,
        temperatures=[0.5, 3.0],
        shots=[1, 5, 10, 15],
        shots_image_size=0,
        overrides=["inference_size=0", "validation.every=150", "validation.episodes=45"],
        supervised_overrides=["train.steps=400", "validation.share=0"],
        feature_cache_gb=20,
    ),
}


def _list_conditions(experiment: str, arguments: argparse.Namespace) -> list[Condition]:
    return {
        "models": [Condition(name, shots) for shots in (1, 5) for name in (NO_PROTOTYPES, PCNET, DEFAULT_MODEL)],
        "modules": [Condition(NO_PROTOTYPES), Condition(published.NO_DISTILLATION), Condition(PCNET)],
        "temperature": [Condition(published.TEMPERATURE_VARIANTS[value]) for value in arguments.temperatures],
        "attention": [Condition(published.MASKED_FEATURES), Condition(PCNET)],
        "shots": [*(Condition(PCNET, shots) for shots in arguments.shots), Condition(SUPERVISED, 0)],
    }[experiment]


def _get_seed_directory(arguments: argparse.Namespace, variant: str, seed: int) -> Path:
    return arguments.out / variant.replace(" = ", "").replace(" ", "_") / f"seed{seed}"


def _to_config_flags(overrides: Sequence[str]) -> list[str]:
    return [f"--config.{override}" for override in overrides]


def _get_or_train_model(arguments: argparse.Namespace, variant: str, seed: int, fold: int) -> Path:
    """Returns the path of a variant's export, and trains it first if it does not exist."""
    if variant == DEFAULT_MODEL:
        return Path(exports.DEFAULT_MODEL_NAME)
    directory = _get_seed_directory(arguments, variant, seed)
    run_overrides = [f"data.path={arguments.data}", "data.images=train", f"seed={seed}"]
    if variant == SUPERVISED:  # One supervised model is trained on the classes of all folds.
        recipe, preset_overrides = arguments.supervised_config, arguments.supervised_overrides
    else:
        recipe, preset_overrides = arguments.config, arguments.overrides
        directory /= f"fold{fold}"
        run_overrides.append(f"data.fold={fold}")
    if variant in published.MODEL_OPTIONS:
        run_overrides.append(f"model.options.{published.MODEL_OPTIONS[variant]}")
    flags = [*_to_config_flags(preset_overrides), *arguments.config_flags, *_to_config_flags(run_overrides)]
    return commands.train_and_export(directory, [f"--config={recipe}", *flags])


def _evaluate_fold(
    arguments: argparse.Namespace, condition: Condition, seed: int, fold: int, image_size: int
) -> dict[str, Any]:
    """Returns the content of scores.json for one condition, seed and fold. An `image_size` of 0 keeps the model's."""
    flags = [f"--data={arguments.data}", "--protocol=pcnet", f"--fold={fold}", f"--seed={seed}"]
    if condition.shots:
        flags += [f"--shots={condition.shots}", f"--episodes={arguments.episodes}"]
        if image_size:
            flags.append(f"--image_size={image_size}")
        flags.append("--no-zoom")  # As in the paper, each image gets one forward pass, without tiling.
        if arguments.feature_cache_gb:
            flags.append(f"--feature_cache_gb={arguments.feature_cache_gb}")
    model_path = _get_or_train_model(arguments, condition.variant, seed, fold)
    fold_directory = _get_seed_directory(arguments, condition.variant, seed) / f"fold{fold}"
    output_directory = fold_directory / f"scores-{condition.shots}-{image_size}"
    return commands.score_model("evaluate", model_path, output_directory, flags)


def _collect_metric(reports: Sequence[Sequence[dict[str, Any]]], key: str) -> np.ndarray:
    """Returns one metric as a (seeds, folds) array, from the scores.json of each seed and fold."""
    return np.array([[fold_report["results"][0][key] for fold_report in seed_reports] for seed_reports in reports])


def _measure_episodes_per_second(model_path: Path, shots: int) -> float:
    _warmup_seconds, *seconds = timeit.repeat(prepare_episode(str(model_path), shots), number=1, repeat=4)
    return 1 / statistics.median(seconds)


def run_experiment(experiment: str, arguments: argparse.Namespace) -> None:
    """Trains and evaluates each of an experiment's conditions, and writes its tables and its plot."""
    image_size = arguments.shots_image_size if experiment == "shots" else 0
    results = {}
    caveats: set[str] = set()
    for condition in _list_conditions(experiment, arguments):
        # The default model is not retrained, so it is evaluated with only the first seed.
        seeds = arguments.seeds[:1] if condition.variant == DEFAULT_MODEL else arguments.seeds
        reports = [
            [_evaluate_fold(arguments, condition, seed, fold, image_size) for fold in arguments.folds] for seed in seeds
        ]
        episodes_per_second = None
        if experiment == "models":
            model_path = _get_or_train_model(arguments, condition.variant, seeds[0], arguments.folds[0])
            episodes_per_second = _measure_episodes_per_second(model_path, condition.shots)
        results[condition] = report.ConditionScores(
            _collect_metric(reports, "miou"), _collect_metric(reports, "fb_iou"), episodes_per_second
        )
        for fold_report in reports[0]:
            caveats.update(report.list_caveats(condition, fold_report))

    title = f"{experiment}: {fold_report['data']}{' (synthetic)' if fold_report['synthetic'] else ''}"
    settings = f"{arguments.config}, {arguments.episodes} episodes per fold, seeds {arguments.seeds}"
    introduction = "\n".join(
        [f"# {title}", "", f"{settings}; ± is the standard deviation over seeds.", *sorted(caveats)]
    )
    score_table = report.format_score_table(experiment, arguments.folds, results)
    text = f"{introduction}\n\n{score_table}\n{report.format_claim_table(experiment, results)}"
    files.write_bytes(arguments.out / f"{experiment}.md", text.encode())
    files.write_bytes(arguments.out / f"{experiment}.png", report.plot_results(experiment, title, results))
    print(text)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("experiments", nargs="+", choices=published.CLAIMS, metavar="NAME")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", choices=PRESETS, default="paper", help="selects the defaults of the options below")
    parser.add_argument("--config")
    parser.add_argument("--supervised_config")
    parser.add_argument("--folds", type=commands.parse_int_list)
    parser.add_argument("--seeds", type=commands.parse_int_list)
    parser.add_argument("--shots", type=commands.parse_int_list)
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--shots_image_size", type=int)
    parser.add_argument("--temperatures", type=float, nargs="+", choices=published.TEMPERATURE_VARIANTS)

    # The first pass reads --size, which determines the defaults of the second.
    arguments, _ = parser.parse_known_args(argv)
    parser.set_defaults(**PRESETS[arguments.size]._asdict())
    arguments, other_flags = parser.parse_known_args(argv)
    arguments.config_flags, unknown_flags = commands.split_config_flags(other_flags)
    if unknown_flags:
        parser.error(f"unrecognized arguments: {' '.join(unknown_flags)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse_arguments(argv)
    for experiment in arguments.experiments:
        run_experiment(experiment, arguments)


if __name__ == "__main__":
    main()
