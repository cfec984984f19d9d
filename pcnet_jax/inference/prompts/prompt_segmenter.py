"""`PromptSegmenter`, which segments one object from point and box prompts with SAM 2.1."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from pcnet_jax.errors import PcnetError
from pcnet_jax.inference import exports
from pcnet_jax.inference.cache import ArrayCache
from pcnet_jax.inference.feature_extractor import Embeddable, Embedding, FeatureExtractor
from pcnet_jax.inference.prompts.outline import MAX_POINTS, CropLogits, Outline, select_crop_around
from pcnet_jax.inference.prompts.parsing import PromptPoints, parse_box, parse_prompt
from pcnet_jax.models.backbones import loading
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.backbones.registry import PretrainedConfig
from pcnet_jax.models.base import Params
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.models.sam.hiera import FEATURE_MAP_CHANNELS
from pcnet_jax.models.sam.model import Sam
from pcnet_jax.models.sam.prompt_encoder import PointType, SamPrompt
from pcnet_jax.runtime import compilation, devices
from pcnet_jax.storage import files
from pcnet_jax.structures.boxes import Box

WEIGHTS = "facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5"
_WEIGHTS_CHECKSUM = "sha256:d84ab5cb819bb78678fa72b289fbb924ffd1bd9b8cfa5dfad910ca353f222077"
_CONVERSION_VERSION = "1"  # Increment this when the conversion of the weights changes.
IMAGE_SIZE = 672  # The attention windows of every stage divide it without padding.
_LOGIT_STRIDE = 4
_FEATURE_CACHE_BYTES = 0.25e9
# Prompts are padded to one of these lengths, which include a box's two corners and the end token. Most prompts fit the
# shorter one, which is faster.
_PADDED_PROMPT_LENGTHS = (6, MAX_POINTS + 3)

# These two sizes are in pixels of the network's input.
_MIN_OBJECT_SIZE = 48  # A smaller object is segmented on a crop.
_MIN_VISIBLE_SIZE = 12  # A smaller object may be invisible in the whole image.
_MAX_MAGNIFICATION = 4
_FULL_RESOLUTION_MIN_DOWNSCALE = 3
_CONFIDENT_SCORE = 0.7
_SAME_OBJECT_MIN_IOU = 0.2
_MIN_STABILITY_SCORE, _STABILITY_LOGIT_MARGIN = 0.98, 0.05  # The values of the reference implementation.

type _PredictFn = Callable[[Box], Outline]  # Predicts a fixed prompt on a crop.


def load_sam(precision: str, model: files.PathLike | None = None, weights: files.PathLike = "") -> Backbone:
    """Loads SAM from `weights` if given, otherwise from the export `model` if it bundles SAM, or else from the hub."""
    source = str(weights or exports.find_bundled_sam(model) or WEIGHTS)
    config = PretrainedConfig(Sam(resolve_compute_dtype(precision)), source, _CONVERSION_VERSION)
    try:
        sam = loading.load_pretrained("sam", config)
    except loading.DownloadError as error:
        raise loading.DownloadError(error.repository, error.cause, "--bundle --with_sam") from error
    if not weights and sam.checksum != _WEIGHTS_CHECKSUM:
        raise PcnetError(f"{source} does not have the checksum of SAM 2.1 tiny; download or export it again.")
    return sam


@functools.partial(jax.jit, static_argnums=0)
def decode_masks(sam: Sam, params: Params, feature_maps: Sequence[Any], prompt: SamPrompt) -> Any:
    """Returns the logits, (4, g, g), and scores, (4,), of the single-mask output and the three multi-mask outputs."""
    return sam.apply({"params": params}, feature_maps, prompt, method="decode")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PromptSegmenter:
    """Segments the object at a point or in a box. No call affects the result of a later one.

    Attributes:
        feature_extractor: runs SAM's image encoder.
        get_decoder_params: returns the mask decoder's parameters on the calling thread's device.
    """

    feature_extractor: FeatureExtractor = dataclasses.field(repr=False)
    get_decoder_params: Callable[[], Params] = dataclasses.field(repr=False)

    @classmethod
    def load(
        cls,
        model: files.PathLike | None = None,
        *,
        image_size: int = IMAGE_SIZE,
        precision: str = "auto",
        weights: files.PathLike = "",
    ) -> "PromptSegmenter":
        """Loads SAM 2.1 tiny, downloading it on first use, and compiles its decoder.

        Args:
            model: a directory from `pcnet export --bundle --with_sam`, for offline use.
            image_size: the side of the network's square input, in pixels.
            precision: as for `Segmenter.load`.
            weights: a safetensors file or hub name with the same architecture, such as a fine-tuned model.
        """
        if image_size % 32 or not 128 <= image_size <= 1024:
            raise PcnetError(f"image_size must be a multiple of 32 from 128 to 1024, got {image_size}.")
        compilation.enable_compilation_cache()
        sam = load_sam(precision, model, weights)
        encoder = dataclasses.replace(sam, params={"encoder": sam.params["encoder"]})
        get_decoder_params = devices.replicate_lazily({"decoder": sam.params["decoder"]})
        _compile_decoder(sam.architecture, get_decoder_params(), image_size)
        feature_extractor = FeatureExtractor(encoder, image_size, ArrayCache(_FEATURE_CACHE_BYTES))
        return cls(feature_extractor=feature_extractor, get_decoder_params=get_decoder_params)

    @property
    def image_size(self) -> int:
        return self.feature_extractor.image_size

    def embed(self, image: Embeddable) -> Embedding:
        """Computes the encoder's features of a path, PIL image or array, for reuse in `segment`."""
        return self.feature_extractor.embed(image, lambda shape: [Box(0, 0, *shape)])

    def open_image(self, image: Embeddable) -> Embedding:
        """Returns an embedding whose features are computed on first use."""
        return self.feature_extractor.open_image(image)

    def precompute_features(self, image: Embedding, crop: Box) -> None:
        """Blocks until the features of `crop` are computed and cached, so that a prompt on it runs only the decoder."""
        (features,) = self.feature_extractor.extract_crops(image, [crop])
        jax.block_until_ready(features.maps)

    def segment(
        self,
        image: Embeddable,
        *,
        points: Sequence[Sequence[float]] | np.ndarray | None = None,
        labels: Sequence[int] | np.ndarray | None = None,
        box: Sequence[float] | np.ndarray | None = None,
        logits: CropLogits | None = None,
        within: Sequence[float] | np.ndarray | None = None,
    ) -> Outline:
        """Segments one object. Coordinates are in pixels of the image after EXIF orientation.

        Args:
            image: a path, PIL image, array or embedding.
            points: N × 2, (x, y), with N <= 20.
            labels: for each point, 1 for foreground or 0 for background. Defaults to all 1.
            box: (x0, y0, x1, y1), where x1 and y1 are exclusive.
            logits: the `logits` of this object's previous outline, which the new prompt corrects.
            within: (x0, y0, x1, y1) of the crop to segment. By default, a crop is used only for a small object.

        Returns:
            The best outline, with the other candidates as its `alternatives`.
        """
        embedding = self.open_image(image)
        shape = embedding.shape
        prompt = parse_prompt(points, labels, box, shape)
        self._check_logits(logits)
        if not len(prompt.xy) or not (prompt.types.any() or logits):
            raise PcnetError(f"The prompt needs a foreground point or a box, got points={points} and labels={labels}.")
        predict = functools.partial(self._predict_outline, embedding, prompt, logits)
        if within is not None:
            return predict(Box.from_points(parse_box(within, "within", shape), shape))
        if box is not None:
            return predict(self._select_crop(Box.from_points(prompt.xy, shape), shape))
        if logits and all(map(logits.crop.contains, prompt.xy)):
            outline = predict(logits.crop)
            if not outline.is_truncated:
                return outline
        outline = predict(Box(0, 0, *shape))
        if logits is None:
            outline = self._try_full_resolution(outline, prompt, predict)
        return self._refine_small_object(outline, prompt, predict)

    def _check_logits(self, logits: Any) -> None:
        grid_size = self.image_size // _LOGIT_STRIDE
        if logits is None or (isinstance(logits, CropLogits) and len(logits.grid) == grid_size):
            return
        actual = f"a grid of size {len(logits.grid)}" if isinstance(logits, CropLogits) else type(logits).__name__
        raise PcnetError(f"logits must be the `logits` of an outline from this PromptSegmenter, got {actual}.")

    def _select_crop(self, bounds: Box, image_shape: tuple[int, int]) -> Box:
        """Returns the largest crop where `bounds` spans `_MIN_OBJECT_SIZE` input pixels, if the zoom limit allows."""
        # The selected crop is between one and two times `min_size`.
        min_size = max(bounds.shape) * self.image_size / (2 * _MIN_OBJECT_SIZE)
        return select_crop_around(bounds, image_shape, max(self.image_size / _MAX_MAGNIFICATION, min_size))

    def _try_full_resolution(self, outline: Outline, prompt: PromptPoints, predict: _PredictFn) -> Outline:
        """Returns the outline from a full-resolution crop if that finds an object too small for the whole image.

        Otherwise it returns `outline`, the prediction on the whole image.
        """
        shape = outline.shape
        downscale_factor = max(shape) / self.image_size
        if downscale_factor < _FULL_RESOLUTION_MIN_DOWNSCALE:
            return outline
        candidate = predict(select_crop_around(Box.from_points(prompt.xy, shape), shape, self.image_size))
        bounds = candidate.approximate_bounds
        is_tiny = bounds is not None and max(bounds.shape) < _MIN_VISIBLE_SIZE * downscale_factor
        if is_tiny and not candidate.is_truncated and candidate.score >= min(_CONFIDENT_SCORE, outline.score):
            return dataclasses.replace(candidate, alternatives=(dataclasses.replace(outline, alternatives=()),))
        return outline

    def _refine_small_object(self, outline: Outline, prompt: PromptPoints, predict: _PredictFn) -> Outline:
        """Segments a small object again on a tighter crop, or returns `outline` if no candidate there matches it."""
        shape, bounds = outline.shape, outline.approximate_bounds
        bounds_with_points = Box.from_points(np.append(prompt.xy, bounds.xyxy if bounds else ()), shape)
        crop = self._select_crop(bounds_with_points, shape)
        if not outline.instance or max(crop.shape) >= max(outline.logits.crop.shape):
            return outline
        refined = predict(crop)
        candidates = [candidate for candidate in (refined, *refined.alternatives) if not candidate.is_truncated]
        # Under magnification a part may score as high as the object, so the IoU with `outline` selects the candidate.
        ious = [
            candidate.instance.compute_iou(outline.instance) if candidate.instance else 0.0 for candidate in candidates
        ]
        if max(ious, default=0) <= _SAME_OBJECT_MIN_IOU:
            return outline
        best = candidates.pop(int(np.argmax(ious)))
        others = [dataclasses.replace(other, alternatives=()) for other in (*candidates, *outline.alternatives)]
        return dataclasses.replace(best, alternatives=_sort_by_score(others))

    def _predict_outline(
        self, image: Embedding, prompt: PromptPoints, previous_logits: CropLogits | None, crop: Box
    ) -> Outline:
        """Runs SAM on one crop, and selects the best of its masks."""
        (features,) = self.feature_extractor.extract_crops(image, [crop])
        normalized_xy = (prompt.xy - crop.origin_xy) / crop.size_wh
        mask_logits = previous_logits.resample_to(crop) if previous_logits else None
        sam_prompt = _build_sam_prompt(normalized_xy, prompt.types, self.image_size, mask_logits)
        sam = self.feature_extractor.backbone.architecture
        grids, scores = jax.device_get(decode_masks(sam, self.get_decoder_params(), features.maps, sam_prompt))
        single_mask, *multi_masks = (
            Outline(
                score=float(score),
                logits=CropLogits(crop, grid),
                shape=image.shape,
                foreground_points=prompt.foreground_xy,
            )
            for grid, score in zip(grids, scores, strict=True)
        )
        candidates = _sort_by_score(multi_masks)
        # One point is ambiguous, so the single-mask output is used only for a longer prompt.
        use_single_mask = len(prompt.xy) > 1 and _is_stable(single_mask.logits.grid)
        best = single_mask if use_single_mask else candidates.pop(0)
        return dataclasses.replace(best, alternatives=candidates)


def _build_sam_prompt(
    normalized_xy: np.ndarray, point_types: Any, image_size: int, mask_logits: np.ndarray | None = None
) -> SamPrompt:
    """Appends the end token to the points, and pads them to one of `_PADDED_PROMPT_LENGTHS`."""
    padded_length = next(length for length in _PADDED_PROMPT_LENGTHS if length > len(normalized_xy))
    padding_count = padded_length - len(normalized_xy)
    grid_size = image_size // _LOGIT_STRIDE
    return SamPrompt(
        np.pad(normalized_xy, ((0, padding_count), (0, 0))).astype(np.float32),
        np.array([*point_types, PointType.END, *[PointType.PADDING] * (padding_count - 1)], np.int32),
        np.zeros((grid_size, grid_size), np.float32) if mask_logits is None else mask_logits,
        np.array(mask_logits is not None),
    )


def _compile_decoder(sam: Any, params: Params, image_size: int) -> None:
    """Compiles the decoder for every prompt length, so that no prompt waits for compilation."""
    feature_maps = []
    for level, channel_count in enumerate(FEATURE_MAP_CHANNELS):
        size = image_size // (_LOGIT_STRIDE * 2**level)
        feature_maps.append(np.zeros((size, size, channel_count), sam.dtype))
    for length in _PADDED_PROMPT_LENGTHS:
        point_count = length - 1
        prompt = _build_sam_prompt(np.zeros((point_count, 2)), [PointType.FOREGROUND] * point_count, image_size)
        decode_masks(sam, params, feature_maps, prompt)


def _is_stable(logits: np.ndarray) -> bool:
    """Returns whether the mask's area is almost unaffected by a small change of the threshold."""
    inner_area = np.count_nonzero(logits > _STABILITY_LOGIT_MARGIN)
    outer_area = np.count_nonzero(logits > -_STABILITY_LOGIT_MARGIN)
    return bool(inner_area >= _MIN_STABILITY_SCORE * outer_area)


def _sort_by_score(outlines: Iterable[Outline]) -> list[Outline]:
    return sorted(outlines, key=lambda outline: -outline.score)
