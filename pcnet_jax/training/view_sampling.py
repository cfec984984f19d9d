"""Samples views of training images: fixed views, or fresh views whose augmentation the device completes."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.errors import PcnetError
from pcnet_jax.structures.label_maps import LabelMap
from pcnet_jax.training import augmentation
from pcnet_jax.training.augmentation import Augmentation
from pcnet_jax.training.dataset_splits import DatasetSplit

_MAX_CACHE_BYTES = 3e9
_MIN_SUBSAMPLED_PIXELS = 400


class TrainingView(NamedTuple):
    """One view of a training image.

    Attributes:
        pixels: the image or crop, at the network's input size.
        labels: its label map, at the original resolution.
        augmentation: the transform that the device still has to apply to both.
    """

    pixels: RgbImage
    labels: LabelMap
    augmentation: Augmentation = Augmentation()


def _count_visible_pixels(view: TrainingView, label: int, class_area: int) -> int:
    """Returns how many of a class's `class_area` pixels are in the view. After a rotation, it is an estimate."""
    if not view.augmentation.angle:
        return int(np.count_nonzero(view.labels == label))
    stride = max(1, math.isqrt(class_area // _MIN_SUBSAMPLED_PIXELS))
    mask = Image.fromarray((view.labels[::stride, ::stride] == label).view(np.uint8))
    rotated_mask = mask.rotate(view.augmentation.angle * view.augmentation.flip_sign)
    return int(np.count_nonzero(np.asarray(rotated_mask))) * stride**2


class ViewSampler:
    """Samples views, and keeps decoded images and fixed views in an LRU cache. Pickling omits the cache.

    Attributes:
        has_fresh_augmentation: whether views carry newly sampled `Augmentation` parameters.
        cache_bytes: the limit on the caches' total size. It is read when the first view is sampled.
        process_count: the number of worker processes, among whose caches `cache_bytes` is divided.
    """

    def __init__(self, splits: Sequence[DatasetSplit], config: ConfigDict) -> None:
        view_counts = config.data.views
        if len(view_counts) not in (1, len(splits)) or min(view_counts) < 1:
            raise PcnetError(
                f"data.views needs one positive number, or one for each of the {len(splits)} datasets, "
                f"got {view_counts}."
            )
        self._splits = splits
        self._image_size = config.image_size
        self._augmentation_name = config.data.augmentation
        self._view_counts = np.broadcast_to(view_counts, len(splits))
        self.has_fresh_augmentation = augmentation.has_fresh_augmentation(config)
        self.cache_bytes = _MAX_CACHE_BYTES
        self.process_count = 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_load_cached_view"}

    @functools.cached_property
    def _load_cached_view(self) -> Callable[[int, int, int | None], tuple[RgbImage, LabelMap]]:
        max_bytes = self.cache_bytes / self.process_count
        cache: cachetools.LRUCache = cachetools.LRUCache(max_bytes, lambda view: sum(array.nbytes for array in view))
        return cachetools.cached(cache, lock=threading.Lock())(self._load_view)

    def _load_view(self, dataset_index: int, sample_index: int, view_index: int | None) -> tuple[RgbImage, LabelMap]:
        """Returns a fixed view, or the image at its original size if `view_index` is None."""
        pixels, labels = self._splits[dataset_index].read_sample(sample_index)
        if view_index is None:
            return pixels, labels
        return augmentation.render_fixed_view(
            pixels, labels, self._image_size, sample_index, view_index, self._augmentation_name
        )

    def _get_view(
        self, dataset_index: int, sample_index: int, view_index: int, rng: np.random.Generator
    ) -> TrainingView:
        if view_index == 0 or not self.has_fresh_augmentation:
            return TrainingView(*self._load_cached_view(dataset_index, sample_index, view_index))
        if self._augmentation_name == "paper":
            pixels, labels = self._load_cached_view(dataset_index, sample_index, 0)
            return TrainingView(pixels, labels, augmentation.sample_paper_augmentation(labels.shape, rng))
        # The host crops the original image, because resizing it first would discard the detail that a crop magnifies.
        pixels, labels = self._load_cached_view(dataset_index, sample_index, None)
        crop = augmentation.sample_crop(labels, rng).slices
        parameters = augmentation.sample_crop_augmentation(int(rng.choice([-1, 1])), rng)
        return TrainingView(resize_image(pixels[crop], self._image_size), labels[crop], parameters)

    def sample_view(self, dataset_index: int, sample_index: int, rng: np.random.Generator) -> TrainingView:
        """Samples one of an image's `data.views` views uniformly. View 0 is the image without augmentation."""
        view_index = int(rng.integers(self._view_counts[dataset_index]))
        return self._get_view(dataset_index, sample_index, view_index, rng)

    def sample_view_of_class(
        self, dataset_index: int, sample_index: int, label: int, rng: np.random.Generator
    ) -> TrainingView:
        """Samples a view that contains a third of the class's area, or is 5% class. View 0 is always accepted."""
        class_area = self._splits[dataset_index].dataset.samples[sample_index].class_areas[label]
        for view_index in rng.permutation(self._view_counts[dataset_index]).tolist():
            view = self._get_view(dataset_index, sample_index, view_index, rng)
            min_visible_pixels = min(class_area / 3, view.labels.size / 20)
            if view_index == 0 or _count_visible_pixels(view, label, class_area) >= min_visible_pixels:
                break
        return view
