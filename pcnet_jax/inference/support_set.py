"""Reads a support set from the arguments of `Segmenter.encode`."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.formats.mask_images import read_pairs
from pcnet_jax.data.loading import load_support_dataset
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference import arguments
from pcnet_jax.inference.feature_extractor import Embeddable, Embedding, FeatureExtractor
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap

_log = logging.getLogger(__name__)

MAX_SUPPORT_IMAGES = 256
MAX_NEGATIVES = 55


class SupportExample(NamedTuple):
    """An image and its label map, which has the same height and width."""

    image: Embedding
    labels: LabelMap

    def crop_labels(self, box: Box, mirrored: bool) -> LabelMap:
        """Returns the label map within `box`, flipped horizontally if `mirrored`."""
        return self.labels[box.slices][:, :: -1 if mirrored else 1]


# Examples are read on demand, several times each, so that large ones are never all in memory.
type ExampleReader = Callable[[], SupportExample]


class SupportSet(NamedTuple):
    """The examples to encode.

    Attributes:
        example_readers: the annotated examples, followed by the negatives.
        classes: the names of the classes to segment, by label.
        skipped_class_names: the classes that the dataset names but no example contains.
        colors: the "#rrggbb" colors that the dataset assigns, by class name.
    """

    example_readers: Sequence[ExampleReader]
    classes: Mapping[int, str]
    skipped_class_names: Sequence[str]
    colours: Mapping[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class SupportSetReader:
    """Reads and validates support sets, and converts their boxes and points to masks."""

    feature_extractor: FeatureExtractor
    mask_generator: PromptMaskGenerator

    def read_support_set(self, images: Any, masks: Any, negatives: Any, options: ReadOptions) -> SupportSet:
        """Reads the `images`, `masks` and `negatives` arguments of `Segmenter.encode`."""
        dataset = _load_dataset(images, masks, options)
        if len(dataset.samples) > MAX_SUPPORT_IMAGES:
            raise PcnetError(
                f"{dataset.name} has {len(dataset.samples)} examples, and the limit is {MAX_SUPPORT_IMAGES}; "
                "select a few for each class, and fine-tune on the rest."
            )
        dataset = self.mask_generator.generate_masks(dataset)
        present_classes = {label: dataset.classes[label] for label in dataset.group_samples_by_class()}
        if not present_classes:
            mask_names = format_truncated_list((sample.label_file or sample.name for sample in dataset.samples), 2)
            raise PcnetError(f"Every support mask is empty ({mask_names}); annotate the object in at least one.")
        # A class that the caller names explicitly is never skipped: the encoder raises an error if it is absent.
        classes = dataset.classes if isinstance(options.classes, Mapping) else present_classes
        skipped_class_names = [
            name for label, name in dataset.classes.items() if label not in classes and dataset.has_class_name(label)
        ]

        example_readers = [functools.partial(self.read_example, sample) for sample in dataset.samples]
        negative_readers = [functools.partial(self._read_negative, image) for image in list_negatives(negatives)]
        self._check_disjoint(dataset.samples, negative_readers)
        return SupportSet([*example_readers, *negative_readers], classes, skipped_class_names, dataset.class_colors)

    def read_example(self, sample: Sample) -> SupportExample:
        """Opens a sample's image, and reads its label map at the same size."""
        source = sample.get_image_source()
        image = self.feature_extractor.open_image(source)
        if isinstance(source, Embedding):
            source = image.source
        return SupportExample(image, sample.read_aligned_label_map(source, image.shape))

    def _read_negative(self, source: Embeddable) -> SupportExample:
        image = self.feature_extractor.open_image(source)
        return SupportExample(image, np.zeros(image.shape, np.uint16))

    def _check_disjoint(self, samples: Sequence[Sample], negative_readers: Sequence[ExampleReader]) -> None:
        """Raises `PcnetError` if a negative is a copy of an example that contains a class."""
        negative_hashes = {read_negative().image.content_hash for read_negative in negative_readers}
        if not negative_hashes:
            return
        for sample in samples:
            if not sample.class_areas:
                continue
            if self.feature_extractor.open_image(sample.get_image_source()).content_hash in negative_hashes:
                raise PcnetError(
                    f"An image in negatives is one of the examples ({sample.name}); negatives must contain no class."
                )


def list_negatives(negatives: Any) -> list[Any]:
    """Returns at most `MAX_NEGATIVES` evenly spaced images from a directory, one image or an iterable of images."""
    sources = arguments.list_directory_images(negatives) or arguments.to_image_list(negatives, "negatives")
    if len(sources) <= MAX_NEGATIVES:
        return sources
    _log.warning("Of %d negatives, %d evenly spaced ones are used.", len(sources), MAX_NEGATIVES)
    return [sources[index * len(sources) // MAX_NEGATIVES] for index in range(MAX_NEGATIVES)]


def _load_dataset(images: Any, masks: Any, options: ReadOptions) -> Dataset:
    if masks is None:
        if isinstance(images, Dataset):
            return images
        if not isinstance(images, str | os.PathLike):
            raise PcnetError(
                "encode takes images and their masks, or the path of a dataset, but masks is None and images is "
                f"{arguments.describe_value(images)}."
            )
        return load_support_dataset(images, options)
    images, masks = arguments.to_image_list(images, "images"), arguments.to_image_list(masks, "masks")
    if len(images) != len(masks) or not images:
        raise PcnetError(f"images and masks must have the same length >= 1, got {len(images)} and {len(masks)}.")
    arguments.check_not_swapped(images, masks)
    pairs = {f"example {number}": pair for number, pair in enumerate(zip(images, masks, strict=True), start=1)}
    return read_pairs("The support", "in memory", pairs, options)
