"""Measures the cosine distance of deep features to their class center, as Model Doctor's category loss does."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcnet_jax.data.transforms import build_host_mask_pyramid
from pcnet_jax.inference.result import Predictions
from pcnet_jax.models import treatments
from pcnet_jax.structures.label_maps import LabelMap

# Row 0 is for correctly classified feature-map cells, and row 1 for misclassified ones. Column 0 holds the sum of their
# distances (1 − cos), and column 1 their count. These arrays can be summed over classes and images.
DistanceSums = Float[np.ndarray, "2 2"]


@jax.jit
def sum_center_distances(
    feature_map: Float[Array, "h w c"],
    true_mask: Float[Array, "mask_h mask_w"],
    predicted_mask: Float[Array, "mask_h mask_w"],
    valid: Float[Array, "mask_h mask_w"],
) -> Float[Array, "2 2"]:
    """Returns the `DistanceSums` of one binary mask, whose foreground and background each have a center."""
    labels, predicted, is_valid = treatments.downsample_by_majority(
        true_mask[None], predicted_mask[None], valid, feature_map.shape[:2]
    )
    distances, has_center = treatments.compute_center_distances(feature_map, labels, predicted, is_valid, 2)
    is_correct, is_wrong = has_center & (labels == predicted), has_center & (labels != predicted)
    return jnp.array([[jnp.sum(distances * cells), cells.sum()] for cells in (is_correct, is_wrong)])


def sum_query_distances(
    predictions: Predictions, truth: LabelMap, predicted: LabelMap, label_mapping: Mapping[int, int]
) -> DistanceSums:
    """Sums the distances over the classes that are in a query's ground truth or prediction.

    Args:
        predictions: the model's output for each support label. Tiled classes have no feature map, and are skipped.
        truth: the ground truth, with the dataset's labels.
        predicted: the predicted label map, with the dataset's labels.
        label_mapping: maps the support's labels to the dataset's.
    """
    sums = np.zeros((2, 2))
    for support_label, prediction in predictions.items():
        label = label_mapping[support_label]
        if prediction.read_deep_map and ((truth == label) | (predicted == label)).any():
            feature_map = prediction.read_deep_map()
            (masks,), (valid,) = build_host_mask_pyramid([truth, predicted], [label], [len(feature_map)])
            true_mask, predicted_mask = masks[..., 0]
            sums += np.asarray(sum_center_distances(feature_map, true_mask, predicted_mask, valid[0]))
    return sums
