"""Analyze the errors in a model's masks, or in masks from any other model."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pcnet_jax.cli import options
from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.data.dataset import Dataset
    from pcnet_jax.diagnosis.cases import CaseSource
    from pcnet_jax.diagnosis.tuning import TuningContext
    from pcnet_jax.evaluation.fixed_support import FixedSupportTask
    from pcnet_jax.inference.segmenter import Segmenter

_DEFAULT_EPISODE_COUNT = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="a labelled dataset: a directory, a file, or cabin")
    parser.add_argument(
        "--out", type=options.parse_local_path, required=True, help="the directory for diagnosis.html and .json"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--predictions", type=Path, help="a directory of predicted masks, instead of a model")
    source.add_argument("--support", help="use this fixed support set on every image, instead of sampling episodes")
    options.add_negatives_argument(parser)
    parser.add_argument(
        "--no-cures",
        dest="cures",
        action="store_false",
        help="with --support, do not try other thresholds, image sizes, examples and negatives",
    )
    episodes = parser.add_argument_group("episodes")
    episodes.add_argument("--shots", type=options.parse_positive_int, default=1, help="support set size (default: 1)")
    episodes.add_argument(
        "--episodes", type=options.parse_positive_int, help=f"episodes per fold (default: {_DEFAULT_EPISODE_COUNT})"
    )
    options.add_queries_argument(episodes)
    options.add_selection_arguments(episodes)
    options.add_model_arguments(parser)
    options.add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options.check_negatives(arguments)
    if arguments.predictions and arguments.model:
        raise PcnetError("--model and --predictions cannot be combined.")
    if (arguments.predictions or arguments.support) and (arguments.fold or arguments.classes or arguments.list):
        raise PcnetError(
            "--fold, --classes and --list select episodes, so they cannot be combined with --predictions or --support."
        )

    from pcnet_jax.diagnosis import tuning
    from pcnet_jax.diagnosis.report import build_report, format_error_summary, format_tuning_summary, write_report

    dataset = options.load_ground_truth(arguments, arguments.images or "all")
    arguments.out.mkdir(parents=True, exist_ok=True)
    source, tuning_context = _build_cases(arguments, dataset)
    report = build_report(source)
    print(*format_error_summary(report), sep="\n", flush=True)
    # Tuning takes minutes, so the report is written first and survives an interruption.
    page_path = write_report(report, arguments.out)
    if tuning_context:
        if tuning_result := tuning.tune_fixed_support(tuning_context, arguments.out):
            write_report(report._replace(tuning=tuning_result), arguments.out)
            print(*format_tuning_summary(tuning_result), sep="\n")
        else:
            print(f"No cure was tried: --data needs {tuning.MIN_QUERY_COUNT} distinct images outside the support set.")
    options.print_generated_mask_notice(dataset.generated_mask_count)
    print(f"Open {page_path}.")


def _build_cases(arguments: argparse.Namespace, dataset: "Dataset") -> "tuple[CaseSource, TuningContext | None]":
    """Returns the cases that the flags select, and the setup to tune if there is one."""
    from pcnet_jax.diagnosis import cases
    from pcnet_jax.evaluation.episode_plan import plan_episodes
    from pcnet_jax.evaluation.protocols import EvaluationProtocol

    if arguments.predictions:
        return cases.build_prediction_cases(dataset, arguments.predictions), None

    selection = options.build_selection(arguments, dataset, [arguments.shots])
    segmenter = options.load_segmenter(arguments)
    model_name = Path(arguments.model).resolve().name if arguments.model else "The shipped model"
    task, support_dataset = options.build_fixed_support_evaluation(arguments, segmenter, dataset, selection)
    if not task:
        protocol = EvaluationProtocol(episodes=arguments.episodes or _DEFAULT_EPISODE_COUNT, queries=arguments.queries)
        episodes = plan_episodes(dataset, protocol, selection).list_episodes()
        return cases.build_episode_cases(segmenter, model_name, dataset, episodes), None

    source = cases.build_fixed_support_cases(segmenter, model_name, dataset, task, support_dataset)
    if support_dataset and arguments.cures:
        return source, _build_tuning_context(arguments, segmenter, task, support_dataset)
    return source, None


def _build_tuning_context(
    arguments: argparse.Namespace, segmenter: "Segmenter", task: "FixedSupportTask", support_dataset: "Dataset"
) -> "TuningContext":
    from pcnet_jax.diagnosis.tuning import TuningContext

    def load_segmenter(image_size: int) -> "Segmenter":
        return options.load_segmenter(argparse.Namespace(**vars(arguments) | {"image_size": image_size}))

    model_flags = options.get_non_default_flags(arguments, options.add_model_arguments)
    reading_flags = options.get_non_default_flags(arguments, options.add_reading_arguments)
    reading_flags.pop("split", None)  # --split applies only to --data.
    if arguments.bands:
        model_flags["bands"] = reading_flags.pop("bands")
    if arguments.negatives:
        model_flags["negatives"] = arguments.negatives
    return TuningContext(
        segmenter=segmenter,
        load_segmenter=load_segmenter,
        task=task,
        support_dataset=support_dataset,
        negatives=arguments.negatives,
        model_flags=model_flags,
        support_flags={"support": arguments.support, **reading_flags},
    )
