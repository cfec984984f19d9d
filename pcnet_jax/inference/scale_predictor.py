"""Predicts one query at one scale: an initial pass on the whole image or on tiles, and an optional refinement pass."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pcnet_jax.config import TilingConfig
from pcnet_jax.data.io.images import IntensityWindow
from pcnet_jax.inference import network
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.feature_extractor import Embedding, FeatureExtractor
from pcnet_jax.inference.network import Features
from pcnet_jax.inference.result import ClassPrediction
from pcnet_jax.inference.support import LabelGroup, ScaleSupport
from pcnet_jax.inference.tiling import merging, planning
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.base import Prediction, SupportFeatures
from pcnet_jax.runtime import batching, devices
from pcnet_jax.structures.boxes import Box

_TILES_PER_REFINEMENT_CROP = 5
_MAX_BATCHED_SUPPORT_BYTES = 128e6
_MAX_BATCHED_CLASSES = 4


class _Tile(NamedTuple):
    """A crop of the initial pass. `grid_tile_count` is the number of tiles of the same size that cover the image."""

    box: Box
    grid_tile_count: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ScalePredictor:
    """The prediction of `image` for the classes of `scale_support`. `Predictor` creates one for each scale."""

    model: TrainedModel
    feature_extractor: FeatureExtractor
    image: Embedding
    scale_support: ScaleSupport
    intensity_window: IntensityWindow | None
    cancellation_token: CancellationToken

    def predict_logits(self) -> dict[int, ClassPrediction]:
        """Returns each class's prediction by label, on a grid that spans the image."""
        tiling, scale = self.model.tiling, self.scale_support.scale
        tile_grids = planning.plan_query_tiles(self.image.shape, scale, tiling)
        tiles = [_Tile(box, len(boxes)) for boxes in tile_grids for box in boxes]
        tile_predictions = self._predict_crops([tile.box for tile in tiles], self.scale_support.support_features)
        if tiling is None or len(tiles) == 1:
            predictions = next(tile_predictions)
        else:
            predictions = self._merge_tiles(tiles, tile_predictions, tiling)
        if tiling is None or not scale.refine:
            return predictions
        return self._refine_predictions(predictions, len(tiles), tiling)

    @property
    def _input_size(self) -> int:
        image_size, size_multiple = self.feature_extractor.image_size, self.model.module.size_multiple
        return planning.get_input_size(self.scale_support.scale, image_size, size_multiple, self.model.tiling)

    def _extract_features(self, boxes: Sequence[Box]) -> Iterator[Features]:
        self.cancellation_token()
        for features in self.feature_extractor.extract_crops(
            self.image, boxes, self.intensity_window, self._input_size
        ):
            self.cancellation_token()
            yield features

    def _predict_crops(
        self, boxes: Sequence[Box], support_features: Sequence[SupportFeatures]
    ) -> Iterator[dict[int, ClassPrediction]]:
        """Yields the predictions of each box by label. `support_features` has one item for each label group."""
        params = self.scale_support.adapted_params or self.model.get_device_params()
        label_groups, batch_size = self.scale_support.label_groups, devices.choose_batch_size(len(boxes))
        for batch in itertools.batched(self._extract_features(boxes), batch_size):
            group_outputs = []
            for labels, support in zip(label_groups, support_features, strict=True):
                items = [(features, support) for features in batch]
                group_batch_size = batch_size if _can_batch(support, labels) else 1
                group_outputs.append(
                    batching.map_batched(network.predict_crop, self.model.module, params, items, group_batch_size)
                )
            for crop_outputs in zip(*group_outputs, strict=True):
                predictions: dict[int, ClassPrediction] = {}
                for labels, output in zip(label_groups, crop_outputs, strict=True):
                    predictions |= _split_by_class(output, labels)
                yield predictions

    def _merge_tiles(
        self, tiles: Sequence[_Tile], tile_predictions: Iterator[dict[int, ClassPrediction]], tiling: TilingConfig
    ) -> dict[int, ClassPrediction]:
        labels, output_size = self.scale_support.labels, self.model.module.get_output_size(self._input_size)
        grid_shape = merging.compute_merged_shape(self.image.shape, tiles[0].box, output_size)
        merger = merging.TileMerger(len(labels), self.image.shape, grid_shape, tiling)
        for tile, predictions in zip(tiles, tile_predictions, strict=True):
            merger.add_tile(np.stack([predictions[label].logits for label in labels]), tile.box, tile.grid_tile_count)
        return {
            label: ClassPrediction(logits, logits, None) for label, logits in zip(labels, merger.logits, strict=True)
        }

    def _refine_predictions(
        self, predictions: dict[int, ClassPrediction], tile_count: int, tiling: TilingConfig
    ) -> dict[int, ClassPrediction]:
        """Predicts again on crops around each class's proposals, and blends the results into `predictions`."""
        shape, scale = self.image.shape, self.scale_support.scale
        max_crop_count = max(1, tile_count // _TILES_PER_REFINEMENT_CROP)

        @functools.cache  # Several classes may select the same crop.
        def predict_crop(box: Box) -> dict[int, ClassPrediction]:
            return next(self._predict_crops([box], self.scale_support.refinement_features))

        refined = {}
        for label, initial in predictions.items():
            proposals = merging.find_proposals(initial.logits, shape, tiling.refinement_logit_threshold)
            boxes = planning.select_refinement_crops(proposals, shape, scale, tiling, max_crop_count)
            crops = [(box, predict_crop(box)[label]) for box in boxes]
            refined[label] = _blend_refinement(initial, crops, shape, tile_count, tiling) if crops else initial
        return refined


def _can_batch(support: SupportFeatures, labels: LabelGroup) -> bool:
    """Returns whether a batch fits in memory. Each row has a copy of the support, and activations for each class."""
    support_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(support))
    return support_bytes <= _MAX_BATCHED_SUPPORT_BYTES and len(labels) <= _MAX_BATCHED_CLASSES


def _split_by_class(output: Prediction, labels: LabelGroup) -> dict[int, ClassPrediction]:
    """Copies a model's logits to the host, and splits their class axis by label."""
    logits = np.asarray(output.logits)
    uncapped_logits = np.asarray(output.intermediates.get("uncapped", logits))
    deep_maps = output.intermediates["deep"]

    def read_deep_map(index: int) -> np.ndarray:
        return np.asarray(deep_maps)[index % len(deep_maps)]  # A model may return one map for all classes.

    return {
        label: ClassPrediction(logits[index], uncapped_logits[index], functools.partial(read_deep_map, index))
        for index, label in enumerate(labels)
    }


def _blend_refinement(
    initial: ClassPrediction,
    crops: Sequence[tuple[Box, ClassPrediction]],
    image_shape: planning.Shape,
    tile_count: int,
    tiling: TilingConfig,
) -> ClassPrediction:
    """Combines a class's initial prediction with the predictions on its refinement crops."""
    if tile_count > 1:
        # Tiles are accurate enough only for proposals, so the crops replace their logits.
        crop_logits = [(box, merging.apply_tile_penalty(crop.logits, tile_count, tiling)) for box, crop in crops]
        logits = merging.blend_logits(initial.logits, crop_logits, image_shape, 1.0, tiling)
        return ClassPrediction(logits, logits, None)
    ((box, crop),) = crops
    weight = tiling.refinement_blend_weight
    uncapped = merging.blend_logits(initial.uncapped_logits, [(box, crop.uncapped_logits)], image_shape, weight, tiling)
    max_logit = weight * crop.logits.max() + (1 - weight) * initial.logits.max()
    return ClassPrediction(np.minimum(uncapped, max_logit), uncapped, initial.read_deep_map)
