"""Validation and checksums of pretrained tensors."""

import hashlib
from pathlib import Path

import numpy as np

from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.models.backbones.base import Architecture, Tensors


def standardize_tensors(architecture: Architecture, tensors: Tensors, path: Path) -> Tensors:
    """Returns a checkpoint's `tensors` by standard name, in float32. `path` names the checkpoint in errors.

    Raises:
        PcnetError: if a tensor is unexpected, is missing, or has the wrong shape.
    """
    expected_shapes = architecture.tensor_shapes()
    standardized, unexpected_names = {}, []
    for name, tensor in tensors.items():
        standard_name = architecture.standard_name(name)
        if standard_name is None:
            continue
        if standard_name not in expected_shapes or standard_name in standardized:
            unexpected_names.append(name)
        elif tensor.shape != expected_shapes[standard_name]:
            raise PcnetError(
                f"{path}: tensor {name} has shape {tensor.shape}; expected {expected_shapes[standard_name]}."
            )
        else:
            standardized[standard_name] = tensor.astype(np.float32)
    if unexpected_names:
        raise PcnetError(f"{path} has unexpected tensors: {format_truncated_list(sorted(unexpected_names))}.")
    if missing_names := sorted(expected_shapes.keys() - standardized.keys()):
        raise PcnetError(f"{path} lacks tensors that this backbone needs: {format_truncated_list(missing_names)}.")
    return standardized


def compute_checksum(tensors: Tensors) -> str:
    """Returns the SHA-256 of the result of `standardize_tensors`.

    Exports store this value, so its encoding must never change. It covers the pretrained values, not the converted
    ones, so it stays valid when a conversion changes.
    """
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return f"sha256:{hasher.hexdigest()}"
