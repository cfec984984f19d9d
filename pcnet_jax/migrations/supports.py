"""Upgrades the metadata of saved supports to the current format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pcnet_jax.storage.fingerprints import compute_stored_fingerprint

# "encodings" has one list for each scale: [scale, label groups, support features, refinement features, adapted
# parameters], where a scale is [tile size, tile fraction, upscale, refine]. Version 1 lacks the trailing items of both.
_DEFAULT_SCALE = (0, 0.0, False, False)
_DEFAULT_ENCODING_ITEMS: tuple[Any, ...] = (None, None, None, [], None)


def migrate_support_metadata(metadata: Mapping[str, Any], hash_file: Callable[[], str]) -> dict[str, Any]:
    """Returns a saved support's JSON metadata with every key and item of the current format.

    Version 1 lacks "typical", "checks", "examples" and "cropped". "image_size" and "colours" may also be missing from
    version 2; an `image_size` of 0 means that it is unknown.

    Args:
        metadata: as stored.
        hash_file: returns the content hash of the support's file, which replaces a missing examples fingerprint.
    """
    encodings, is_tiled = [], False
    for encoding in metadata["encodings"]:
        scale, *other_items = _append_defaults(encoding, _DEFAULT_ENCODING_ITEMS)
        tile_size, *_ = scale = _append_defaults(scale, _DEFAULT_SCALE)
        encodings.append([scale, *other_items])
        is_tiled |= bool(tile_size)
    defaults = {"image_size": 0, "colours": {}, "typical": [], "checks": [], "cropped": is_tiled}
    if "examples" not in metadata:
        defaults["examples"] = hash_file()
    return {**defaults, **metadata, "encodings": encodings}


def _append_defaults(items: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
    return [*items, *defaults[len(items) :]]


def compute_legacy_model_fingerprint(export_fingerprint: str, image_size: int, bands: Sequence[int]) -> str:
    """Returns the model fingerprint of older supports and journals, which had no separators between the numbers."""
    return compute_stored_fingerprint(export_fingerprint, "".join(map(str, (image_size, *bands))).encode())
