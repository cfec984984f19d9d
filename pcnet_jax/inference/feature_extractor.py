"""Computes and caches the backbone's features for crops of an image."""

import dataclasses
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image

from pcnet_jax.data.io import images
from pcnet_jax.inference.cache import ArrayCache, Arrays
from pcnet_jax.inference.network import Features
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.backbones.features import CropExtractor
from pcnet_jax.runtime import devices
from pcnet_jax.storage.fingerprints import compute_fingerprint, compute_stored_fingerprint, hash_bytes
from pcnet_jax.structures.boxes import Box

# Increment this when the cropping or resizing of the backbone's input changes, or the layout of a cache entry does.
# Decoding has `images.DECODER_VERSION`, and each backbone has its own version.
_FEATURE_CACHE_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Embedding:
    """An image with its precomputed backbone features. `encode` and `segment` accept it instead of the image.

    Attributes:
        shape: (height, width) after EXIF orientation.
        content_hash: equal for copies of the image; empty if its features are not cached.
        intensity_range: the range of values of an image with more than 8 bits per channel, and otherwise None.
        source: the file's bytes, or the array.
        read_image: decodes the image, for crops whose features are not available.
        crop_features: features by crop key, which stay available if the cache evicts them.
    """

    shape: tuple[int, int]
    content_hash: str = dataclasses.field(repr=False)
    intensity_range: images.IntensityWindow | None = dataclasses.field(repr=False)
    source: bytes | np.ndarray = dataclasses.field(repr=False)
    read_image: Callable[[], np.ndarray] = dataclasses.field(repr=False)
    crop_features: Mapping[str, Features] = dataclasses.field(default_factory=dict, repr=False)


Embeddable = images.ImageSource | Embedding


class CropRequest(NamedTuple):
    """The part of `image` within `box`, flipped horizontally if `mirrored`."""

    image: Embedding
    box: Box
    mirrored: bool = False


class FeatureExtractor:
    """Runs a frozen backbone on square crops, through a cache.

    Cache keys include the image's content hash, so an edited file never gets stale features.

    Attributes:
        image_size: the default side of the backbone's input, in pixels.
        bands: the 1-based bands to read from TIFF files.
        fingerprint: identifies the decoder, the bands and the backbone, for cache keys.
    """

    def __init__(self, backbone: Backbone, image_size: int, cache: ArrayCache, bands: Sequence[int] = ()) -> None:
        self.backbone = backbone
        self.image_size = image_size
        self.cache = cache
        self.bands = images.validate_bands(bands)
        self._run_backbone = CropExtractor(backbone)
        self._key_locks = weakref.WeakValueDictionary[str, Any]()
        self._key_locks_guard = threading.Lock()
        self._decoder_fingerprint = compute_fingerprint(
            version=_FEATURE_CACHE_VERSION,
            decoder_version=images.DECODER_VERSION,
            pillow_version=PIL.__version__,
            bands=self.bands,
        )
        architecture = backbone.architecture
        self.fingerprint = compute_fingerprint(
            decoder=self._decoder_fingerprint,
            backbone_version=backbone.version,
            backbone_checksum=backbone.checksum,
            options={field.name: repr(getattr(architecture, field.name)) for field in dataclasses.fields(architecture)},
        )

    def open_image(self, image: Embeddable, cached: bool = True) -> Embedding:
        """Returns an embedding whose features are computed on first use, and are cached only if `cached`.

        A file is decoded at most once, and not at all if everything that is requested is in the cache.
        """
        if isinstance(image, Embedding):
            return image
        name, image = images.describe_source(image), images.read_if_stream(image)
        if isinstance(image, str | os.PathLike):
            with images.open_image(image):  # Rejects an invalid or oversized file before all of it is read.
                image = Path(image).read_bytes()
        source = image if isinstance(image, bytes) else images.read_image(image)
        read_image = functools.cache(functools.partial(images.read_image, source, name, self.bands))

        def compute_metadata() -> Arrays:
            pixels = read_image()
            return [np.array([*pixels.shape[:2], *(images.compute_intensity_range(pixels) or ())], np.float64)]

        if cached:
            content_hash = _hash_content(source)
            key = compute_fingerprint(decoder=self._decoder_fingerprint, content_hash=content_hash)
            (metadata,) = self.cache.get_or_compute(key, compute_metadata)
        else:
            content_hash = ""
            (metadata,) = compute_metadata()
        height, width, *intensity_range = metadata.tolist()
        return Embedding(
            shape=(int(height), int(width)),
            content_hash=content_hash,
            intensity_range=tuple(intensity_range) or None,
            source=source,
            read_image=read_image,
        )

    def open_query(self, image: Embeddable) -> Embedding:
        """Opens a query image, whose features are cached only if the cache is on disk.

        A query is used once in a run, so in memory it would only evict the features of the support set.
        """
        return self.open_image(image, cached=self.cache.directory is not None)

    def embed(self, image: Embeddable, select_boxes: Callable[[tuple[int, int]], list[Box]]) -> Embedding:
        """Returns an embedding for long-term use, which holds its own features and no decoded copy of a file.

        Args:
            image: an array is copied, because a camera may reuse its buffer.
            select_boxes: maps the image's (height, width) to the crops whose features are computed now.
        """
        image = images.read_if_stream(image)
        is_array = not isinstance(image, str | os.PathLike | bytes | Image.Image | Embedding)
        embedding = self.open_image(np.array(image) if is_array else image)
        boxes = select_boxes(embedding.shape)
        keys = [self._compute_crop_key(CropRequest(embedding, box), None, self.image_size) for box in boxes]
        return dataclasses.replace(
            embedding,
            read_image=functools.partial(images.read_image, embedding.source, bands=self.bands),
            crop_features=dict(zip(keys, self.extract_crops(embedding, boxes), strict=True)),
        )

    def extract_crops(
        self,
        image: Embedding,
        boxes: Iterable[Box],
        intensity_window: images.IntensityWindow | None = None,
        input_size: int = 0,
    ) -> Iterator[Features]:
        """Yields the features of each box of one image. See `extract_batched` for the other arguments."""
        return self.extract_batched([CropRequest(image, box) for box in boxes], intensity_window, input_size)

    def extract_batched(
        self,
        requests: Sequence[CropRequest],
        intensity_window: images.IntensityWindow | None = None,
        input_size: int = 0,
    ) -> Iterator[Features]:
        """Yields the features of each crop in order, computing one batch at a time.

        Args:
            requests: crops of any images.
            intensity_window: maps images with more than 8 bits per channel to 8 bits. Defaults to each image's range.
            input_size: the side of the square to which each crop is resized, in pixels; 0 means `image_size`.
        """
        input_size, batch_size = input_size or self.image_size, devices.choose_batch_size(len(requests))

        @functools.lru_cache(batch_size)
        def read_pixels(image: Embedding) -> images.RgbImage:
            return images.to_rgb8(image.read_image(), intensity_window)

        @functools.lru_cache(1)
        def compute_batch(batch: tuple[CropRequest, ...]) -> list[Arrays]:
            distinct_images = list(dict.fromkeys(request.image for request in batch))
            pixels = dict(zip(distinct_images, devices.map_on_host(read_pixels, distinct_images), strict=True))
            crops = [pixels[image][box.slices][:, :: -1 if mirrored else 1] for image, box, mirrored in batch]
            return self._run_backbone(crops, input_size, batch_size)

        def get_features(batch: tuple[CropRequest, ...], index: int) -> Features:
            image = batch[index].image
            crop_key = self._compute_crop_key(batch[index], intensity_window, input_size)
            if crop_key in image.crop_features:
                return image.crop_features[crop_key]
            if image.content_hash:
                # The batch size affects rounding, so it is part of the cache key.
                key = compute_fingerprint(crop=crop_key, batch_size=batch_size)
                resized_crop, *feature_maps = self._get_or_compute_once(key, lambda: compute_batch(batch)[index])
            else:
                resized_crop, *feature_maps = compute_batch(batch)[index]
            return Features(resized_crop, feature_maps)

        for batch in itertools.batched(requests, batch_size):
            yield from (get_features(batch, index) for index in range(len(batch)))

    def _get_or_compute_once(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Looks `key` up under a lock for that key, so that concurrent workers wait for the first to compute it."""
        with self._key_locks_guard:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            return self.cache.get_or_compute(key, compute)

    def _compute_crop_key(
        self, request: CropRequest, intensity_window: images.IntensityWindow | None, input_size: int
    ) -> str:
        image, applied_window = request.image, None
        if image.intensity_range:  # The window has no effect on an 8-bit image.
            applied_window = intensity_window or images.merge_intensity_ranges([image.intensity_range])
        return compute_fingerprint(
            extractor=self.fingerprint,
            content_hash=image.content_hash,
            box=request.box,
            mirrored=request.mirrored,
            intensity_window=applied_window,
            input_size=input_size,
        )


def _hash_content(source: bytes | np.ndarray) -> str:
    """Returns the content hash of a file or an array. Journals and supports store it, so it must not change."""
    if isinstance(source, bytes):
        return hash_bytes(source)
    return compute_stored_fingerprint(source.shape, source.dtype.str, np.ascontiguousarray(source).view(np.uint8).data)
