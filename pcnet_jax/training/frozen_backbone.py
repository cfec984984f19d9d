"""Supplies a frozen backbone's features to training, from the feature cache on disk or computed inside the step."""

import jax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from pcnet_jax.data.io.images import RgbImage
from pcnet_jax.inference.cache import ArrayCache
from pcnet_jax.inference.exports import Export
from pcnet_jax.inference.feature_extractor import FeatureExtractor
from pcnet_jax.inference.segmenter import Segmenter
from pcnet_jax.models.backbones.base import Architecture, Backbone
from pcnet_jax.models.backbones.features import FeatureMaps
from pcnet_jax.models.base import Model, Params
from pcnet_jax.storage import files
from pcnet_jax.structures.boxes import Box
from pcnet_jax.training.augmentation import has_fresh_augmentation
from pcnet_jax.training.examples import RawBatch, RawExample
from pcnet_jax.training.loaders import stack_trees


def extract_example_features(
    architecture: Architecture, backbone_params: Params, example: RawExample
) -> list[Float[Array, "views _h _w _c"]]:
    """Returns the example's cached feature maps if it has them, and otherwise runs the backbone without a gradient."""
    if "features" in example:
        return example["features"]
    feature_maps = architecture.apply({"params": backbone_params}, example["images"])
    return jax.lax.stop_gradient(feature_maps)  # type: ignore[return-value]


class FrozenBackbone:
    """The part of a backbone that a model does not train, and its feature cache.

    Attributes:
        architecture: the Flax module of the frozen part.
        has_feature_cache: whether batches carry cached features, so that the step does not run the backbone.
        params: the frozen parameters that the step needs; None with a feature cache.
        pretrained_params: the parameters of the whole backbone, including any stages that the model trains.
    """

    def __init__(self, config: ConfigDict, model: Model, backbone: Backbone) -> None:
        self._config = config
        self._backbone = backbone
        frozen_part = model.get_frozen_backbone(backbone)
        max_cache_bytes = config.feature_cache_gb * 1e9
        cache = ArrayCache(max_cache_bytes, files.get_cache_directory("features") if max_cache_bytes else None)
        self._feature_extractor = FeatureExtractor(frozen_part, config.image_size, cache)
        self.architecture = frozen_part.architecture
        # A run that started with fresh augmentation keeps it, even if it resumes with feature_cache_gb > 0.
        self.has_feature_cache = bool(max_cache_bytes) and not has_fresh_augmentation(config)
        self.params = None if self.has_feature_cache else frozen_part.params
        self.pretrained_params = backbone.params

    def add_cached_features(self, batch: RawBatch) -> RawBatch:
        """Returns `batch` with its "features" if the run has a feature cache, and otherwise unchanged."""
        if not self.has_feature_cache:
            return batch
        example_count, view_count, *image_shape = batch["images"].shape
        views = batch["images"].reshape(-1, *image_shape)
        feature_maps = stack_trees([self._extract_features(pixels) for pixels in views])
        features = [array.reshape(example_count, view_count, *array.shape[1:]) for array in feature_maps]
        return {**batch, "features": features}

    def _extract_features(self, pixels: RgbImage) -> FeatureMaps:
        image = self._feature_extractor.open_image(pixels)
        (features,) = self._feature_extractor.extract_crops(image, [Box(0, 0, *pixels.shape[:2])])
        return features.maps

    def build_segmenter(self, params: Params) -> Segmenter:
        """Returns the `Segmenter` that an export of `params` would load as. It shares the run's feature cache."""
        export = Export(
            config=self._config.to_dict(),
            params=params,
            backbone_checksum=self._backbone.checksum,
            trained_classes=(),
            step=0,
        )
        return Segmenter.from_export(export, self._backbone, self._feature_extractor.cache)
