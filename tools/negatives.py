"""Measures defect detection: each class's misses and false alarms, from a few support images and some negatives.

python -m tools.negatives --data=PATH [--model=DIR]

It also prints the errors that the support's threshold calibration predicts.
"""

import argparse

import numpy as np

from pcnet_jax import Segmenter
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.fixed_support import FixedSupportTask, evaluate_fixed_support
from pcnet_jax.evaluation.metrics import DetectionErrors
from pcnet_jax.inference.support import Support

_SUPPORT_LABEL = 1  # The label of a class that is encoded from binary masks.


def _format_expected_errors(support: Support) -> str:
    if not support.checks:
        return "not calibrated"
    calibration = support.checks[_SUPPORT_LABEL]
    return str(DetectionErrors(calibration.missed, calibration.examples, calibration.flagged, calibration.negatives))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--negatives", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    dataset, segmenter = load_dataset(arguments.data), Segmenter.load(arguments.model, feature_cache_gb=4)
    for label, name in dataset.classes.items():
        order = np.random.default_rng([arguments.seed, label]).permutation(len(dataset.samples)).tolist()
        samples = [dataset.samples[index] for index in order]
        positives = [sample for sample in samples if label in sample.class_areas]
        negatives = [sample for sample in samples if label not in sample.class_areas]

        images, label_maps = zip(*(sample.read() for sample in positives[: arguments.shots]), strict=True)
        negative_sources = [sample.get_image_source() for sample in negatives[: arguments.negatives]]
        support = segmenter.encode(images, [labels == label for labels in label_maps], negatives=negative_sources)
        queries = positives[arguments.shots :] + negatives[arguments.negatives :]
        scores = evaluate_fixed_support(segmenter, FixedSupportTask(support, {_SUPPORT_LABEL: label}, queries)).scores
        expected_errors = _format_expected_errors(support)
        print(f"{name}: {scores.errors}; IoU {scores.miou:.1f}. Expected: {expected_errors}.", flush=True)


if __name__ == "__main__":
    main()
