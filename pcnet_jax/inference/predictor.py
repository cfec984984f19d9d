"""Computes a query's logits and label map from a support."""

import dataclasses
from collections.abc import Callable, Sequence

from pcnet_jax.errors import PcnetError
from pcnet_jax.inference import result
from pcnet_jax.inference.adaptation.calibration import apply_threshold_offset
from pcnet_jax.inference.cancellation import CancellationToken, skip_cancellation_check
from pcnet_jax.inference.feature_extractor import Embedding, FeatureExtractor
from pcnet_jax.inference.result import ClassPrediction, Predictions, Result
from pcnet_jax.inference.scale_predictor import ScalePredictor
from pcnet_jax.inference.support import Support
from pcnet_jax.inference.tiling import planning
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.runtime import devices
from pcnet_jax.structures.boxes import Box


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """Segments query images with a support that `model`, or one of its previous versions, encoded.

    Attributes:
        threshold: the default probability above which a pixel is foreground.
        min_area: connected components with fewer pixels are removed. If it is 0, none are, and the support's object
            sizes determine which components count as objects.
        load_previous_predictors: returns the predictors of the default model's previous versions, whose saved supports
            remain valid. It is called only for a support from another model.
    """

    model: TrainedModel
    feature_extractor: FeatureExtractor = dataclasses.field(repr=False)
    threshold: float
    min_area: int = 0
    load_previous_predictors: Callable[[], Sequence["Predictor"]] = dataclasses.field(default=tuple, repr=False)

    def predict_logits(
        self, image: Embedding, support: Support, cancellation_token: CancellationToken | None = None
    ) -> Predictions:
        """Returns each class's logits by label, on a grid that spans the image, with calibration applied.

        The backbone runs once on each crop, for all the classes of its scale.
        """
        predictor = self._select_predictor(support)
        cancellation_token = devices.with_cancellation(cancellation_token or skip_cancellation_check)
        predictions: dict[int, ClassPrediction] = {}
        for scale_support in support.scale_supports:
            scale_predictor = ScalePredictor(
                model=predictor.model,
                feature_extractor=predictor.feature_extractor,
                image=image,
                scale_support=scale_support,
                intensity_window=support.intensity_window,
                cancellation_token=cancellation_token,
            )
            predictions |= scale_predictor.predict_logits()
        for label, calibration in support.checks.items():
            logits = apply_threshold_offset(predictions[label].logits, calibration.offset)
            predictions[label] = predictions[label]._replace(logits=logits)
        return predictions

    def postprocess(
        self, predictions: Predictions, support: Support, shape: tuple[int, ...], threshold: float | None = None
    ) -> Result:
        """Resizes the logits to `shape`, which is (height, width), and thresholds them."""
        min_object_areas = {} if self.min_area else support.compute_min_areas(shape)
        return result.postprocess(
            predictions, support.classes, shape, threshold or self.threshold, self.min_area, min_object_areas
        )

    def plan_default_crops(self, image_shape: tuple[int, int]) -> list[Box]:
        """Returns the crops of a query at the default scale: the whole image, unless it is very wide or tall."""
        return next(planning.plan_query_tiles(image_shape, planning.ScalePlan(), self.model.tiling))

    def check_support(self, support: Support) -> None:
        """Raises `PcnetError` if `support` was encoded by another model or needs an option that is disabled."""
        self._select_predictor(support)

    def _select_predictor(self, support: Support) -> "Predictor":
        """Validates `support`, and returns the predictor of the model that encoded it."""
        if not isinstance(support, Support):
            raise PcnetError(f"support must be a Support from `encode`, got a {type(support).__name__}.")
        fingerprint = support.model_fingerprint
        candidates = [self] if self.model.has_fingerprint(fingerprint) else self.load_previous_predictors()
        matches = [candidate for candidate in candidates if candidate.model.has_fingerprint(fingerprint)]
        if not matches:
            raise PcnetError(self._describe_mismatch(support))
        if support.requires_tiling and self.model.tiling is None:
            raise PcnetError(
                "The support was encoded from cropped or upscaled examples, but this Segmenter has zoom=False; pass "
                "--zoom (zoom=True in Python), or encode the examples again without it."
            )
        if support.adapted and self.model.adaptation is None:
            raise PcnetError(
                "The support has a head that was adapted to its examples, but this Segmenter has adapt=False; omit "
                "--no-adapt (adapt=False in Python), or encode the examples again with it."
            )
        return matches[0]

    def _describe_mismatch(self, support: Support) -> str:
        image_size = self.feature_extractor.image_size
        if support.image_size not in (0, image_size):
            return (
                f"The support was encoded with image_size={support.image_size}, but this Segmenter has "
                f"image_size={image_size}; load it with that size, or encode the examples again."
            )
        causes = "model or bands" if support.image_size else "model, image_size or bands"
        return (
            f"The support was encoded by another {causes} than this Segmenter's (image_size={image_size}, "
            f"bands={self.feature_extractor.bands}); encode the examples again."
        )
