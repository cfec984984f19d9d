"""The fingerprint of cache keys. tests/migrations pins the stored fingerprints."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from pcnet_jax.storage.fingerprints import compute_fingerprint


def test_fingerprint_hashes_canonical_json():
    fingerprint = compute_fingerprint(size=np.int64(4), box=(1, 2), options={"b": {3, 1}, "a": Path("x")})
    assert fingerprint == hashlib.sha256(b'{"box":[1,2],"options":{"a":"x","b":[1,3]},"size":4}').hexdigest()[:32]


def test_fingerprint_separates_fields():
    field_sets = [{"a": 44, "b": 81}, {"a": 448, "b": 1}, {"a": 81, "b": 44}, {"a": b"44"}, {"a": "44"}, {"a": 44}]
    assert len({compute_fingerprint(**fields) for fields in field_sets}) == len(field_sets)


def test_fingerprint_refuses_objects_without_a_stable_serialization():
    with pytest.raises(TypeError, match="type object"):
        compute_fingerprint(value=object())
