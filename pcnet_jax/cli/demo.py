"""Segment synthetic cabin scenes from two support images. Needs no input files."""

import argparse
import shlex
from pathlib import Path
from typing import NoReturn

from pcnet_jax.cli import label, options
from pcnet_jax.errors import PcnetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=options.parse_local_path,
        default=Path("pcnet-demo"),
        help="the output directory (default: pcnet-demo)",
    )
    parser.add_argument("--model", help=options.MODEL_HELP)
    parser.add_argument("--label", action="store_true", help="open the scenes in the labelling app instead")
    label.add_server_arguments(parser)


def _run_labelling_app(arguments: argparse.Namespace) -> NoReturn:
    from pcnet_jax.batch import demo

    parser = argparse.ArgumentParser()
    label.add_arguments(parser)
    label_arguments = parser.parse_args(["--", str(demo.write_unlabelled_scenes(arguments.out))])
    for name in ("model", "port", "browser"):
        setattr(label_arguments, name, getattr(arguments, name))
    label.run(label_arguments)


def run(arguments: argparse.Namespace) -> None:
    if arguments.label:
        _run_labelling_app(arguments)

    from pcnet_jax.batch import demo
    from pcnet_jax.batch.executor.batch_job import BatchJob
    from pcnet_jax.inference.segmenter import Segmenter

    output_directory = arguments.out
    segmenter = Segmenter.load(arguments.model, feature_cache_gb=options.DEFAULT_FEATURE_CACHE_GB)
    support_directory, query_directory = demo.write_scenes(output_directory)
    report = BatchJob(segmenter, segmenter.encode(support_directory), output_directory).run([query_directory])
    if report.failures:
        raise PcnetError(report.failures[0])
    sheet_path = demo.write_contact_sheet(output_directory)

    print(
        f"Found {', '.join(demo.CLASSES.values())} in {demo.QUERY_COUNT} synthetic scenes from {demo.EXAMPLE_COUNT} "
        f"examples: {demo.compute_miou(output_directory):.0f} mIoU."
    )
    print(f"The overlays are in {sheet_path}. To repeat the run, or to adapt it to your images:")
    flags = [f"--support={support_directory}", f"--out={output_directory}"]
    if arguments.model:
        flags.append(f"--model={arguments.model}")
    print(shlex.join(["pcnet", "segment", *flags, str(query_directory)]))
