"""Selects a diverse support set from the confirmed images, because inference time grows with its size."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from pcnet_jax.data.io.images import RgbImage

Descriptor = Float[np.ndarray, " _d"]

_MAX_CANDIDATES_PER_CLASS = 40  # only the latest are compared, because each must be read from disk
_NEGATIVE_CLASS = ""  # the pseudo-class of images without instances
_COLOR_BIN_COUNT = 64  # 4 levels for each of R, G and B
_AREA_WEIGHT = 0.2


def compute_descriptor(pixels: RgbImage, foreground: Bool[np.ndarray, "_h _w"]) -> Descriptor:
    """Computes a vector for comparing images by Euclidean distance.

    Args:
        pixels: a thumbnail of the image.
        foreground: the union of its instances, at any resolution.

    Returns:
        The square roots of the foreground's and the background's color histograms, followed by the weighted logarithm
        of the foreground's area fraction.
    """
    bin_indices = (pixels // 64) @ np.array([16, 4, 1])
    mask = np.asarray(Image.fromarray(foreground).resize(bin_indices.shape[::-1], Image.Resampling.NEAREST))
    histograms = [
        np.bincount(bin_indices[region], minlength=_COLOR_BIN_COUNT) / max(1, region.sum()) for region in (mask, ~mask)
    ]
    return np.append(np.sqrt(histograms), _AREA_WEIGHT * np.log(mask.mean() + 1e-3))


def _find_farthest(
    candidates: Sequence[int], selected: Sequence[int], get_descriptor: Callable[[int], Descriptor]
) -> int:
    """Returns the candidate farthest from its nearest neighbor in `selected`. A tie goes to the last candidate."""

    def compute_min_distance(index: int) -> float:
        distances = (np.linalg.norm(get_descriptor(index) - get_descriptor(other)) for other in selected)
        return float(min(distances, default=0))

    return max(reversed(candidates), key=compute_min_distance)


def select_diverse_examples(
    confirmed: Mapping[int, Collection[str]], get_descriptor: Callable[[int], Descriptor], max_count: int
) -> list[int]:
    """Selects images by class-balanced farthest-point sampling.

    The class with the fewest selected images gets the next one. Its first is its latest image, so that every
    confirmation affects the suggestions. Negative images count as one class.

    Args:
        confirmed: the class names in each image, by image index, in order of confirmation.
        get_descriptor: returns `compute_descriptor` of the image with this index.
        max_count: is exceeded only if a class would otherwise have no image.

    Returns:
        The selected images' indices.
    """
    if len(confirmed) <= max_count:
        return list(confirmed)
    classes_by_image = {index: names or [_NEGATIVE_CLASS] for index, names in confirmed.items()}
    images_by_class = collections.defaultdict(list)
    for index, names in classes_by_image.items():
        for name in names:
            images_by_class[name].append(index)
    candidates = {name: indices[-_MAX_CANDIDATES_PER_CLASS:] for name, indices in images_by_class.items()}

    selected: list[int] = []
    while candidates:
        selected_by_class = {name: [i for i in selected if name in classes_by_image[i]] for name in candidates}
        rarest_class = min(candidates, key=lambda name: len(selected_by_class[name]))
        if selected_by_class[rarest_class] and len(selected) >= max_count:
            break
        selected.append(_find_farthest(candidates[rarest_class], selected_by_class[rarest_class], get_descriptor))
        remaining = {name: [i for i in indices if i not in selected] for name, indices in candidates.items()}
        candidates = {name: indices for name, indices in remaining.items() if indices}
    return selected
