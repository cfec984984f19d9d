"""`Segmenter`, the public API of few-shot segmentation."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcnet_jax.data.dataset import Dataset, ReadOptions, Sample
from pcnet_jax.data.io.images import ImageSource
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference import arguments, exports
from pcnet_jax.inference.cache import ArrayCache
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.inference.feature_extractor import Embeddable, Embedding, FeatureExtractor
from pcnet_jax.inference.predictor import Predictor
from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator
from pcnet_jax.inference.result import Predictions, Result
from pcnet_jax.inference.support import Support, read_support
from pcnet_jax.inference.support_encoder import SupportEncoder
from pcnet_jax.inference.support_set import ExampleReader, SupportExample, SupportSetReader
from pcnet_jax.inference.trained_model import TrainedModel
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.base import FewShotModel
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.runtime import compilation, devices
from pcnet_jax.storage import files

_DEFAULT_MEMORY_CACHE_BYTES = 0.5e9


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Segmenter:
    """Segments the classes of a support set in query images. No call affects the result of a later one.

    Create it with `Segmenter.load`. It validates arguments and delegates to these components.

    Attributes:
        feature_extractor: runs the backbone on images, and caches the features.
        support_set_reader: reads the arguments of `encode`.
        support_encoder: encodes a support set as a `Support`.
        predictor: computes a query's logits and label map from a `Support`.
    """

    feature_extractor: FeatureExtractor = dataclasses.field(repr=False)
    support_set_reader: SupportSetReader = dataclasses.field(repr=False)
    support_encoder: SupportEncoder = dataclasses.field(repr=False)
    predictor: Predictor

    @classmethod
    def load(
        cls,
        model: files.PathLike | None = None,
        *,
        image_size: int | None = None,
        threshold: float | None = None,
        min_area: int = 0,
        zoom: bool | None = None,
        adapt: bool = True,
        precision: str = "auto",
        backbone_weights: files.PathLike = "",
        feature_cache_gb: float | None = None,
        bands: Sequence[int] = (),
    ) -> "Segmenter":
        """Loads the default model or an exported one.

        Args:
            model: a directory written by `pcnet export`, or None for the default model.
            image_size: the side of the network's square input, in pixels. Defaults to the model's config.
            threshold: the probability above which a pixel is foreground. Defaults to the model's config.
            min_area: connected components with fewer pixels are removed, and all others count as objects.
            zoom: whether to use tiling and refinement for small and thin objects. Defaults to the model's config.
            adapt: whether `encode` fine-tunes the head on the support set, if the model's config enables that.
            precision: "float32", "bfloat16", or "auto" for bfloat16 on hardware where it is faster.
            backbone_weights: a safetensors file or hub name that overrides the backbone's location in the export.
            feature_cache_gb: the size of the feature cache on disk, which later runs reuse; 0 disables caching. By
                default, 0.5 GB of support features are cached in memory.
            bands: the 1-based bands to read from TIFF files: one for grayscale, or three for red, green and blue.
        """
        arguments.check_threshold(threshold)
        arguments.check_non_negative("min_area", min_area)
        arguments.check_non_negative("feature_cache_gb", feature_cache_gb or 0)
        arguments.check_non_negative("image_size", image_size or 0)
        compilation.enable_compilation_cache()
        model_name = model or exports.DEFAULT_MODEL_NAME
        export = exports.read_export(model_name)
        backbone = export.load_backbone(resolve_compute_dtype(precision), backbone_weights)
        cache = ArrayCache(
            _DEFAULT_MEMORY_CACHE_BYTES if feature_cache_gb is None else feature_cache_gb * 1e9,
            files.get_cache_directory("embeddings") if feature_cache_gb else None,
        )
        return cls.from_export(
            export,
            backbone,
            cache,
            image_size=image_size,
            threshold=threshold,
            min_area=min_area,
            zoom=zoom,
            adapt=adapt,
            bands=bands,
            mask_generator=PromptMaskGenerator(model, precision),
            previous_model_names=exports.get_previous_model_names(model_name),
        )

    @classmethod
    def from_export(
        cls,
        export: exports.Export,
        backbone: Backbone,
        cache: ArrayCache,
        *,
        image_size: int | None = None,
        threshold: float | None = None,
        min_area: int = 0,
        zoom: bool | None = None,
        adapt: bool = True,
        bands: Sequence[int] = (),
        mask_generator: PromptMaskGenerator | None = None,
        previous_model_names: Sequence[str] = (),
    ) -> "Segmenter":
        """Builds a Segmenter from an export in memory, such as that of a training run during validation.

        `previous_model_names` lists the shipped models whose supports it also accepts. They use the same backbone, and
        share `cache`. The other keyword arguments are those of `load` and `from_model`.
        """
        config = export.migrated_config
        bands = bands or config["data"]["bands"]
        module, frozen_backbone, input_size = export.build_model(backbone, image_size)
        model = TrainedModel.from_export(export, module, image_size=input_size, bands=bands, zoom=zoom, adapt=adapt)

        def load_previous_predictor(name: str) -> Predictor:
            previous_export, uses_tiling = exports.read_export(name), model.tiling is not None
            return cls.from_export(
                previous_export, frozen_backbone, cache, image_size=input_size, zoom=uses_tiling, bands=bands
            ).predictor

        return cls.from_model(
            model,
            FeatureExtractor(frozen_backbone, input_size, cache, bands),
            threshold=threshold or config["threshold"],
            min_area=min_area,
            mask_generator=mask_generator,
            load_previous_predictors=functools.cache(lambda: list(map(load_previous_predictor, previous_model_names))),
        )

    @classmethod
    def from_model(
        cls,
        trained_model: TrainedModel,
        feature_extractor: FeatureExtractor,
        *,
        threshold: float,
        min_area: int = 0,
        mask_generator: PromptMaskGenerator | None = None,
        load_previous_predictors: Callable[[], Sequence[Predictor]] = tuple,
    ) -> "Segmenter":
        """Assembles the components for a head and a backbone.

        `mask_generator` converts a support set's boxes and points to masks. See `Predictor` for the other arguments.
        """
        predictor = Predictor(trained_model, feature_extractor, threshold, min_area, load_previous_predictors)
        return cls(
            feature_extractor=feature_extractor,
            support_set_reader=SupportSetReader(feature_extractor, mask_generator or PromptMaskGenerator()),
            support_encoder=SupportEncoder(trained_model, feature_extractor, predictor),
            predictor=predictor,
        )

    @property
    def trained_model(self) -> TrainedModel:
        return self.predictor.model

    @property
    def trained_classes(self) -> Sequence[str]:
        """The names of the classes that the model was trained on."""
        return self.trained_model.trained_classes

    @property
    def trained_images(self) -> Sequence[str]:
        return self.trained_model.trained_images

    @property
    def model_fingerprint(self) -> str:
        return self.trained_model.fingerprint

    @property
    def legacy_model_fingerprint(self) -> str:
        return self.trained_model.legacy_fingerprint

    @property
    def dtype(self) -> np.dtype:
        """The compute dtype."""
        return np.dtype(self.trained_model.module.dtype)

    @property
    def mask_generator(self) -> PromptMaskGenerator:
        """The generator that `encode` uses for boxes and points. Callers that share it load SAM only once."""
        return self.support_set_reader.mask_generator

    @property
    def is_supervised(self) -> bool:
        """Whether the model has fixed classes and takes no support set."""
        return not isinstance(self.trained_model.module, FewShotModel)

    @property
    def is_adaptation_enabled(self) -> bool:
        return self.trained_model.adaptation is not None

    @property
    def image_size(self) -> int:
        return self.feature_extractor.image_size

    @property
    def bands(self) -> tuple[int, ...]:
        return self.feature_extractor.bands

    @property
    def threshold(self) -> float:
        return self.predictor.threshold

    @property
    def min_area(self) -> int:
        return self.predictor.min_area

    @property
    def settings(self) -> dict[str, Any]:
        """The options that determine a mask, given the model and a support. Journals hash the items in this order."""
        return {
            "image_size": self.image_size,
            "threshold": self.threshold,
            "min_area": self.min_area,
            "zoom": self.trained_model.tiling is not None,
            "adapt": self.is_adaptation_enabled,
        }

    def with_threshold(self, threshold: float) -> "Segmenter":
        """Returns a Segmenter with another default threshold, which shares this one's parameters and cache."""
        return dataclasses.replace(self, predictor=dataclasses.replace(self.predictor, threshold=threshold))

    def embed(self, image: Embeddable) -> Embedding:
        """Computes the backbone's features of a path, PIL image or array, for reuse in `encode` and `segment`."""
        return self.feature_extractor.embed(image, self.predictor.plan_default_crops)

    def encode(
        self,
        images: Embeddable | Iterable[Embeddable] | Dataset,
        masks: ImageSource | Iterable[ImageSource] | None = None,
        *,
        negatives: Embeddable | Iterable[Embeddable] = (),
        classes: files.PathLike | Mapping[int, str] = "",
        mask_values: str = "auto",
        image_pattern: str = "",
        mask_pattern: str = "",
        boxes: str = "outline",
        unannotated: str = "auto",
        cancellation_token: CancellationToken | None = None,
    ) -> Support:
        """Encodes a support set: images with their masks, or the path of a dataset.

        Args:
            images: paths, PIL images, arrays or embeddings, of any sizes; or a dataset directory.
            masks: one label map for each image. 0 is background, and an empty mask makes a negative example.
            negatives: images that contain no class, or their directory. They also calibrate each class's threshold.
            classes: class names by label, or the path of a class list.
            mask_values: "binary" or "labels", for masks that could be read either way.
            image_pattern: with `mask_pattern`, pairs a directory's files by the text that * matches.
            mask_pattern: see `image_pattern`.
            boxes: "outline" converts a dataset's boxes and points to masks with SAM 2.1; "fill" uses them as drawn.
            unannotated: "negative" if images that a dataset lists without annotations contain no class.
            cancellation_token: called between steps. It may block to pause the call, or raise to cancel it.

        Returns:
            A support for any number of queries, which is valid only for this model, `image_size` and `bands`.
        """
        options = ReadOptions(
            classes=arguments.parse_classes(classes),
            mask_values=mask_values,
            image_pattern=image_pattern,
            mask_pattern=mask_pattern,
            boxes=boxes,
            unannotated=unannotated,
            bands=self.bands,
        )
        support_set = self.support_set_reader.read_support_set(images, masks, negatives, options)
        return self.support_encoder.encode_support_set(support_set, cancellation_token)

    def recall(self, labels: Collection[int] = ()) -> Support:
        """Returns the support that selects a supervised model's classes: those in `labels`, or by default all."""
        return self.support_encoder.build_supervised_support(labels)

    def load_support(self, path: files.PathLike) -> Support:
        """Reads a file written by `Support.save`, and checks that this Segmenter can use it."""
        support = read_support(Path(path))
        self.predictor.check_support(support)
        return support

    def segment(
        self,
        image: Embeddable,
        support: Support,
        *,
        threshold: float | None = None,
        cancellation_token: CancellationToken | None = None,
    ) -> Result:
        """Segments the support's classes in one image.

        Args:
            image: a path, PIL image, array or embedding, of any size.
            support: from `encode`, `load_support` or `recall`.
            threshold: overrides the Segmenter's probability threshold for this call.
            cancellation_token: as for `encode`.

        Returns:
            A result whose `mask` is an (H, W) label map at the size of the image after EXIF orientation.
        """
        arguments.check_threshold(threshold)
        query = self.feature_extractor.open_query(image)
        predictions = self.predict_logits(query, support, cancellation_token=cancellation_token)
        return self.postprocess(predictions, support, query.shape, threshold)

    def segment_all(
        self, images: Iterable[Embeddable] | files.PathLike, support: Support, *, threshold: float | None = None
    ) -> Iterator[Result]:
        """Yields a result for each image in order, or for each image under a directory in the order of the paths.

        A list or tuple is distributed over all local cores and devices. Any other iterable is advanced only after the
        previous image is segmented, so a camera may reuse its buffer.
        """
        images = arguments.list_directory_images(images) or images
        if arguments.is_single_image(images) or not isinstance(images, Iterable):
            raise PcnetError(
                f"segment_all takes several images or a directory, but images is {arguments.describe_value(images)}; "
                "for one image, use segment."
            )
        self.predictor.check_support(support)
        arguments.check_threshold(threshold)
        segment = functools.partial(self.segment, support=support, threshold=threshold)
        if isinstance(images, list | tuple):
            tasks = devices.map_on_devices(self.feature_extractor.open_query, segment, images)
            return (get_result() for get_result in tasks)
        return map(segment, images)

    # The individual steps of `encode` and `segment`, for callers that need the intermediate values.

    def open_image(self, image: Embeddable, cached: bool = True) -> Embedding:
        """Returns an embedding whose features are computed on first use, and are cached only if `cached`."""
        return self.feature_extractor.open_image(image, cached)

    def read_example(self, sample: Sample) -> SupportExample:
        """Opens a sample's image, and reads its label map at the same size."""
        return self.support_set_reader.read_example(sample)

    def encode_examples(
        self,
        example_readers: Sequence[ExampleReader],
        classes: Mapping[int, str],
        learn: bool = True,
        *,
        cancellation_token: CancellationToken | None = None,
    ) -> Support:
        """Encodes examples without reading a dataset. See `SupportEncoder.encode_examples`."""
        return self.support_encoder.encode_examples(example_readers, classes, learn, cancellation_token)

    def predict_logits(
        self, image: Embedding, support: Support, *, cancellation_token: CancellationToken | None = None
    ) -> Predictions:
        """Returns each class's logits by label, on a grid that spans the image."""
        return self.predictor.predict_logits(image, support, cancellation_token)

    def postprocess(
        self, predictions: Predictions, support: Support, shape: tuple[int, ...], threshold: float | None = None
    ) -> Result:
        """Resizes the logits to `shape`, which is (height, width), and thresholds them."""
        return self.predictor.postprocess(predictions, support, shape, threshold)
