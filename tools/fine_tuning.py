"""Compares the default model with a copy fine-tuned on 30 images. Both are scored 5-shot on the remaining images.

python -m tools.fine_tuning --data=PATH --out=NEW_DIRECTORY
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pcnet_jax import Segmenter, cli
from pcnet_jax.data.dataset import Sample
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.metrics import compute_iou_percent, count_pixels
from pcnet_jax.structures.label_maps import IGNORE_INDEX

_SHOTS = 5


def _write_dataset(samples: Sequence[Sample], directory: Path) -> None:
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples):
        image, labels = sample.read()
        mask = np.where(labels == IGNORE_INDEX, 255, labels).astype(np.uint8)
        Image.fromarray(image).save(directory / "images" / f"{index}.png")
        Image.fromarray(mask).save(directory / "masks" / f"{index}.png")


def _train_model(samples: Sequence[Sample], output_directory: Path) -> Segmenter:
    data_directory, workdir, model_directory = (output_directory / name for name in ("data", "run", "model"))
    _write_dataset(samples, data_directory)
    train_arguments = ["train", "--config=finetune", f"--workdir={workdir}", f"--config.data.path={data_directory}"]
    export_arguments = ["export", f"--workdir={workdir}", f"--out={model_directory}"]
    if exit_status := cli.main(train_arguments) or cli.main(export_arguments):
        raise SystemExit(exit_status)
    return Segmenter.load(model_directory)


def _measure_iou(segmenter: Segmenter, label: int, examples: Sequence[Sample], queries: Sequence[Sample]) -> float:
    images, label_maps = zip(*(sample.read() for sample in examples), strict=True)
    support = segmenter.encode(images, [labels == label for labels in label_maps])
    intersection = union = 0
    for sample in queries:
        image, labels = sample.read()
        counts = count_pixels(segmenter.segment(image, support).mask > 0, labels, label)
        intersection += counts.true_positives
        union += counts.foreground_union
    return compute_iou_percent(intersection, union)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--photos", dest="image_count", type=int, default=30, help="the number of training images")
    parser.add_argument("--queries", type=int, default=20, help="queries per class")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    dataset = load_dataset(arguments.data)
    order = np.random.default_rng(arguments.seed).permutation(len(dataset.samples)).tolist()
    samples = [dataset.samples[index] for index in order]
    train_samples, test_samples = samples[: arguments.image_count], samples[arguments.image_count :]
    fine_tuned_model = _train_model(train_samples, arguments.out)
    default_model = Segmenter.load()

    default_ious, fine_tuned_ious = [], []
    for label, name in dataset.classes.items():
        examples = [sample for sample in train_samples if label in sample.class_areas][:_SHOTS]
        queries = [sample for sample in test_samples if label in sample.class_areas][: arguments.queries]
        if len(examples) == _SHOTS and queries:
            default_ious.append(_measure_iou(default_model, label, examples, queries))
            fine_tuned_ious.append(_measure_iou(fine_tuned_model, label, examples, queries))
            print(f"{name}: {default_ious[-1]:.1f} default, {fine_tuned_ious[-1]:.1f} fine-tuned", flush=True)
    print(f"mIoU: {np.mean(default_ious):.1f} default, {np.mean(fine_tuned_ious):.1f} fine-tuned")


if __name__ == "__main__":
    main()
