"""Selects crops of support examples and encodes them as shots, both for a support and for adaptation episodes."""

import enum
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pcnet_jax.data.io import images
from pcnet_jax.inference import network
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.feature_extractor import CropRequest, FeatureExtractor
from pcnet_jax.inference.network import Features
from pcnet_jax.inference.support import LabelGroup
from pcnet_jax.inference.support_set import SupportExample
from pcnet_jax.inference.tiling import planning
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.base import ShotFeatures, SupportFeatures
from pcnet_jax.models.mask_pyramid import PackedMask, pack_mask
from pcnet_jax.runtime import batching, devices
from pcnet_jax.structures.boxes import Box


class PredictionPass(enum.Enum):
    """The pass over a query in which a support crop is used."""

    INITIAL = enum.auto()
    REFINEMENT = enum.auto()


class SupportCrop(NamedTuple):
    """The part of a support example within `box`, flipped horizontally if `mirrored`."""

    example_index: int
    prediction_pass: PredictionPass
    box: Box
    mirrored: bool = False


class CropEncoder:
    """Selects and encodes the crops of one support set at one scale.

    The support and the adaptation episodes share an instance, so the episodes reuse the support's crops and shots.

    Attributes:
        module: the few-shot model.
        input_size: the side of the network's input at `scale`, in pixels.
    """

    def __init__(
        self,
        model: TrainedModel,
        feature_extractor: FeatureExtractor,
        scale: planning.ScalePlan,
        intensity_window: images.IntensityWindow | None,
        cancellation_token: CancellationToken,
    ) -> None:
        self.module = network.require_few_shot_model(model.module)
        self.scale = scale
        self.input_size = planning.get_input_size(
            scale, feature_extractor.image_size, self.module.size_multiple, model.tiling
        )
        self._params = model.get_device_params()
        self._tiling = model.tiling
        self._feature_extractor = feature_extractor
        self._intensity_window = intensity_window
        self._cancellation_token = cancellation_token
        self._selected_crops: dict[tuple[int, LabelGroup], list[SupportCrop]] = {}
        # The batch size affects rounding, so `encode_crop` reuses only shots that were computed without batching.
        self._unbatched_shots: dict[tuple[SupportCrop, LabelGroup], ShotFeatures] = {}

    def select_crops(self, example_index: int, example: SupportExample, labels: Sequence[int]) -> list[SupportCrop]:
        """Returns an example's crops for `labels`: those of the initial pass, then those of any refinement pass."""
        key = example_index, tuple(labels)
        if key not in self._selected_crops:
            self._selected_crops[key] = [
                SupportCrop(example_index, prediction_pass, box)
                for prediction_pass, boxes in self._select_boxes(example, labels).items()
                for box in boxes
            ]
        return self._selected_crops[key]

    def encode_crops(
        self, examples: Mapping[int, SupportExample], crops: Sequence[SupportCrop], label_groups: Sequence[LabelGroup]
    ) -> dict[LabelGroup, list[ShotFeatures]]:
        """Encodes crops in batches. The backbone runs once on each crop, for all label groups.

        Args:
            examples: the examples that `crops` refer to, by index.
            crops: the crops to encode.
            label_groups: each group of labels is encoded as one multi-channel mask.

        Returns:
            For each label group, one shot for each crop.
        """
        shots = self._compute_shots(examples, crops, label_groups)
        if devices.choose_batch_size(len(crops)) == 1:
            for labels, group_shots in shots.items():
                self._unbatched_shots |= {(crop, labels): shot for crop, shot in zip(crops, group_shots, strict=True)}
        return shots

    def encode_crop(self, example: SupportExample, crop: SupportCrop, label: int) -> ShotFeatures:
        """Returns the shot of one crop for one class, reusing a result of `encode_crops` if there is one."""
        labels = (label,)
        if (crop, labels) in self._unbatched_shots:
            return self._unbatched_shots[crop, labels]
        (shot,) = self._compute_shots({crop.example_index: example}, [crop], [labels])[labels]
        return shot

    def aggregate_shots(self, shots: Sequence[ShotFeatures]) -> SupportFeatures:
        """Pads one or more shots to a standard count, and aggregates them."""
        return network.aggregate(self.module, self._params, network.pad_shots(list(shots)))

    def extract_features(self, example: SupportExample, crop: SupportCrop) -> Features:
        """Returns the backbone's features of one crop."""
        self._cancellation_token()
        request = CropRequest(example.image, crop.box, crop.mirrored)
        (features,) = self._feature_extractor.extract_batched([request], self._intensity_window, self.input_size)
        return features

    def _select_boxes(self, example: SupportExample, labels: Sequence[int]) -> dict[PredictionPass, list[Box]]:
        def read_pixels() -> images.RgbImage:
            return images.to_rgb8(example.image.read_image(), self._intensity_window)

        initial_boxes = planning.select_support_crops(read_pixels, example.labels, labels, self.scale, self._tiling)
        if self._tiling is None or not self.scale.refine:
            return {PredictionPass.INITIAL: initial_boxes}
        refinement_boxes = planning.select_support_refinement_crops(example.labels, labels, self.scale, self._tiling)
        return {PredictionPass.INITIAL: initial_boxes, PredictionPass.REFINEMENT: refinement_boxes or initial_boxes}

    def _compute_shots(
        self, examples: Mapping[int, SupportExample], crops: Sequence[SupportCrop], label_groups: Sequence[LabelGroup]
    ) -> dict[LabelGroup, list[ShotFeatures]]:
        batch_size = devices.choose_batch_size(len(crops))
        requests = [CropRequest(examples[crop.example_index].image, crop.box, crop.mirrored) for crop in crops]
        features = self._feature_extractor.extract_batched(requests, self._intensity_window, self.input_size)

        def pack_crop_mask(labels: LabelGroup, crop: SupportCrop) -> PackedMask:
            label_map = examples[crop.example_index].crop_labels(crop.box, crop.mirrored)
            return pack_mask(label_map, labels, self.input_size)

        shots: dict[LabelGroup, list[ShotFeatures]] = {labels: [] for labels in label_groups}
        for batch in itertools.batched(crops, batch_size):
            self._cancellation_token()
            batch_features = list(itertools.islice(features, len(batch)))
            for labels in label_groups:
                masks = devices.map_on_host(functools.partial(pack_crop_mask, labels), batch)
                items = list(zip(batch_features, masks, strict=True))
                shots[labels] += batching.map_batched(
                    network.encode_packed_shot, self.module, self._params, items, batch_size
                )
        return shots
