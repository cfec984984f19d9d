"""Measures the error of the default model's instance counts and areas, on the images that contain each class.

python -m tools.counts --data=PATH
"""

import argparse

import numpy as np

from pcnet_jax import Segmenter
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.structures import components

_SHOTS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--queries", type=int, default=30, help="queries per class")
    arguments = parser.parse_args()

    dataset, segmenter = load_dataset(arguments.data), Segmenter.load(feature_cache_gb=4)
    predicted_counts, true_counts, area_errors = [], [], []
    for label, sample_indices in dataset.group_samples_by_class().items():
        order = np.random.default_rng([0, label]).permutation(sample_indices)
        pairs = [dataset.samples[index].read() for index in order[: _SHOTS + arguments.queries]]
        examples, queries = pairs[:_SHOTS], pairs[_SHOTS:]
        support = segmenter.encode([image for image, _ in examples], [labels == label for _, labels in examples])
        for image, labels in queries:
            instances, truth = segmenter.segment(image, support).objects, labels == label
            _, true_count = components.label_components(truth)
            predicted_counts.append(len(instances))
            true_counts.append(true_count)
            area_errors.append(abs(sum(instance.area for instance in instances) / truth.sum() - 1))

    count_errors = np.abs(np.subtract(predicted_counts, true_counts))
    print(
        f"{len(true_counts)} images, with a mean of {np.mean(true_counts):.1f} true and "
        f"{np.mean(predicted_counts):.1f} predicted instances."
    )
    print(f"The count is exact in {np.mean(count_errors == 0):.0%}, and off by {count_errors.mean():.2f} on average.")
    print(f"The median relative error of an image's foreground area is {np.median(area_errors):.0%}.")


if __name__ == "__main__":
    main()
