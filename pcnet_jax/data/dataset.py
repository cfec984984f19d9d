"""The dataset type that every reader returns: an index of samples, whose pixels are read on demand."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcnet_jax.data import class_names
from pcnet_jax.data.io import images, mask_files
from pcnet_jax.data.orientation import align_instances, align_label_map
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.storage import fingerprints
from pcnet_jax.structures import components
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance, assign_instance_ids
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap

# Increment this when a reader returns different pixels or labels for the same files, to invalidate caches.
_READER_VERSION = 1


def make_constant_fn[T](value: T) -> Callable[[], T]:
    """Returns a function that returns `value`, for a lazy field whose value is already known."""
    return lambda: value


def count_class_areas(labels: LabelMap) -> dict[int, int]:
    """Returns the pixel count of each foreground label in a label map."""
    return {label: area for label, area in mask_files.count_values(labels).items() if label != IGNORE_INDEX}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a dataset that cannot be inferred from its files. docs/data.md has the details.

    Attributes:
        mask_values: "binary" or "labels" sets how the pixel values of mask files are interpreted; "auto" infers it.
        classes: a class list file, the name of a built-in list, or the class name of each label.
        image_pattern: with `mask_pattern`, pairs files whose names match in the parts that `*` stands for.
        mask_pattern: see `image_pattern`.
        split: the dataset's own split to read, such as "train"; empty for all.
        boxes: "outline" keeps boxes and points as prompts for SAM; "fill" uses them as drawn.
        bands: the bands of a multi-band image to read, counted from 1; empty for the default.
        unannotated: "negative" keeps images without annotations, and "skip" drops them. "auto" drops them only if
            `Dataset.lists_every_image`.
    """

    mask_values: str = "auto"
    classes: str | Mapping[int, str] = ""
    image_pattern: str = ""
    mask_pattern: str = ""
    split: str = ""
    boxes: str = "outline"
    bands: tuple[int, ...] = ()
    unannotated: str = "auto"

    def skip_unannotated_by_default(self) -> "ReadOptions":
        """Replaces `unannotated="auto"` with "skip". In a support set, one wrong negative can suppress a class."""
        return dataclasses.replace(self, unannotated="skip") if self.unannotated == "auto" else self


# A box around an object, or (x, y) points on it, in pixels.
Prompt = Box | tuple[tuple[float, float], ...]
# SAM's mask for each prompt, or None for a prompt that stays filled as drawn.
PromptMasks = Sequence[Instance | None]


class PromptAnnotations(NamedTuple):
    """The objects of one image that are annotated only by a box or points.

    Attributes:
        prompts: one for each such object.
        image_shape: the (height, width) that the coordinates refer to, which may be that before EXIF orientation.
        build_label_map: returns the whole label map of the image, with a mask in place of each prompt.
        build_instances: returns all instances of the image, with a mask in place of each prompt.
    """

    prompts: Sequence[Prompt]
    image_shape: tuple[int, int]
    build_label_map: Callable[[PromptMasks], LabelMap]
    build_instances: Callable[[PromptMasks], list[Instance]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """One image and its annotations.

    Attributes:
        name: identifies the sample in its dataset; usually the image's relative path without the suffix.
        get_image_source: returns the image's path, encoded bytes or array.
        read_label_map: returns the label map as annotated. `read` also aligns it with the upright image.
        read_instances: returns the instances as annotated. It is None for a mask file, which has only a label map.
        class_areas: the pixel count of each foreground label that is present.
        pixel_count: the number of pixels in the label map.
        image_file: the image's path, if it is a file.
        label_file: the path of the mask or annotation file, if there is one.
        prompt_annotations: boxes and points without a mask. While it is set, the other fields use them as drawn.
        is_unannotated: whether an export lists the image without annotations, so that it may not be a true negative.
        bands: the bands that `read` returns, counted from 1; empty for the default.
    """

    name: str
    get_image_source: Callable[[], images.ImageSource]
    read_label_map: Callable[[], LabelMap]
    read_instances: Callable[[], list[Instance]] | None = None
    class_areas: Mapping[int, int]
    pixel_count: int
    image_file: Path | None = None
    label_file: Path | None = None
    prompt_annotations: PromptAnnotations | None = None
    is_unannotated: bool = False
    bands: tuple[int, ...] = ()

    def read(self) -> tuple[np.ndarray, LabelMap]:
        """Returns the upright image at its original bit depth, and its label map of the same height and width."""
        source = self.get_image_source()
        image = images.read_image(source, bands=self.bands)
        return image, self.read_aligned_label_map(source, image.shape[:2])

    def read_aligned_label_map(self, source: images.ImageSource, image_shape: tuple[int, ...]) -> LabelMap:
        """Returns the label map in the orientation of the image `source`, whose upright shape is `image_shape`."""
        label_name, image_name = self.label_file or "The mask", self.image_file or self.name
        return align_label_map(self.read_label_map(), source, image_shape, label_name, image_name)

    @functools.cached_property
    def content_hash(self) -> str:
        """The hash of the image file's bytes, or of the pixels of an array. Exports and work directories store it."""
        source = self.get_image_source()
        if isinstance(source, Path):
            return fingerprints.hash_file(source)
        return fingerprints.hash_bytes(source if isinstance(source, bytes) else images.read_image(source).tobytes())


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """Annotated images with a common set of classes.

    Attributes:
        name: identifies the dataset in messages and reports; usually its directory's name.
        format_name: the detected format, for `pcnet inspect`.
        mask_description: how the annotations were converted to label maps, for `pcnet inspect`.
        classes: the class name of each foreground label.
        samples: the annotated images.
        problems: a message for each file or annotation that was skipped.
        is_synthetic: whether the images come from a built-in generator.
        lists_every_image: whether the export includes images that nobody has annotated yet, as CVAT's exports do.
        generated_mask_count: the number of masks that SAM generated from boxes and points.
        class_colors: the `#rrggbb` color that the labelling app stored for each class name.
    """

    name: str
    format_name: str
    mask_description: str
    classes: Mapping[int, str]
    samples: Sequence[Sample]
    problems: Sequence[str] = ()
    is_synthetic: bool = False
    lists_every_image: bool = False
    generated_mask_count: int = 0
    class_colors: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def prompt_count(self) -> int:
        """The number of boxes and points that have no mask yet."""
        return sum(len(sample.prompt_annotations.prompts) for sample in self.samples if sample.prompt_annotations)

    def read_instances(self, sample: Sample) -> tuple[list[Instance], tuple[int, int]]:
        """Returns a sample's instances on the upright image, with their class names, and that image's (height, width).

        The instances of a mask file are its connected components.
        """
        source = sample.get_image_source()
        image_shape = images.read_image_shape(source)
        name_by_label = {**self.classes, IGNORE_INDEX: class_names.IGNORE}
        if sample.read_instances is None:
            present_classes = {label: name_by_label[label] for label in (*sample.class_areas, IGNORE_INDEX)}
            labels = sample.read_aligned_label_map(source, image_shape)
            return assign_instance_ids(components.find_instances(labels, present_classes)), image_shape
        instances = [
            dataclasses.replace(instance, name=name_by_label[instance.label]) for instance in sample.read_instances()
        ]
        image_name = sample.image_file or sample.name
        return align_instances(instances, source, image_shape, sample.label_file, image_name), image_shape

    def mark_empty_as_unannotated(self) -> "Dataset":
        """Marks samples without foreground as unannotated, for CVAT's exports of an empty file for such images."""
        samples = [dataclasses.replace(sample, is_unannotated=not sample.class_areas) for sample in self.samples]
        return dataclasses.replace(self, samples=samples, lists_every_image=True)

    def list_files(self) -> list[Path]:
        """Returns the sorted, distinct paths of all image and label files."""
        return sorted({path for sample in self.samples for path in (sample.image_file, sample.label_file) if path})

    def compute_fingerprint(self) -> str:
        """Returns a cache key that changes when a file changes, or the way in which the files are read."""
        return fingerprints.compute_fingerprint(
            version=_READER_VERSION,
            files=fingerprints.compute_stat_fingerprint(self.list_files()),
            mask_description=self.mask_description,
            index=self.compute_index_fingerprint(),
        )

    def compute_index_fingerprint(self) -> str:
        """Returns a fingerprint of the classes, sample names and class areas. It ignores where the files are."""
        samples = [(sample.name, sorted(sample.class_areas.items())) for sample in self.samples]
        return fingerprints.compute_fingerprint(classes=sorted(self.classes.items()), samples=samples)

    def has_class_name(self, label: int) -> bool:
        """Returns whether the class has a real name, and not a placeholder: a number, a color or "object"."""
        name = self.classes[label]
        return not (name.isdigit() or name == "object" or name.startswith("#"))

    def get_qualified_name(self, label: int) -> str:
        """Returns a name that identifies the class across datasets. A placeholder becomes `DATASET/NAME`."""
        return self.classes[label] if self.has_class_name(label) else f"{self.name}/{self.classes[label]}"

    def find_labels(self, name: str) -> set[int]:
        """Returns the labels of the classes that match `name`, which is `NAME` or `DATASET/NAME`, in canonical form."""
        canonical_name = class_names.canonicalize_name(name)
        return {
            label
            for label, class_name in self.classes.items()
            if canonical_name in map(class_names.canonicalize_name, (class_name, f"{self.name}/{class_name}"))
        }

    def match_classes(self, classes: Mapping[int, str], source_name: str) -> dict[int, int]:
        """Maps each label of `classes` to this dataset's label of the same name.

        If both have a single class, the two match whatever their names.

        Raises:
            PcnetError: if a name matches no class or several. The message calls `classes` `source_name`.
        """
        if len(classes) == len(self.classes) == 1:
            return dict(zip(classes, self.classes, strict=True))
        matches_by_label = {label: self.find_labels(name) for label, name in classes.items()}
        if unmatched_names := [classes[label] for label, matches in matches_by_label.items() if len(matches) != 1]:
            raise PcnetError(
                f"{source_name} has the classes {format_truncated_list(unmatched_names)}, but {self.name} has "
                f"{format_truncated_list(self.classes.values(), 12)}; use the same class names in both."
            )
        return {label: min(matches) for label, matches in matches_by_label.items()}

    def group_samples_by_class(self, min_pixels: int = 1, min_area_fraction: float = 0.0) -> dict[int, list[int]]:
        """Returns the indices of the samples that contain each class, sorted by label.

        Args:
            min_pixels: the minimum area of the class in a sample.
            min_area_fraction: the same minimum, as a fraction of the image's area. Both apply.
        """
        indices_by_label: dict[int, list[int]] = {}
        for index, sample in enumerate(self.samples):
            for label, area in sample.class_areas.items():
                if area >= max(min_pixels, min_area_fraction * sample.pixel_count):
                    indices_by_label.setdefault(label, []).append(index)
        return dict(sorted(indices_by_label.items()))
