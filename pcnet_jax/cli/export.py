"""Export a trained model to a directory that --model and Segmenter.load accept."""

import argparse

from pcnet_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--workdir", help="the directory or gs:// path of a training run")
    source.add_argument("--model", default="default", help="an export to copy; the default model if omitted")
    parser.add_argument(
        "--out", type=options.parse_local_path, required=True, help="the output directory; it must be new or empty"
    )
    parser.add_argument(
        "--checkpoint",
        choices=("best", "latest"),
        default="best",
        help="the best checkpoint by validation mIoU, or the latest",
    )
    parser.add_argument("--bundle", action="store_true", help="include the backbone weights, for offline use")
    parser.add_argument(
        "--with_sam", action="store_true", help="also include SAM 2.1, for box annotations and `pcnet label`"
    )
    options.add_recipe_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from pcnet_jax.inference import exports
    from pcnet_jax.inference.prompts.prompt_segmenter import load_sam
    from pcnet_jax.training.work_directory import export_run

    options.run_recipe(arguments)
    if arguments.workdir:
        export = export_run(arguments.workdir, prefer_best=arguments.checkpoint == "best")
    else:
        export = exports.read_export(arguments.model)
    backbone = export.load_backbone("float32") if arguments.bundle or arguments.with_sam else None
    sam = load_sam("float32", arguments.model) if arguments.with_sam else None
    exports.write_export(export, arguments.out, backbone, sam)
    print(f"Wrote the model of step {export.step} to {arguments.out}.")
