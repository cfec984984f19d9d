"""Loads SAM and the few-shot segmenter in the background, and runs them on the app's images by index.

The inference modules are imported inside functions, so that importing them does not delay the server's start.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pcnet_jax.app.prompt_edits import SegmentFn
from pcnet_jax.app.suggestions import Suggestion, build_suggestion
from pcnet_jax.data.dataset import PromptMasks, Sample
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError
from pcnet_jax.inference.cancellation import CancellationToken
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import LabelMap

if TYPE_CHECKING:
    from pcnet_jax import Embedding, PromptSegmenter, Segmenter, Support
    from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator

_CACHED_IMAGE_COUNT = 4
_CACHED_LOCK_COUNT = 64
_DUMMY_IMAGE_SIZE = 64


class SupportSelection(NamedTuple):
    """The confirmed images that form a support set.

    Attributes:
        label_map_readers: by image index, a function that returns the image's label map.
        classes: the names, by label, of the classes that occur in those label maps.
    """

    label_map_readers: Mapping[int, Callable[[], LabelMap]]
    classes: Mapping[int, str]


class UnreadableImageError(PcnetError):
    """A support image or its labels cannot be read."""

    def __init__(self, image_index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.image_index = image_index


@contextlib.contextmanager
def wrap_image_errors(image_index: int) -> Iterator[None]:
    """Raises a `PcnetError` or `OSError` in the `with` block as an `UnreadableImageError` for this image."""
    try:
        yield
    except (PcnetError, OSError) as error:
        raise UnreadableImageError(image_index, error) from error


def _resolve_future[Model](future: Future[Model], load_model: Callable[[], Model]) -> None:
    try:
        future.set_result(load_model())
    except Exception as error:
        future.set_exception(error)
        raise


class ModelService:
    """Holds the two models as futures. A method that needs one blocks until it is loaded, or raises its load error."""

    def __init__(
        self,
        image_paths: Sequence[Path],
        sam_factory: Callable[[], "PromptSegmenter"],
        segmenter_factory: Callable[[], "Segmenter"],
        bands: Sequence[int] = (),
    ) -> None:
        self.image_paths = image_paths
        self.bands = bands
        self.sam: Future[PromptSegmenter] = Future()
        self.segmenter: Future[Segmenter] = Future()
        self._sam_factory = sam_factory
        self._segmenter_factory = segmenter_factory
        # The file version is part of these keys, so that a modified file is read again.
        self._decode_image_cached = functools.lru_cache(_CACHED_IMAGE_COUNT)(self._decode_image)
        self._open_sam_image_cached = functools.lru_cache(_CACHED_IMAGE_COUNT)(self._open_sam_image)
        self._get_crop_lock = functools.lru_cache(_CACHED_LOCK_COUNT)(lambda _index, _crop: threading.Lock())

    def load_sam(self) -> None:
        _resolve_future(self.sam, self._sam_factory)

    def load_segmenter(self) -> None:
        _resolve_future(self.segmenter, self._segmenter_factory)

    # Images.

    def get_file_version(self, index: int) -> str:
        """Returns a string that changes with the image's file, or "" if the file is missing."""
        with contextlib.suppress(OSError):
            stat = self.image_paths[index].stat()
            return f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ino}"
        return ""

    def read_image(self, index: int) -> np.ndarray:
        """Returns the decoded image. The last few are cached."""
        return self._decode_image_cached(index, self.get_file_version(index))

    def _decode_image(self, index: int, _file_version: str) -> np.ndarray:
        return images.read_image(self.image_paths[index], bands=self.bands)

    # SAM.

    def _open_sam_image(self, index: int, _file_version: str) -> "Embedding":
        return self.sam.result().open_image(self.read_image(index))

    def prepare_segment_fn(self, index: int, crop: Box | None = None) -> SegmentFn:
        """Computes SAM's embedding of `crop`, by default the whole image, and returns SAM bound to the image."""
        sam = self.sam.result()
        image = self._open_sam_image_cached(index, self.get_file_version(index))
        crop = crop or Box(0, 0, *image.shape)
        with self._get_crop_lock(index, crop):  # a concurrent click waits for this result, and does not recompute it
            sam.precompute_features(image, crop)
        return functools.partial(sam.segment, image)

    def create_mask_generator(self) -> "PromptMaskGenerator":
        """Returns a converter from boxes and points to masks, which uses the app's SAM."""
        from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator  # noqa: PLC0415

        return PromptMaskGenerator(load_segmenter=self.sam.result)

    def generate_prompt_masks(self, sample: Sample) -> PromptMasks:
        return self.create_mask_generator().generate_instances(sample)

    # The few-shot segmenter.

    def embed_image(self, index: int) -> None:
        """Computes the image's backbone features into the segmenter's cache."""
        self.segmenter.result().embed(self.image_paths[index])

    def encode_support(
        self, selection: SupportSelection, *, adapt: bool, cancellation_token: CancellationToken
    ) -> "Support":
        """Encodes the selected images as a support set, and adapts the model to them if `adapt` is true.

        Raises:
            UnreadableImageError: if one of them cannot be read.
        """
        from pcnet_jax.inference.support_set import SupportExample  # noqa: PLC0415

        segmenter = self.segmenter.result()

        def read_example(index: int) -> SupportExample:
            with wrap_image_errors(index):
                image = segmenter.open_image(self.image_paths[index])
                return SupportExample(image, selection.label_map_readers[index]())

        readers = [functools.partial(read_example, index) for index in selection.label_map_readers]
        return segmenter.encode_examples(readers, selection.classes, adapt, cancellation_token=cancellation_token)

    def predict_suggestion(
        self, index: int, support: "Support", generation: int, cancellation_token: CancellationToken
    ) -> Suggestion:
        """Segments the image with `support`, which was encoded from the labels of `generation`."""
        segmenter = self.segmenter.result()
        file_version = self.get_file_version(index)
        image = segmenter.open_image(self.image_paths[index])
        predictions = segmenter.predict_logits(image, support, cancellation_token=cancellation_token)
        logits = {label: prediction.logits for label, prediction in predictions.items()}
        min_areas = support.compute_min_areas(image.shape)
        return build_suggestion(logits, support.classes, image.shape, min_areas, generation, file_version)

    def compile_programs(self, class_count: int, shot_count: int, cancellation_token: CancellationToken) -> None:
        """Compiles the programs for a support set of this size, by segmenting a blank image."""
        from pcnet_jax.inference.support_set import SupportExample  # noqa: PLC0415

        segmenter, size = self.segmenter.result(), _DUMMY_IMAGE_SIZE
        image = segmenter.open_image(np.zeros((size, size, 3), np.uint8))
        # One vertical stripe for the background, and one for each class.
        label_map = np.tile(np.arange(size) * (class_count + 1) // size, (size, 1)).astype(np.uint16)
        readers = [lambda: SupportExample(image, label_map)] * shot_count
        classes = dict.fromkeys(range(1, class_count + 1), "")
        support = segmenter.encode_examples(readers, classes, False, cancellation_token=cancellation_token)
        segmenter.segment(image, support, cancellation_token=cancellation_token)
