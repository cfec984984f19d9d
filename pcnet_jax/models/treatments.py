"""Model Doctor's two treatments: the category loss, and the superpixel loss of the boundary treatment.

They are auxiliary training losses on any feature map, and add no work to inference.
"""

import itertools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pcnet_jax.models.layers import ConvBlock, resize
from pcnet_jax.models.ops.activations import l2_normalize

SUPERPIXEL_BRANCH_NAME = "superpixel_branch"  # The key of `SuperpixelBranch`'s parameters in a checkpoint.
SUPERPIXEL_CELL_SIZE = 8  # The height and width in pixels of a grid cell. Each cell seeds one superpixel.
_COMPACTNESS_WEIGHT = 0.003
_NEIGHBOR_OFFSETS_YX = tuple(itertools.product((-1, 0, 1), repeat=2))


class CellLabels(NamedTuple):
    """The ground-truth and predicted class of each cell of a feature map, where the background is class 0."""

    labels: Int[Array, "h w"]
    predicted: Int[Array, "h w"]
    valid: Bool[Array, "h w"]


def downsample_by_majority(
    mask: Float[Array, "classes h w"],
    predicted_mask: Float[Array, "classes h w"],
    valid: Float[Array, "h w"],
    size_hw: tuple[int, ...],
) -> CellLabels:
    """Downsamples the ground truth and a prediction to a feature map's size, by a majority vote in each cell.

    Args:
        mask: the fraction of each pixel that each class covers.
        predicted_mask: 1 where each class is predicted, and 0 elsewhere.
        valid: the fraction of each pixel that is not ignored.
        size_hw: the feature map's height and width.
    """
    valid_fraction = jax.image.resize(valid, size_hw, "linear")

    def find_majority_class(fractions: Float[Array, "classes h w"]) -> Int[Array, "_h _w"]:
        fractions = jax.image.resize(fractions, (len(fractions), *size_hw), "linear")
        background = valid_fraction - fractions.sum(axis=0, keepdims=True)
        return jnp.concatenate([background, fractions]).argmax(axis=0)

    return CellLabels(find_majority_class(mask), find_majority_class(predicted_mask * valid), valid_fraction > 0.5)


def compute_center_distances(
    features: Float[Array, "*n c"],
    labels: Int[Array, "*n"],
    predicted: Int[Array, "*n"],
    valid: Bool[Array, "*n"],
    class_count: int,
) -> tuple[Float[Array, "*n"], Bool[Array, "*n"]]:
    """Computes each cell's cosine distance to its class center, the mean of the class's correctly predicted cells.

    The arguments are those of `compute_category_loss`.

    Returns:
        The distances, and whether each cell is valid and its class has a center.
    """
    centers, has_center = _compute_class_centers(features, labels, predicted, valid, class_count, axis_names=())
    class_indices = jnp.clip(labels, 0, class_count - 1)
    return _compute_cosine_distances(features, centers[class_indices]), valid & has_center[class_indices]


def compute_category_loss(
    features: Float[Array, "*n c"],
    labels: Int[Array, "*n"],
    predicted: Int[Array, "*n"],
    valid: Bool[Array, "*n"],
    class_count: int,
    axis_names: tuple[str, ...] = (),
) -> Float[Array, ""]:
    """Computes the mean cosine distance from each misclassified cell to its class center.

    Angles are measured from the mean of the centers. If they were measured from the origin, a network could minimize
    the loss by adding one large vector to all features.

    Args:
        features: each cell's feature vector.
        labels: each cell's ground-truth class, where the background is 0.
        predicted: each cell's predicted class.
        valid: False for ignored cells.
        class_count: the number of classes, including the background.
        axis_names: `vmap` or device axes whose examples share their centers. The mean of the result along these axes is
            the examples' joint loss.
    """
    centers, has_center = _compute_class_centers(features, labels, predicted, valid, class_count, axis_names)
    origin = centers.sum(axis=0) / jnp.maximum(has_center.sum(), 1)
    class_indices = jnp.clip(labels, 0, class_count - 1)
    distances = _compute_cosine_distances(features - origin, centers[class_indices] - origin)
    is_penalized = valid & has_center[class_indices] & (labels != predicted) & (has_center.sum() > 1)
    example_count = jax.lax.psum(1, axis_names)
    return example_count * jnp.sum(distances * is_penalized) / (jax.lax.psum(is_penalized.sum(), axis_names) + 1)


def _compute_class_centers(
    features: Float[Array, "*n c"],
    labels: Int[Array, "*n"],
    predicted: Int[Array, "*n"],
    valid: Bool[Array, "*n"],
    class_count: int,
    axis_names: tuple[str, ...],
) -> tuple[Float[Array, "classes c"], Bool[Array, " classes"]]:
    """Returns the mean feature of each class's correctly predicted cells, and whether the class has any."""
    one_hot_labels = jax.nn.one_hot(labels, class_count)
    is_correct = valid & (labels == predicted)
    membership = (one_hot_labels * is_correct[..., None]).reshape(-1, class_count)
    local_sums = membership.T @ features.reshape(len(membership), -1)
    sums, counts = jax.lax.psum((local_sums, membership.sum(axis=0)), axis_names)
    return sums / jnp.maximum(counts, 1)[:, None], counts > 0


def _compute_cosine_distances(features: Float[Array, "*n c"], centers: Float[Array, "*n c"]) -> Float[Array, "*n"]:
    """Computes 1 − cos. The centers get no gradient."""
    return 1 - jnp.sum(l2_normalize(features) * l2_normalize(jax.lax.stop_gradient(centers)), axis=-1)


class SuperpixelBranch(nn.Module):
    """Predicts, from a shallow feature map, each pixel's association logits over the 3 × 3 grid cells around it."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, shallow: Float[Array, "_h _w c"], size_hw: tuple[int, ...]) -> Float[Array, "h w 9"]:
        half_size_hw = [math.ceil(size / 2) for size in size_hw]
        x = ConvBlock((32,), self.dtype, name="first")(shallow[None])
        x = ConvBlock((16,), self.dtype, name="second")(resize(x, half_size_hw))
        # Convolutions are translation-invariant, so they need each pixel's position in its cell, from −1 to 1, to
        # determine which neighboring cells are near.
        position_yx = jnp.indices(size_hw).transpose(1, 2, 0)[None]
        offset_yx = position_yx % SUPERPIXEL_CELL_SIZE * (2 / (SUPERPIXEL_CELL_SIZE - 1)) - 1
        x = ConvBlock((16,), self.dtype, name="third")(jnp.concatenate([resize(x, size_hw), offset_yx], axis=-1))
        return nn.Dense(len(_NEIGHBOR_OFFSETS_YX), name="links")(x[0])


def compute_superpixel_loss(
    logits: Float[Array, "h w 9"],
    labels: Float[Array, "h w classes"],
    valid: Float[Array, "h w"],
    cell_size: int = SUPERPIXEL_CELL_SIZE,
) -> Float[Array, ""]:
    """Computes SpixelFCN's loss: the error in reconstructing each pixel's label and position from its superpixels.

    Args:
        logits: the output of `SuperpixelBranch`.
        labels: one-hot, including the background.
        valid: each pixel's weight, which is 0 if it is ignored.
        cell_size: the height and width of a grid cell, in pixels.
    """
    # A pixel's properties are its one-hot label, y, x, and a constant 1 whose weighted sum is a superpixel's area.
    class_count = labels.shape[-1]
    label_channels, position_channels = slice(0, class_count), slice(class_count, class_count + 2)
    position_yx = jnp.indices(valid.shape, jnp.float32).transpose(1, 2, 0)
    properties = jnp.concatenate([labels, position_yx, jnp.ones_like(labels[..., :1])], axis=-1)
    properties = _split_into_cells(properties, cell_size)
    associations = _compute_associations(logits, cell_size)
    weights = _split_into_cells(valid[..., None], cell_size)

    # Each superpixel's center is the mean of the properties of the pixels that are associated with it.
    contributions = jnp.einsum("aibjn,aibjd->nabd", associations * weights, properties, precision="highest")
    aligned_contributions = [
        _shift_cells(contribution, -dy, -dx)
        for contribution, (dy, dx) in zip(contributions, _NEIGHBOR_OFFSETS_YX, strict=True)
    ]
    sums = jnp.stack(aligned_contributions).sum(axis=0)
    centers = sums[..., :-1] / (sums[..., -1:] + 1e-8)

    reconstructed = jnp.einsum("aibjn,abnd->aibjd", associations, _gather_neighbors(centers), precision="highest")
    label_loss = -jnp.sum(properties[..., label_channels] * jnp.log(reconstructed[..., label_channels] + 1e-8), axis=-1)
    position_error = properties[..., position_channels] - reconstructed[..., position_channels]
    # Without the epsilon, the norm's gradient is NaN at zero.
    position_loss = jnp.sqrt(jnp.sum(position_error**2, axis=-1) + 1e-8)
    total = jnp.sum(weights[..., 0] * (label_loss + _COMPACTNESS_WEIGHT / cell_size * position_loss))
    return total / jnp.maximum(valid.sum(), 1e-6)


def assign_superpixels(logits: Float[Array, "h w 9"], cell_size: int = SUPERPIXEL_CELL_SIZE) -> Int[Array, "h w"]:
    """Returns, for each pixel, the row-major index of the grid cell with which it is most strongly associated."""
    associations = _compute_associations(logits, cell_size)
    row_count, _, column_count, *_ = associations.shape
    cell_indices = jnp.arange(row_count * column_count).reshape(row_count, column_count, 1)
    neighbor_indices = _gather_neighbors(cell_indices)[:, None, :, None, :, 0]
    assigned = jnp.take_along_axis(neighbor_indices, associations.argmax(axis=-1, keepdims=True), axis=-1)
    return assigned.reshape(row_count * cell_size, column_count * cell_size)[: logits.shape[0], : logits.shape[1]]


def _split_into_cells(x: Float[Array, "h w d"], cell_size: int) -> Float[Array, "rows s columns s d"]:
    x = jnp.pad(x, ((0, -x.shape[0] % cell_size), (0, -x.shape[1] % cell_size), (0, 0)))
    return x.reshape(-1, cell_size, x.shape[1] // cell_size, cell_size, x.shape[2])


def _shift_cells(cells: Float[Array, "rows columns d"], dy: int, dx: int) -> Float[Array, "rows columns d"]:
    """Returns each cell's neighbor at the offset (`dy`, `dx`), or 0 where that is outside the grid."""
    row_count, column_count = cells.shape[:2]
    padded = jnp.pad(cells, ((1, 1), (1, 1), (0, 0)))
    return padded[1 + dy : 1 + dy + row_count, 1 + dx : 1 + dx + column_count]


def _gather_neighbors(cells: Float[Array, "rows columns d"]) -> Float[Array, "rows columns 9 d"]:
    return jnp.stack([_shift_cells(cells, dy, dx) for dy, dx in _NEIGHBOR_OFFSETS_YX], axis=2)


def _compute_associations(logits: Float[Array, "h w 9"], cell_size: int) -> Float[Array, "rows s columns s 9"]:
    """Computes each pixel's softmax over those of the 3 × 3 surrounding cells that are inside the grid."""
    cells = _split_into_cells(logits, cell_size)
    is_in_grid = _gather_neighbors(jnp.ones((cells.shape[0], cells.shape[2], 1)))[:, None, :, None, :, 0] > 0
    return jax.nn.softmax(jnp.where(is_in_grid, cells, -1e30))
