"""Segment the classes of a support set in other images and videos."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pcnet_jax.cli import options
from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.batch.executor.batch_job import BatchReport
    from pcnet_jax.data.dataset import Dataset
    from pcnet_jax.inference.segmenter import Segmenter
    from pcnet_jax.inference.support import Support

_FORMATS = ("coco", "labelme", "yolo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="an image, a video or a directory")
    parser.add_argument(
        "--support",
        default="",
        help="the support set: a labelled directory or annotation file, or a file from --save_support; "
        "a supervised model needs none",
    )
    options.add_negatives_argument(parser)
    parser.add_argument(
        "--out",
        type=options.parse_local_path,
        required=True,
        help="the results directory; a rerun skips the results that are up to date",
    )
    parser.add_argument(
        "--format",
        type=options.parse_comma_separated,
        default=[],
        help="additional output formats, comma-separated: coco, labelme, yolo",
    )
    parser.add_argument(
        "--pixel_size", help="the physical size of a pixel, such as 0.05mm; adds lengths and areas in that unit"
    )
    parser.add_argument(
        "--every",
        type=options.parse_positive_int,
        default=1,
        metavar="N",
        help="segment every Nth frame of a video (default: 1)",
    )
    parser.add_argument(
        "--save_support", type=options.parse_local_path, help="save the encoded support set to this .safetensors file"
    )
    parser.add_argument(
        "--restore_removed", action="store_true", help="regenerate the LabelMe files that were removed from --out"
    )
    options.add_model_arguments(parser)
    options.add_reading_arguments(parser)
    options.add_host_arguments(parser)


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if not (arguments.support or arguments.model):
        raise PcnetError("--support is required: a directory of support images with their masks.")
    options.check_negatives(arguments)
    if unknown_formats := set(arguments.format) - set(_FORMATS):
        raise PcnetError(f"--format must be among {', '.join(_FORMATS)}, got {min(unknown_formats)!r}.")
    if arguments.save_support and arguments.save_support.suffix != ".safetensors":
        raise PcnetError(f"--save_support must end in .safetensors, got {arguments.save_support}.")


def _get_support(arguments: argparse.Namespace, segmenter: "Segmenter", dataset: "Dataset | None") -> "Support":
    """Encodes `dataset`, loads a saved support, or returns the trained classes of a supervised model."""
    if dataset:
        return segmenter.encode(dataset, negatives=arguments.negatives or ())
    return segmenter.load_support(arguments.support) if arguments.support else segmenter.recall()


def _print_report(report: "BatchReport", output_directory: Path) -> None:
    print(
        f"Segmented {report.segmented_count}, already done {report.up_to_date_count}, failed {len(report.failures)}. "
        f"Results are in {output_directory}; open index.html there."
    )
    if report.reviewed_count:
        print(f"Your corrections are the result for {report.reviewed_count} of them.")
    for failure in report.failures:
        print(f"pcnet: error: {failure}", file=sys.stderr)


def run(arguments: argparse.Namespace) -> int:
    _validate_arguments(arguments)

    from pcnet_jax.batch.reports.tables import PixelSize
    from pcnet_jax.data.loading import load_support_dataset
    from pcnet_jax.runtime import hosts

    pixel_size = PixelSize.parse(arguments.pixel_size) if arguments.pixel_size else None
    options.connect_hosts(arguments)
    with hosts.propagate_errors():
        dataset = None
        if options.has_support_dataset(arguments):
            dataset = load_support_dataset(arguments.support, options.build_read_options(arguments))

        # These imports are slow, so they come after the dataset's validation.
        from pcnet_jax.batch.executor.batch_job import BatchJob

        segmenter = options.load_segmenter(arguments)
        support = _get_support(arguments, segmenter, dataset)
        if arguments.save_support and hosts.is_leader():
            support.save(arguments.save_support)

    job = BatchJob(
        segmenter,
        support,
        arguments.out,
        formats=arguments.format,
        restore_removed=arguments.restore_removed,
        pixel_size=pixel_size,
        frame_step=arguments.every,
        boxes=arguments.boxes,
        mask_generator=segmenter.mask_generator,
    )
    mask_files = {sample.label_file for sample in dataset.samples if sample.label_file} if dataset else set()
    report = job.run(arguments.inputs, mask_files)
    if hosts.is_leader():
        _print_report(report, arguments.out)
    return 1 if report.failures else 0
