"""Groups the copies and augmentations of an image, so that a split cannot leak them from training into testing."""

import collections
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import ndimage, sparse

from pcnet_jax.data.dataset import Sample
from pcnet_jax.data.io import images
from pcnet_jax.data.transforms import downsample_mask, resize_image
from pcnet_jax.migrations.splits import strip_version_1_affixes
from pcnet_jax.runtime.prefetch import parallel_map
from pcnet_jax.structures.label_maps import IGNORE_INDEX

# The current `data.split_version`. Increment it when the rule for names changes, and keep the previous rule in
# `migrations.splits`.
SPLIT_VERSION = 2

_THUMBNAIL_SIZE = 24
_MIN_COSINE_SIMILARITY = 0.9
_SIMILARITY_CHUNK_SIZE = 1024  # The number of rows of the similarity matrix that are in memory at once.
_AUGMENTATION_WORDS = (
    "aug|augmented|copy|[hv]?flip(ped)?|mirror(ed)?|rot|rotated?|crop(ped)?|blur(red)?|noise|noisy|bright"
)
_ROBOFLOW_SUFFIX = r"_[a-z]+\.rf\.\w+$|\.rf\.[0-9a-f]{32}"
_AUGMENTATION_SUFFIX = rf"([_ -]+({_AUGMENTATION_WORDS})\d*([_ -]\d+)*)+(?=$|\.)"
_AUGMENTATION_PREFIX = r"(?<![^/])(aug|augmented)[_-]"
_NAME_AFFIXES = re.compile(f"{_ROBOFLOW_SUFFIX}|{_AUGMENTATION_SUFFIX}|{_AUGMENTATION_PREFIX}", re.IGNORECASE)


def _normalize_l2(plane: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    return plane / (np.linalg.norm(plane) + 1e-6)


def _compute_thumbnails(sample: Sample) -> Float[np.ndarray, "2 h w"]:
    """Returns unit-norm thumbnails of the high-pass image, which is insensitive to lighting, and of the foreground."""
    image, labels = sample.read()
    grey = resize_image(images.to_rgb8(image), _THUMBNAIL_SIZE).mean(axis=-1, dtype=np.float32)
    (foreground,) = downsample_mask((labels != 0) & (labels != IGNORE_INDEX), [_THUMBNAIL_SIZE])
    return np.stack([_normalize_l2(grey - ndimage.gaussian_filter(grey, 2)), _normalize_l2(foreground)])


def _find_similar_pairs(samples: Sequence[Sample]) -> list[list[int]]:
    """Returns the index pairs whose images and masks both match under a flip or a rotation by a multiple of 90°.

    The masks must match too, since all images from a fixed camera are similar.
    """
    thumbnails = np.stack(parallel_map(_compute_thumbnails, samples), axis=1)  # (image or mask, sample, h, w)
    vectors = thumbnails.reshape(2, len(samples), -1)
    pairs = []
    for flipped in (thumbnails, thumbnails[..., ::-1]):
        for quarter_turns in range(4):
            transformed = np.rot90(flipped, quarter_turns, axes=(2, 3)).reshape(vectors.shape)
            for start in range(0, len(samples), _SIMILARITY_CHUNK_SIZE):
                similarities = vectors[:, start : start + _SIMILARITY_CHUNK_SIZE] @ transformed.swapaxes(1, 2)
                is_similar = similarities.min(axis=0) > _MIN_COSINE_SIMILARITY
                pairs += (np.argwhere(is_similar) + np.array([start, 0])).tolist()
    return pairs


def _strip_affixes(names: Sequence[str]) -> list[str]:
    """Returns each name without Roboflow's suffix and the words that augmentation scripts add.

    Names such as `scan_crop_001` to `scan_crop_090` stay whole if they are most of the dataset and it has no `scan`,
    because they then number a series of different images.
    """
    base_names = [_NAME_AFFIXES.sub("", name) for name in names]
    majority_names = {name for name, count in collections.Counter(base_names).items() if 2 * count > len(names)}
    series_names = majority_names - set(names)
    return [name if base_name in series_names else base_name for name, base_name in zip(names, base_names, strict=True)]


def group_duplicates(
    samples: Sequence[Sample], compare_pixels: bool = False, version: int = SPLIT_VERSION
) -> list[str]:
    """Returns for each sample a group name that it shares with its copies and augmentations.

    Args:
        samples: two are grouped if their image files are identical, or if their names differ only by an affix such as
            `_aug1` or `_flip`.
        compare_pixels: whether to also group samples that are visually similar, which decodes every image.
        version: the `data.split_version` of the rule for names.
    """
    names = [sample.name for sample in samples]
    base_names = strip_version_1_affixes(names, compare_pixels) if version == 1 else _strip_affixes(names)
    first_index_by_key: dict[str, int] = {}
    edges = []
    for index, sample in enumerate(samples):
        for key in (sample.content_hash, base_names[index]):
            edges.append([index, first_index_by_key.setdefault(key, index)])
    if compare_pixels:
        edges += _find_similar_pairs(samples)
    graph = sparse.coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), shape=(len(samples), len(samples)))
    _, component_ids = sparse.csgraph.connected_components(graph, directed=False)

    # A group's name is the lexicographically smallest base name in it.
    name_by_component: dict[int, str] = {}
    for base_name, component_id in sorted(zip(base_names, component_ids.tolist(), strict=True)):
        name_by_component.setdefault(component_id, base_name)
    return [name_by_component[component_id] for component_id in component_ids.tolist()]
