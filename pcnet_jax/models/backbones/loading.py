"""Loading of pretrained weights: they are downloaded and converted on first use, and then read from a cache."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from jax.typing import DTypeLike

from pcnet_jax.errors import PcnetError
from pcnet_jax.models.backbones import conversion
from pcnet_jax.models.backbones.base import Architecture, Backbone, Tensors
from pcnet_jax.models.backbones.registry import BACKBONES, PretrainedConfig, build_architecture
from pcnet_jax.storage import files
from pcnet_jax.storage.fingerprints import compute_fingerprint, compute_stat_fingerprint

_log = logging.getLogger(__name__)

_WEIGHTS_FILENAME = "model.safetensors"
# Increment this when the layout or the metadata of a cached file of converted weights changes.
_WEIGHTS_CACHE_VERSION = 1


class DownloadError(PcnetError):
    """A failed download. `export_flags` are the flags with which `pcnet export` bundles these weights."""

    def __init__(self, repository: str, cause: str, export_flags: str = "--bundle") -> None:
        self.repository, self.cause = repository, cause
        super().__init__(
            f"Could not download {repository} ({cause}). Check the repository name and the network connection, or run "
            f"`pcnet export {export_flags}` on a connected machine and pass that directory as --model."
        )


class _ConvertedWeights(NamedTuple):
    """Flax parameters by "/"-joined path, with the checksum and the stat fingerprint of the file they came from."""

    params: Tensors
    checksum: str
    stat_fingerprint: str


def load_backbone(name: str, weights: str, options: Mapping[str, Any], dtype: DTypeLike) -> Backbone:
    """Loads a registered backbone.

    Args:
        name: a key of `BACKBONES`.
        weights: a `source` of `fetch_weights`, or "" for the backbone's default weights.
        options: values for the architecture's fields.
        dtype: the type of the kernels and of the feature maps.
    """
    architecture = build_architecture(name, options, dtype)
    source = weights or BACKBONES[name].weights
    if not source:
        raise PcnetError(f"backbone.weights is empty, and the backbone {name} has no default weights; set it.")
    return load_pretrained(name, PretrainedConfig(architecture, source, BACKBONES[name].version))


def load_pretrained(name: str, config: PretrainedConfig) -> Backbone:
    """Loads an architecture that need not be registered, and puts its parameters on the default device."""
    converted = _load_converted_weights(name, config)
    # Kernels are cast once here, instead of in every matrix product.
    params = {
        path: value.astype(config.architecture.dtype) if path.endswith("/kernel") else value
        for path, value in converted.params.items()
    }
    return Backbone(
        name=name,
        architecture=config.architecture,
        params=jax.device_put(traverse_util.unflatten_dict(params, sep="/")),
        checksum=converted.checksum,
        version=config.version,
        source=config.weights,
    )


def fetch_weights(source: str) -> Path:
    """Returns the path of a safetensors file, which is downloaded if necessary.

    Args:
        source: a safetensors file, a directory that contains model.safetensors, or a Hugging Face repository with an
            optional "@revision".
    """
    if path := _find_local_file(source) or _find_in_hub_cache(source):
        return path
    import huggingface_hub  # noqa: PLC0415  # It is slow to import, and bundles never need it.

    repository, _, revision = source.partition("@")
    try:
        _log.info("Downloading %s from huggingface.co; this happens once.", repository)
        with files.wrap_write_errors(huggingface_hub.constants.HF_HUB_CACHE):
            return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILENAME, revision=revision or None))
    except files.WriteError:
        raise
    except Exception as error:  # The hub's client propagates its HTTP library's exceptions.
        raise DownloadError(repository, type(error).__name__) from error


def _find_local_file(source: str) -> Path | None:
    """Returns the file that `source` names, or None if `source` is a Hugging Face repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _WEIGHTS_FILENAME
    if path.is_file():
        return path
    if path.suffix in (".safetensors", ".pth", ".bin") or path.is_absolute():
        raise PcnetError(f"The backbone's weights {path} do not exist.")
    return None


def _find_in_hub_cache(source: str) -> Path | None:
    import huggingface_hub  # noqa: PLC0415

    repository, _, revision = source.partition("@")
    try:
        path = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILENAME, revision=revision or None)
    except ValueError:  # The repository name is invalid, which the download reports.
        return None
    return Path(path) if isinstance(path, str) else None


def _load_converted_weights(name: str, config: PretrainedConfig) -> _ConvertedWeights:
    """Returns the converted weights from the cache, or converts and caches them.

    A cache entry for a Hugging Face repository stays valid without Hugging Face's cache, which users may clear.
    """
    source = config.weights
    local_path = _find_local_file(source)
    cache_key = compute_fingerprint(
        cache_version=_WEIGHTS_CACHE_VERSION,
        backbone_version=config.version,
        source=str(local_path.resolve()) if local_path else source,
        tensor_shapes=config.architecture.tensor_shapes(),
    )
    cache_path = files.get_cache_directory("backbones") / f"{name}-{cache_key}.safetensors"
    if cached := _read_cache_entry(cache_path):
        is_pinned_to_commit = re.search(r"@[0-9a-f]{40}$", source)
        source_path = local_path or (None if is_pinned_to_commit else _find_in_hub_cache(source))
        if source_path is None or compute_stat_fingerprint([source_path]) == cached.stat_fingerprint:
            return cached
    converted = _convert_file(config.architecture, fetch_weights(source))
    _write_cache_entry(cache_path, converted)
    return converted


def _convert_file(architecture: Architecture, path: Path) -> _ConvertedWeights:
    stat_fingerprint = compute_stat_fingerprint([path])
    tensors = conversion.standardize_tensors(architecture, _read_safetensors(path), path)
    params = {name: np.ascontiguousarray(value, np.float32) for name, value in architecture.convert(tensors).items()}
    return _ConvertedWeights(params, conversion.compute_checksum(tensors), stat_fingerprint)


def _read_safetensors(path: Path) -> Tensors:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise PcnetError(
            f"{path} is not a valid safetensors file ({error}). Pickled weights (.pth, .bin) can run code and are "
            "never opened: save them with safetensors.torch.save_file."
        ) from error


def _write_cache_entry(path: Path, converted: _ConvertedWeights) -> None:
    metadata = {"checksum": converted.checksum, "stat_fingerprint": converted.stat_fingerprint}
    files.write_bytes(path, safetensors.numpy.save(dict(converted.params), metadata=metadata))


def _read_cache_entry(path: Path) -> _ConvertedWeights | None:
    """Returns None if the file is missing or truncated."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            params = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
    except (OSError, safetensors.SafetensorError):
        return None
    return _ConvertedWeights(params, metadata["checksum"], metadata["stat_fingerprint"])
