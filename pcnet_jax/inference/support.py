"""`Support`, the encoded form of a support set, and its file format."""

import dataclasses
import json
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from pcnet_jax.data.io.images import IntensityWindow
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.tiling.planning import ScalePlan
from pcnet_jax.migrations.supports import migrate_support_metadata
from pcnet_jax.models.base import Params, SupportFeatures
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.versions import check_format_version

FORMAT_VERSION = 2
_MIN_AREA_RATIO = 1 / 20  # The smallest object, relative to the median object of the support set.

type LabelGroup = tuple[int, ...]  # The labels of the classes that one call of the model predicts.


class ObjectArea(NamedTuple):
    """An object's area in pixels, and as a fraction of its image. Saved supports depend on the field order."""

    pixels: float
    fraction: float


class ScaleSupport(NamedTuple):
    """The part of a support for the classes that are segmented at one scale.

    Attributes:
        support_features: the aggregated shots of each label group.
        refinement_features: the same for the refinement pass, if `scale` has one.
        adapted_params: the fine-tuned parameters of the head, or None to use the model's.
    """

    scale: ScalePlan
    label_groups: Sequence[LabelGroup]
    support_features: Sequence[SupportFeatures]
    refinement_features: Sequence[SupportFeatures] = ()
    adapted_params: Params | None = None

    @property
    def labels(self) -> list[int]:
        return [label for group in self.label_groups for label in group]


class ThresholdCalibration(NamedTuple):
    """A class's calibrated threshold, and its image-level errors in cross-validation.

    Saved supports depend on the field order.

    Attributes:
        offset: the model's logit that is mapped to a probability of 0.5.
        missed: the number of false negatives among `examples`.
        examples: the number of held-out images that contain the class.
        flagged: the number of false positives among `negatives`.
        negatives: the number of held-out images that do not contain the class.
    """

    offset: float
    missed: int
    examples: int
    flagged: int
    negatives: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Support:
    """An encoded support set, for any number of queries. It is valid only for the model that encoded it.

    Attributes:
        classes: class names by label.
        checks: the threshold calibration by label; empty if the support set had no negatives.
        median_object_areas: the area of the support set's median object, by label.
        colors: the "#rrggbb" overlay colors that the labelling app assigned, by class name.
        model_fingerprint: identifies the model that encoded it.
        image_size: that model's input size in pixels, or 0 if it is unknown.
        examples_fingerprint: equal for supports from the same images, masks and adaptation config.
        requires_tiling: whether the examples were cropped or upscaled, so that queries must be too.
        intensity_window: maps images with more than 8 bits per channel to 8 bits, as for the examples.
        scale_supports: the encoded examples for each scale.
    """

    classes: Mapping[int, str]
    checks: Mapping[int, ThresholdCalibration] = dataclasses.field(default_factory=dict, repr=False)
    median_object_areas: Mapping[int, ObjectArea] = dataclasses.field(default_factory=dict, repr=False)
    colours: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    model_fingerprint: str = dataclasses.field(repr=False)
    image_size: int = dataclasses.field(default=0, repr=False)
    examples_fingerprint: str = dataclasses.field(repr=False)
    requires_tiling: bool = dataclasses.field(repr=False)
    intensity_window: IntensityWindow | None = dataclasses.field(repr=False)
    scale_supports: Sequence[ScaleSupport] = dataclasses.field(repr=False)

    @property
    def adapted(self) -> bool:
        """Whether it contains a head that was fine-tuned on the examples."""
        return any(scale_support.adapted_params for scale_support in self.scale_supports)

    def with_adaptation_from(self, other: "Support") -> "Support":
        """Returns a copy with the fine-tuned heads and thresholds of `other`, a support for the same classes."""
        params_by_scale = {part.scale: part.adapted_params for part in other.scale_supports}
        return dataclasses.replace(
            self,
            examples_fingerprint=fingerprints.compute_stored_fingerprint(
                self.examples_fingerprint, other.examples_fingerprint
            ),
            checks={label: calibration for label, calibration in other.checks.items() if label in self.classes},
            scale_supports=tuple(
                part._replace(adapted_params=params_by_scale.get(part.scale)) for part in self.scale_supports
            ),
        )

    def compute_min_areas(self, shape: tuple[int, ...]) -> dict[int, float]:
        """Returns, by label, the area in pixels from which a connected component counts as an object.

        A component is too small only if it is far smaller than the support set's median object both in pixels and as a
        fraction of the image, whose (height, width) is `shape`.
        """
        return {
            label: _MIN_AREA_RATIO * min(area.pixels, area.fraction * shape[0] * shape[1])
            for label, area in self.median_object_areas.items()
        }

    def to_bytes(self) -> bytes:
        """Returns a safetensors file. Its JSON metadata has the support's trees, with tensor names as their leaves."""
        array_trees = [
            (part.support_features, part.refinement_features, part.adapted_params) for part in self.scale_supports
        ]
        leaves, structure = jax.tree.flatten(array_trees)
        tensors = {str(index): np.ascontiguousarray(leaf) for index, leaf in enumerate(leaves)}
        name_trees = jax.tree.unflatten(structure, list(tensors))
        metadata = {
            "format_version": FORMAT_VERSION,
            "model": self.model_fingerprint,
            "image_size": self.image_size,
            "examples": self.examples_fingerprint,
            "cropped": self.requires_tiling,
            "classes": list(self.classes.items()),
            "checks": list(self.checks.items()),
            "typical": list(self.median_object_areas.items()),
            "colours": dict(self.colours),
            "window": self.intensity_window,
            "encodings": [
                [part.scale, part.label_groups, *trees]
                for part, trees in zip(self.scale_supports, name_trees, strict=True)
            ],
        }
        return safetensors.numpy.save(tensors, metadata={"support": json.dumps(metadata)})

    def save(self, path: files.PathLike) -> None:
        """Writes one safetensors file, which `Segmenter.load_support` and `--support` read."""
        files.write_bytes(Path(path), self.to_bytes())


def read_support(path: Path) -> Support:
    """Reads a file that `Support.save` wrote, in the current or an older format version."""
    try:
        with safetensors.safe_open(path, "numpy") as tensor_file:
            metadata = json.loads(tensor_file.metadata()["support"])
            check_format_version(path, metadata["format_version"], FORMAT_VERSION)
            metadata = migrate_support_metadata(metadata, lambda: fingerprints.hash_file(path))
            scale_supports = tuple(_read_scale_support(entry, tensor_file) for entry in metadata["encodings"])
        return Support(
            classes=types.MappingProxyType(dict(metadata["classes"])),
            checks={label: ThresholdCalibration(*values) for label, values in metadata["checks"]},
            median_object_areas={label: ObjectArea(*values) for label, values in metadata["typical"]},
            colours=metadata["colours"],
            model_fingerprint=metadata["model"],
            image_size=metadata["image_size"],
            examples_fingerprint=metadata["examples"],
            requires_tiling=metadata["cropped"],
            intensity_window=metadata["window"] and tuple(metadata["window"]),
            scale_supports=scale_supports,
        )
    except PcnetError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise PcnetError(f"{path} is not a saved support ({error}); encode the examples again.") from error


def _read_scale_support(entry: Sequence[Any], tensor_file: Any) -> ScaleSupport:
    """Converts an item of the metadata's "encodings", and loads its tensors onto the device."""
    scale, label_groups, *name_trees = entry
    array_trees = jax.device_put(jax.tree.map(tensor_file.get_tensor, name_trees))
    support_features, refinement_features, adapted_params = array_trees
    return ScaleSupport(
        ScalePlan(*scale), list(map(tuple, label_groups)), support_features, refinement_features, adapted_params
    )
