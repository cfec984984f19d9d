"""Measures a support set, encodes its shots, and aggregates any subset of them into a `Support`."""

import collections
import itertools
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pcnet_jax.data.dataset import make_constant_fn
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference.adaptation import cross_validation
from pcnet_jax.inference.adaptation.cross_validation import ExampleSummary
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.crop_encoder import CropEncoder, PredictionPass, SupportCrop
from pcnet_jax.inference.feature_extractor import FeatureExtractor
from pcnet_jax.inference.support import LabelGroup, ObjectArea, ScaleSupport, Support
from pcnet_jax.inference.support_set import ExampleReader, SupportExample
from pcnet_jax.inference.tiling import planning
from pcnet_jax.inference.tiling.planning import ScalePlan
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.base import Params, ShotFeatures, SupportFeatures
from pcnet_jax.runtime import devices
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint
from pcnet_jax.structures import components

_MAX_LABEL_GROUP_SIZE = 32  # Limits the decoder's memory.
_MAX_NEGATIVE_SHOTS = 25  # Each shot slows every query, so further negatives are used only for calibration.
_MAX_RETAINED_PIXELS = 20_000_000  # A support set within this size stays in memory, and is decoded only once.


class _ExampleStatistics(NamedTuple):
    """The measurements of one example. `scales` and `object_areas` are by label, for the classes that it contains."""

    summary: ExampleSummary
    intensity_range: images.IntensityWindow | None
    scales: dict[int, ScalePlan]
    object_areas: dict[int, list[ObjectArea]]


class SupportBuilder:
    """Encodes each example's shots once, on construction, so that a support can be built from any subset of them.

    Attributes:
        example_readers: read the examples, from memory if the support set is small.
        classes: class names by label, in ascending order of label.
        summaries: one for each example.
        shot_indices: the indices of the examples that are encoded as shots.
        labels_by_scale: the classes that are segmented at each scale.
        crop_encoders: one for each scale.
        can_mirror: whether crops may be flipped. False with several classes, which could be mirror images.
    """

    def __init__(
        self,
        model: TrainedModel,
        feature_extractor: FeatureExtractor,
        example_readers: Sequence[ExampleReader],
        classes: Mapping[int, str],
        cancellation_token: CancellationToken,
    ) -> None:
        self._model = model
        self._image_size = feature_extractor.image_size
        self.example_readers = list(example_readers)
        self.classes = dict(sorted(classes.items()))
        self.can_mirror = len(classes) == 1

        statistics = devices.map_on_host(self._measure_example, range(len(example_readers)))
        self.summaries = [example.summary for example in statistics]
        example_scales: dict[int, list[ScalePlan]] = collections.defaultdict(list)
        object_areas: dict[int, list[ObjectArea]] = collections.defaultdict(list)
        for example in statistics:
            for label, scale in example.scales.items():
                example_scales[label].append(scale)
                object_areas[label] += example.object_areas[label]
        missing_names = [name for label, name in classes.items() if label not in example_scales]
        if missing_names:
            raise PcnetError(
                f"No support mask has a pixel of {format_truncated_list(missing_names)}; "
                "annotate each class in at least one example."
            )
        self._median_object_areas = {
            label: ObjectArea(*np.median(object_areas[label], axis=0).tolist()) for label in self.classes
        }
        self._intensity_window = images.merge_intensity_ranges([example.intensity_range for example in statistics])
        self.labels_by_scale = planning.group_labels_by_scale(example_scales)
        self.crop_encoders = {
            scale: CropEncoder(model, feature_extractor, scale, self._intensity_window, cancellation_token)
            for scale in self.labels_by_scale
        }

        _, negative_indices = cross_validation.split_positives_and_negatives(self.summaries)
        self.shot_indices = sorted(set(range(len(example_readers))) - set(negative_indices[_MAX_NEGATIVE_SHOTS:]))
        self._requires_tiling = any(scale.upscale or scale.refine for scale in self.labels_by_scale)
        # The last item of a key is the example's index.
        self._shots: dict[tuple[LabelGroup, PredictionPass, int], list[ShotFeatures]] = collections.defaultdict(list)
        for indices in itertools.batched(self.shot_indices, devices.choose_batch_size(len(self.shot_indices))):
            examples = devices.map_on_host(self.read_example, indices)
            for scale in self.labels_by_scale:
                self._add_shots(dict(zip(indices, examples, strict=True)), scale)

    def read_example(self, index: int) -> SupportExample:
        return self.example_readers[index]()

    def build_support(self, example_indices: Sequence[int], adapted_params: Mapping[ScalePlan, Params]) -> Support:
        """Aggregates the shots of some examples into a support without calibration or an examples fingerprint.

        Args:
            example_indices: a subset of `shot_indices`.
            adapted_params: the fine-tuned parameters of the scales that have them.
        """
        scale_supports = tuple(
            ScaleSupport(
                scale=scale,
                label_groups=self._group_labels(scale),
                support_features=self._aggregate_shots(example_indices, scale, PredictionPass.INITIAL),
                refinement_features=self._aggregate_shots(example_indices, scale, PredictionPass.REFINEMENT),
                adapted_params=adapted_params.get(scale),
            )
            for scale in self.labels_by_scale
        )
        return Support(
            classes=types.MappingProxyType(self.classes),
            median_object_areas=self._median_object_areas,
            model_fingerprint=self._model.fingerprint,
            image_size=self._image_size,
            examples_fingerprint="",
            intensity_window=self._intensity_window,
            requires_tiling=self._requires_tiling,
            scale_supports=scale_supports,
        )

    def _measure_example(self, index: int) -> _ExampleStatistics:
        example = self.read_example(index)
        image, label_map = example
        if len(self.example_readers) * label_map.size <= _MAX_RETAINED_PIXELS:
            self.example_readers[index] = make_constant_fn(example)
        scales, object_areas = {}, {}
        for label in self.classes:
            mask = label_map == label
            if mask.any():
                scales[label] = planning.plan_scale(mask, self._image_size, self._model.tiling)
                object_areas[label] = [
                    ObjectArea(component.area, component.area / mask.size)
                    for component in components.find_components(mask)
                ]
        label_map_hash = compute_stored_fingerprint(np.ascontiguousarray(label_map).data)
        summary = ExampleSummary(image.content_hash, label_map_hash, frozenset(scales))
        return _ExampleStatistics(summary, image.intensity_range, scales, object_areas)

    def _group_labels(self, scale: ScalePlan) -> list[LabelGroup]:
        return list(itertools.batched(self.labels_by_scale[scale], _MAX_LABEL_GROUP_SIZE))

    def _add_shots(self, examples: Mapping[int, SupportExample], scale: ScalePlan) -> None:
        """Encodes the crops of `examples`, which are by index, at one scale."""
        crop_encoder, crops = self.crop_encoders[scale], []
        for index, example in examples.items():
            example_crops = crop_encoder.select_crops(index, example, self.labels_by_scale[scale])
            self._requires_tiling |= any(crop.box.shape != example.image.shape for crop in example_crops)
            crops += [*example_crops, *self._select_close_ups(index, example, scale)]
        for labels, shots in crop_encoder.encode_crops(examples, crops, self._group_labels(scale)).items():
            for crop, shot in zip(crops, shots, strict=True):
                self._shots[labels, crop.prediction_pass, crop.example_index].append(shot)

    def _select_close_ups(self, index: int, example: SupportExample, scale: ScalePlan) -> list[SupportCrop]:
        """Returns the additional crops that augment a small support set whose queries are not tiled."""
        tiling = self._model.tiling
        object_count = sum(len(summary.present_labels) for summary in self.summaries)
        if tiling is None or scale.tile_size or object_count > tiling.close_up_max_objects:
            return []
        boxes = planning.select_close_up_crops(example.labels, self.labels_by_scale[scale], tiling)
        return [SupportCrop(index, PredictionPass.INITIAL, box, self.can_mirror) for box in boxes]

    def _aggregate_shots(
        self, example_indices: Sequence[int], scale: ScalePlan, prediction_pass: PredictionPass
    ) -> list[SupportFeatures]:
        """Returns the support features of each label group, or an empty list if `scale` lacks this pass."""
        support_features = []
        for labels in self._group_labels(scale):
            shots = [shot for index in example_indices for shot in self._shots[labels, prediction_pass, index]]
            if shots:
                support_features.append(self.crop_encoders[scale].aggregate_shots(shots))
        return support_features
