"""Converts the box and point annotations of a dataset to masks with SAM 2.1, and caches them on disk."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence

import numpy as np
from tqdm import tqdm

from pcnet_jax.data.dataset import Dataset, PromptAnnotations, Sample, count_class_areas
from pcnet_jax.data.io import images
from pcnet_jax.inference.cache import ArrayCache, Arrays
from pcnet_jax.inference.prompts.outline import MAX_POINTS
from pcnet_jax.inference.prompts.prompt_segmenter import WEIGHTS, PromptSegmenter
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.storage import files
from pcnet_jax.storage.fingerprints import compute_fingerprint
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance
from pcnet_jax.structures.label_maps import LabelMap

_log = logging.getLogger(__name__)

# Increment this when a change to this package or to `models.sam` affects the masks, or the layout of a cache entry.
_MASK_CACHE_VERSION = 1
_MASK_CACHE_BYTES = 2e9


class PromptMaskGenerator:
    """Generates a mask for each box or point annotation. SAM is loaded only on the first cache miss.

    Args:
        model: an export that may bundle SAM's weights.
        precision: as for `PromptSegmenter.load`.
        load_segmenter: replaces `PromptSegmenter.load`, to share an instance.
    """

    def __init__(
        self,
        model: files.PathLike | None = None,
        precision: str = "auto",
        load_segmenter: Callable[[], PromptSegmenter] | None = None,
    ) -> None:
        self._precision = precision
        self._get_segmenter = functools.cache(
            load_segmenter or (lambda: PromptSegmenter.load(model, precision=precision))
        )

    def generate_masks(self, dataset: Dataset, samples: Collection[Sample] | None = None) -> Dataset:
        """Returns `dataset` with masks instead of boxes and points, in `samples` or by default in all samples."""
        candidates = dataset.samples if samples is None else samples
        pending = [(sample, sample.prompt_annotations) for sample in candidates if sample.prompt_annotations]
        if not pending:
            return dataset
        prompt_count = sum(len(annotations.prompts) for _, annotations in pending)
        _log.warning(
            "Outlining %d boxes and points in %s with SAM 2.1; --boxes=fill keeps them as drawn.",
            prompt_count,
            dataset.name,
        )
        converted = {
            sample: self._convert_sample(sample, annotations)
            for sample, annotations in tqdm(pending, unit="image", leave=False, disable=None)
        }
        return dataclasses.replace(
            dataset,
            samples=[converted.get(sample, sample) for sample in dataset.samples],
            mask_description=f"{dataset.mask_description}; {prompt_count} boxes and points outlined by SAM 2.1",
            generated_mask_count=prompt_count,
        )

    def generate_instances(self, sample: Sample) -> list[Instance | None]:
        """Returns an instance for each of the sample's prompts, or None where SAM's mask is empty."""
        annotations = sample.prompt_annotations
        if not annotations:
            return []
        return _unpack_instances(self._get_packed_instances(sample, annotations), annotations.image_shape)

    @functools.cached_property
    def _cache(self) -> ArrayCache:
        return ArrayCache(_MASK_CACHE_BYTES, files.get_cache_directory("outlines"))

    def _convert_sample(self, sample: Sample, annotations: PromptAnnotations) -> Sample:
        """Returns a sample that keeps the generated masks bit-packed in memory, and unpacks them on each read."""
        packed = self._get_packed_instances(sample, annotations)

        def read_label_map() -> LabelMap:
            return annotations.build_label_map(_unpack_instances(packed, annotations.image_shape))

        def read_instances() -> list[Instance]:
            return annotations.build_instances(_unpack_instances(packed, annotations.image_shape))

        return dataclasses.replace(
            sample,
            read_label_map=read_label_map,
            read_instances=read_instances,
            class_areas=count_class_areas(read_label_map()),
            prompt_annotations=None,
        )

    def _get_packed_instances(self, sample: Sample, annotations: PromptAnnotations) -> Arrays:
        key = compute_fingerprint(
            version=_MASK_CACHE_VERSION,
            decoder_version=images.DECODER_VERSION,
            weights=WEIGHTS,
            dtype=np.dtype(resolve_compute_dtype(self._precision)).name,
            content_hash=sample.content_hash,
            bands=sample.bands,
            prompts=list(annotations.prompts),
            image_shape=annotations.image_shape,
        )
        return self._cache.get_or_compute(key, lambda: _pack_instances(self._segment_prompts(sample, annotations)))

    def _segment_prompts(self, sample: Sample, annotations: PromptAnnotations) -> list[Instance | None]:
        """Runs SAM on each prompt. The mask of a box is clipped to that box."""
        pixels, _ = sample.read()
        if pixels.shape[:2] != annotations.image_shape:  # The annotation tool ignored the EXIF orientation.
            with images.open_image(sample.get_image_source()) as image_file:
                pixels = images.undo_exif_orientation(pixels, images.get_exif_orientation(image_file))
        segmenter = self._get_segmenter()
        image, instances = segmenter.open_image(pixels), []
        for prompt in annotations.prompts:
            if isinstance(prompt, Box):
                instance = segmenter.segment(image, box=prompt.xyxy).instance
                instances.append(instance and instance.replace_mask(instance.crop_mask(prompt), prompt))
            else:
                instances.append(segmenter.segment(image, points=prompt[:MAX_POINTS]).instance)
        return instances


def _pack_instances(instances: Sequence[Instance | None]) -> Arrays:
    """Returns the boxes, (N, 4), and the concatenated masks as packed bits. None is stored as an empty box."""
    boxes = np.array([instance.bounds if instance else Box(0, 0, 0, 0) for instance in instances])
    masks = [instance.cropped_mask.ravel() for instance in instances if instance]
    return [boxes, np.packbits(np.concatenate([*masks, [False]]))]  # The extra bit keeps the array non-empty.


def _unpack_instances(packed: Arrays, image_shape: tuple[int, int]) -> list[Instance | None]:
    """Inverts `_pack_instances`."""
    box_rows, packed_bits = packed
    boxes = [Box(*row) for row in box_rows.tolist()]
    mask_ends = np.cumsum([box.height * box.width for box in boxes])
    *masks, _padding = np.split(np.unpackbits(packed_bits).view(bool), mask_ends)
    return [
        Instance(box, mask.reshape(box.shape), image_shape) if mask.size else None
        for box, mask in zip(boxes, masks, strict=True)
    ]
