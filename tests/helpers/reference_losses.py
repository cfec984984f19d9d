"""Model Doctor's losses written as loops, as references for `pcnet_jax.models.treatments`."""

import itertools
import math

import numpy as np
from scipy import spatial


def compute_reference_category_loss(features, labels, predicted, valid):
    """Computes the category loss for `features` of shape (n, c) and other arguments of shape (n,)."""
    correct_features, misclassified = {}, []
    for feature, label, predicted_label, is_valid in zip(features, labels, predicted, valid, strict=True):
        if is_valid and label == predicted_label:
            correct_features.setdefault(label, []).append(feature)
        elif is_valid:
            misclassified.append((feature, label))
    centers = {label: np.mean(members, axis=0) for label, members in correct_features.items()}
    distances = []
    for feature, label in misclassified:
        if label in centers and len(centers) > 1:
            origin = np.mean(list(centers.values()), axis=0)
            distances.append(spatial.distance.cosine(feature - origin, centers[label] - origin))
    return sum(distances) / (len(distances) + 1)


def compute_reference_associations(logits, cell_size):
    """Returns each pixel's softmax weights, as {(y, x): {(cell row, cell column): weight}}."""
    row_count, column_count = (math.ceil(size / cell_size) for size in logits.shape[:2])
    associations = {}
    for y, x in np.ndindex(logits.shape[:2]):
        weights = {}
        for (dy, dx), logit in zip(itertools.product((-1, 0, 1), repeat=2), logits[y, x], strict=True):
            row, column = y // cell_size + dy, x // cell_size + dx
            if 0 <= row < row_count and 0 <= column < column_count:
                weights[row, column] = np.exp(float(logit))
        associations[y, x] = {cell: weight / sum(weights.values()) for cell, weight in weights.items()}
    return associations


def compute_reference_superpixel_loss(logits, labels, valid, cell_size):
    """Computes the superpixel loss for a label map with three classes."""
    all_associations = compute_reference_associations(logits, cell_size)
    associations = {pixel: weights for pixel, weights in all_associations.items() if valid[pixel]}
    properties = {pixel: np.array([*np.eye(3)[labels[pixel]], *pixel]) for pixel in associations}

    def compute_center(cell):
        members = [pixel for pixel in associations if cell in associations[pixel]]
        weights = [associations[pixel][cell] for pixel in members]
        return np.average([properties[pixel] for pixel in members], axis=0, weights=weights)

    centers = {cell: compute_center(cell) for cell in set().union(*associations.values())}
    losses = []
    for pixel, weights in associations.items():
        reconstructed = sum(weight * centers[cell] for cell, weight in weights.items())
        position_error = np.linalg.norm(reconstructed[3:] - pixel)
        losses.append(-np.log(reconstructed[labels[pixel]]) + 0.003 / cell_size * position_error)
    return np.mean(losses) if losses else 0
