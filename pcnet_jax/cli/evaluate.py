"""Score a model on a labelled dataset."""

import argparse
import dataclasses
import logging

from pcnet_jax.cli import options
from pcnet_jax.errors import PcnetError
from pcnet_jax.evaluation.protocols import PROTOCOLS, resolve_protocol
from pcnet_jax.storage.fingerprints import compute_fingerprint

_log = logging.getLogger(__name__)


def _parse_shot_counts(text: str) -> list[int]:
    return sorted({options.parse_positive_int(item.strip()) for item in text.split(",")})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="a labelled dataset: a directory, a file, or cabin")
    parser.add_argument("--out", type=options.parse_local_path, required=True, help="the directory for scores.json")
    parser.add_argument(
        "--shots", type=_parse_shot_counts, default=[1], help="support set sizes, such as 1,5 (default: 1)"
    )
    parser.add_argument(
        "--episodes", type=options.parse_positive_int, help="episodes per fold and seed (default: the protocol's)"
    )
    parser.add_argument("--protocol", choices=PROTOCOLS, default="default", help="how episodes are sampled and scored")
    options.add_queries_argument(parser)
    options.add_selection_arguments(parser)
    parser.add_argument("--support", help="score this fixed support set on every image, instead of sampling episodes")
    options.add_negatives_argument(parser)
    options.add_model_arguments(parser)
    options.add_reading_arguments(parser)
    options.add_host_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from pcnet_jax.evaluation import summary
    from pcnet_jax.evaluation.episode_plan import plan_episodes
    from pcnet_jax.evaluation.report import (
        EvaluationReport,
        build_episodic_report,
        build_fixed_support_report,
        write_report,
    )
    from pcnet_jax.runtime import hosts

    if arguments.support and (arguments.fold or arguments.classes or arguments.list or arguments.episodes):
        raise PcnetError(
            "--support is scored on every image, so it cannot be combined with --fold, --classes, --list or --episodes."
        )
    options.check_negatives(arguments)
    protocol = resolve_protocol(
        arguments.protocol, queries=arguments.queries, images=arguments.images, episodes=arguments.episodes
    )
    options.connect_hosts(arguments)
    with hosts.propagate_errors():
        dataset = options.load_ground_truth(arguments, protocol.images)
        selection = options.build_selection(arguments, dataset, arguments.shots)
        if hosts.is_leader():
            arguments.out.mkdir(parents=True, exist_ok=True)
        segmenter = options.load_segmenter(arguments)
        task, support_dataset = options.build_fixed_support_evaluation(arguments, segmenter, dataset, selection)
        plan = None if task else plan_episodes(dataset, protocol, selection)
    hosts.require_equal_across_hosts(
        {
            "model": (segmenter.model_fingerprint, segmenter.settings),
            "dataset": dataset.compute_index_fingerprint(),
            "support set": support_dataset and support_dataset.compute_index_fingerprint(),
            "classes": task and list(task.label_mapping.items()),
            "episodes": plan and compute_fingerprint(episodes=list(plan.episodes.items())),
            "protocol": (dataclasses.asdict(protocol), selection.shots),
        }
    )

    report: EvaluationReport
    if task:
        report = build_fixed_support_report(segmenter, dataset, task, support_dataset)
    elif plan:
        if segmenter.is_adaptation_enabled and max(selection.shots) > 1 and protocol.queries == 1:
            _log.info("Adapting to each support set takes seconds; --queries=10 or --no-adapt is faster.")
        report = build_episodic_report(
            segmenter, dataset, plan, protocol_name=arguments.protocol, protocol=protocol, selection=selection
        )
    if hosts.is_leader():
        write_report(report, arguments.model or "default", arguments.out)
        print(*summary.format_scores(report), sep="\n")
        options.print_generated_mask_notice(dataset.generated_mask_count)
        for line in summary.format_caveats(report):
            print(line)
