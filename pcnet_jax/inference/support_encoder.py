"""Encodes a support set: aggregates its shots, fine-tunes the head on it, and calibrates each class's threshold."""

import collections
import dataclasses
import functools
import logging
import math
import types
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from tqdm import tqdm

from pcnet_jax.config import AdaptationConfig
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.inference import network
from pcnet_jax.inference.adaptation import calibration, cross_validation, fine_tuning
from pcnet_jax.inference.adaptation.episode_sampler import AdaptationEpisodeSampler
from pcnet_jax.inference.cache import Arrays
from pcnet_jax.inference.cancellation import CancellationToken, skip_cancellation_check
from pcnet_jax.inference.feature_extractor import FeatureExtractor
from pcnet_jax.inference.predictor import Predictor
from pcnet_jax.inference.support import ScaleSupport, Support, ThresholdCalibration
from pcnet_jax.inference.support_builder import SupportBuilder
from pcnet_jax.inference.support_set import ExampleReader, SupportSet
from pcnet_jax.inference.tiling.planning import ScalePlan
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.base import Params, SupervisedModel
from pcnet_jax.models.similarity.model import SimilarityNet
from pcnet_jax.runtime import devices
from pcnet_jax.storage.fingerprints import compute_fingerprint, compute_stored_fingerprint

_log = logging.getLogger(__name__)

# Increment this when a change affects fine-tuned parameters or calibrated thresholds: crop selection, episode sampling,
# the optimizer, the calibration, or the forward pass or loss of a few-shot model.
_ADAPTATION_CACHE_VERSION = 1
_MAX_CALIBRATION_IMAGES = 60

# For each scale at which fine-tuning helped, the parameters that were not trained on each half of the examples.
type _HeldOutParams = Mapping[ScalePlan, Sequence[Params]]


@dataclasses.dataclass(frozen=True, eq=False)
class SupportEncoder:
    """Converts support examples to a `Support`. `predictor` segments the held-out examples during calibration."""

    model: TrainedModel
    feature_extractor: FeatureExtractor
    predictor: Predictor

    def encode_support_set(
        self, support_set: SupportSet, cancellation_token: CancellationToken | None = None
    ) -> Support:
        """Encodes a user's support set, and logs its skipped classes, tiled classes and calibration results."""
        support = self.encode_examples(support_set.example_readers, support_set.classes, True, cancellation_token)
        if support_set.skipped_class_names:
            skipped_names = format_truncated_list(support_set.skipped_class_names)
            _log.warning("No example contains %s, so these classes are not segmented.", skipped_names)
        for scale_support in support.scale_supports:
            if scale_support.scale.tile_size:
                _log.warning(
                    "Small or thin in the examples: %s. Images are segmented in tiles of %d pixels, which is slower.",
                    format_truncated_list(support.classes[label] for label in scale_support.labels),
                    scale_support.scale.tile_size,
                )
        for label, class_calibration in support.checks.items():
            _log.info("%s: %s", support.classes[label], calibration.describe_calibration(class_calibration))
        return dataclasses.replace(support, colours=support_set.colours)

    def encode_examples(
        self,
        example_readers: Sequence[ExampleReader],
        classes: Mapping[int, str],
        learn: bool = True,
        cancellation_token: CancellationToken | None = None,
    ) -> Support:
        """Encodes examples as a support. The results of fine-tuning and calibration are cached.

        Args:
            example_readers: one for each example. An example that contains none of `classes` is a negative.
            classes: class names by label. Each class must occur in at least one example.
            learn: if False, the slow steps are skipped: the head is not fine-tuned, and no threshold is calibrated.
            cancellation_token: called between steps.
        """
        network.require_few_shot_model(self.model.module)
        cancellation_token = devices.with_cancellation(cancellation_token or skip_cancellation_check)
        builder = SupportBuilder(self.model, self.feature_extractor, example_readers, classes, cancellation_token)
        config = self.model.adaptation if learn and self._can_adapt(builder) else None
        # Supports and journals store this fingerprint, so its inputs must not change.
        examples_fingerprint = compute_stored_fingerprint(
            sorted(summary.content_hashes for summary in builder.summaries),
            config and config.serialize_for_fingerprint(),
        )

        held_out_params: _HeldOutParams = {}
        if config:
            held_out_params = self._adapt_scales(builder, config, examples_fingerprint, cancellation_token)
        calibrations = {}
        if learn and any(summary.is_negative for summary in builder.summaries):
            calibrations = self._calibrate_thresholds(
                builder, held_out_params, examples_fingerprint, cancellation_token
            )

        adapted_params = {scale: fine_tuning.average_params(pair) for scale, pair in held_out_params.items()}
        return dataclasses.replace(
            builder.build_support(builder.shot_indices, adapted_params),
            examples_fingerprint=examples_fingerprint,
            checks=types.MappingProxyType(calibrations),
        )

    def build_supervised_support(self, labels: Collection[int] = ()) -> Support:
        """Returns the support that selects a supervised model's classes: those in `labels`, or by default all."""
        module = self.model.module
        if not isinstance(module, SupervisedModel):
            raise PcnetError("This is a few-shot model, which needs examples; pass --support, or call `encode`.")
        indices = [index for index, label in enumerate(module.labels) if label in labels or not labels]
        classes = types.MappingProxyType({module.labels[index]: module.names[index] for index in indices})
        return Support(
            classes=classes,
            model_fingerprint=self.model.fingerprint,
            examples_fingerprint="",
            intensity_window=module.window,
            requires_tiling=False,
            scale_supports=(ScaleSupport(ScalePlan(), [tuple(classes)], [np.array(indices, np.int32)]),),
        )

    def _can_adapt(self, builder: SupportBuilder) -> bool:
        """Returns whether the model supports fine-tuning, and there are two distinct positives to cross-validate on."""
        positive_hashes = {summary.image_hash for summary in builder.summaries if not summary.is_negative}
        return isinstance(self.model.module, SimilarityNet) and len(positive_hashes) > 1

    def _compute_cache_key(self, builder: SupportBuilder, examples_fingerprint: str, entry: ScalePlan | str) -> str:
        return compute_fingerprint(
            version=_ADAPTATION_CACHE_VERSION,
            features=self.feature_extractor.fingerprint,
            model=self.model.fingerprint,
            module=repr(self.model.module),  # It includes the options and the compute dtype.
            tiling=self.model.tiling and dataclasses.asdict(self.model.tiling),
            examples=examples_fingerprint,
            labels=list(builder.classes),
            entry=entry,
        )

    def _adapt_scales(
        self,
        builder: SupportBuilder,
        config: AdaptationConfig,
        examples_fingerprint: str,
        cancellation_token: CancellationToken,
    ) -> _HeldOutParams:
        """Fine-tunes the head at each scale, or reads the result from the cache."""
        pair_structure = jax.tree.structure([self.model.params] * cross_validation.HALF_COUNT)
        held_out_params = {}
        for scale in builder.labels_by_scale:
            leaves = self.feature_extractor.cache.get_or_compute(
                self._compute_cache_key(builder, examples_fingerprint, scale),
                functools.partial(self._adapt_scale, builder, scale, config, cancellation_token),
            )
            if leaves:
                held_out_params[scale] = jax.device_put(jax.tree.unflatten(pair_structure, leaves))
        return held_out_params

    def _adapt_scale(
        self, builder: SupportBuilder, scale: ScalePlan, config: AdaptationConfig, cancellation_token: CancellationToken
    ) -> Arrays:
        """Returns the leaves of both halves' parameters, or no arrays if fine-tuning does not help."""
        module, crop_encoder = self.model.module, builder.crop_encoders[scale]
        assert isinstance(module, SimilarityNet)
        # With more than two scales, they share the time budget of two.
        budget_fraction = min(1.0, 2 / len(builder.labels_by_scale))
        sampler = AdaptationEpisodeSampler(crop_encoder, builder.example_readers, builder.summaries, builder.can_mirror)
        episodes = sampler.sample_episodes(
            builder.labels_by_scale[scale], math.ceil(budget_fraction * config.episodes), config.views
        )
        # The step count grows with the square root of the episode count, and a step's cost with the input's area.
        episode_factor = math.sqrt(max(1.0, len(episodes) / (cross_validation.FOLD_COUNT * config.views)))
        step_cost = (crop_encoder.input_size / self.feature_extractor.image_size) ** 2
        step_count = math.ceil(budget_fraction * episode_factor * config.steps / step_cost)
        params = self.model.get_device_params()
        return jax.tree.leaves(
            fine_tuning.fine_tune_head(module, params, episodes, step_count, config, cancellation_token)
        )

    def _calibrate_thresholds(
        self,
        builder: SupportBuilder,
        held_out_params: _HeldOutParams,
        examples_fingerprint: str,
        cancellation_token: CancellationToken,
    ) -> dict[int, ThresholdCalibration]:
        """Calibrates each class's threshold, or reads the result from the cache."""

        def compute_table() -> Arrays:
            positives, negatives = self._score_held_out_examples(builder, held_out_params, cancellation_token)
            rows = [
                [label, *calibration.calibrate_threshold(positives[label], negatives[label])]
                for label in builder.classes
            ]
            return [np.array(rows, np.float64)]

        key = self._compute_cache_key(builder, examples_fingerprint, "calibration")
        (table,) = self.feature_extractor.cache.get_or_compute(key, compute_table)
        return {
            int(label): ThresholdCalibration(offset, *map(int, counts)) for label, offset, *counts in table.tolist()
        }

    def _score_held_out_examples(
        self, builder: SupportBuilder, held_out_params: _HeldOutParams, cancellation_token: CancellationToken
    ) -> tuple[dict[int, list[float]], dict[int, list[float]]]:
        """Segments the examples of each fold as queries, with a support that is built from the other folds.

        Returns:
            By label, the maximum logit of each example that contains the class; and the same for those that do not.
        """
        summaries = builder.summaries
        folds = cross_validation.assign_folds(summaries)
        query_indices = cross_validation.select_balanced_subset(summaries, _MAX_CALIBRATION_IMAGES)
        positive_scores: dict[int, list[float]] = collections.defaultdict(list)
        negative_scores: dict[int, list[float]] = collections.defaultdict(list)
        with tqdm(desc="Calibrating thresholds", total=len(query_indices), leave=False, disable=None) as progress:
            for fold in sorted({folds[index] for index in query_indices}):
                support_indices = [index for index in builder.shot_indices if folds[index] != fold]
                # If this fold has all the examples of a class, they stay in the support and are not scored.
                covered_labels = {label for index in support_indices for label in summaries[index].present_labels}
                missing_labels = builder.classes.keys() - covered_labels
                support_indices += [
                    index for index in builder.shot_indices if summaries[index].present_labels & missing_labels
                ]
                half = cross_validation.get_half(fold)
                fold_params = {scale: pair[half] for scale, pair in held_out_params.items()}
                support = builder.build_support(support_indices, fold_params)
                for index in query_indices:
                    if folds[index] != fold or index in support_indices:
                        continue
                    query = builder.read_example(index).image
                    for label, prediction in self.predictor.predict_logits(query, support, cancellation_token).items():
                        scores = positive_scores if label in summaries[index].present_labels else negative_scores
                        scores[label].append(float(prediction.logits.max()))
                    progress.update()
        return positive_scores, negative_scores
