"""Eviction and recovery in `ArrayCache`."""

import functools

import jax.numpy as jnp
import numpy as np

from pcnet_jax.inference.cache import ArrayCache

ONE_ENTRY_BYTES, TWO_ENTRIES_BYTES = 150_000, 250_000


def make_entry_array(key):
    return np.full(50_000, ord(key), jnp.bfloat16)


def collect_misses(cache, keys):
    """Looks up each character of `keys` in order, checks its value, and returns the keys that missed."""
    missed_keys = []

    def compute(key):
        missed_keys.append(key)
        return [make_entry_array(key)]

    for key in keys:
        (array,) = cache.get_or_compute(key, functools.partial(compute, key))
        np.testing.assert_array_equal(array, make_entry_array(key), strict=True)
    return "".join(missed_keys)


def test_memory_cache_evicts_the_least_recently_used_entry():
    assert collect_misses(ArrayCache(TWO_ENTRIES_BYTES), "abacab") == "abcb"
    assert collect_misses(ArrayCache(0), "aa") == "aa"


def test_disk_cache_pins_used_entries_and_recomputes_truncated_ones(tmp_path):
    misses_by_run = [collect_misses(ArrayCache(TWO_ENTRIES_BYTES, tmp_path), keys) for keys in ("abcd", "abcd", "x")]
    assert misses_by_run == ["abcd", "cd", "x"]
    assert len(list(tmp_path.iterdir())) == 2

    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes()[:-1])
    assert collect_misses(ArrayCache(TWO_ENTRIES_BYTES, tmp_path), "xx") == "x"

    ArrayCache(ONE_ENTRY_BYTES, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["x"]
