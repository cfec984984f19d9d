"""Show how a dataset is read, and check its files."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pcnet_jax.cli import options

if TYPE_CHECKING:
    from pcnet_jax.data.dataset import Dataset, Sample

_SHEET_FILE_NAME = "sheet.jpg"
_SHEET_IMAGE_COUNT = 20
_SHEET_COLUMN_COUNT = 4
_MAX_CAPTION_NAME_LENGTH = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a dataset directory or annotation file, or cabin")
    parser.add_argument(
        "--out", type=options.parse_local_path, default=Path("pcnet-inspect"), help="the output directory for sheet.jpg"
    )
    parser.add_argument("--model", help="a model bundle that includes SAM 2.1, for offline use")
    options.add_reading_arguments(parser)


def _render_contact_sheet(dataset: "Dataset", samples: Sequence["Sample"]) -> bytes:
    """Returns a JPEG with a captioned overlay of each sample."""
    from pcnet_jax.data.io import images
    from pcnet_jax.data.io.image_encoding import encode_image
    from pcnet_jax.visualization import drawing

    cells = []
    for sample in samples:
        image, labels = sample.read()
        class_names = ", ".join(dataset.classes[label] for label in sample.class_areas)
        caption = f"{sample.name[-_MAX_CAPTION_NAME_LENGTH:]}: {class_names}"
        cells.append((caption, drawing.fit_to_cell(drawing.draw_overlay(images.to_rgb8(image), labels))))
    return encode_image(drawing.draw_contact_sheet(cells, _SHEET_COLUMN_COUNT), "JPEG", quality=88)


def run(arguments: argparse.Namespace) -> int:
    """Prints the dataset's summary and writes a contact sheet. Returns 1 if a sample cannot be read, or else 0."""
    from pcnet_jax.data.inspection import format_summary, inspect_dataset
    from pcnet_jax.data.loading import load_dataset
    from pcnet_jax.storage.journal import OutputDirectory

    dataset = load_dataset(arguments.path, options.build_read_options(arguments))
    inspection = inspect_dataset(dataset)
    stride = max(1, len(inspection.readable_samples) // _SHEET_IMAGE_COUNT)
    sheet_samples = inspection.readable_samples[::stride][:_SHEET_IMAGE_COUNT]
    if any(sample.prompt_annotations for sample in sheet_samples):
        from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator

        indices = [dataset.samples.index(sample) for sample in sheet_samples]
        dataset = PromptMaskGenerator(arguments.model).generate_masks(dataset, samples=sheet_samples)
        sheet_samples = [dataset.samples[index] for index in indices]
    print("\n".join([*format_summary(dataset), *inspection.report_lines]))
    if sheet_samples:
        sheet = _render_contact_sheet(dataset, sheet_samples)
        OutputDirectory(arguments.out).write_files({_SHEET_FILE_NAME: sheet})
        print(f"Overlays: {arguments.out / _SHEET_FILE_NAME}")
    return int(inspection.has_read_errors)
