import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from pcnet_jax.training import record_cache
from tests.helpers.common import ROOT, read_final_params, run_train

# An entry stays locked until the process that built it exits, so unused entries must come from another process.
BUILD_ENTRIES_SCRIPT = """
from pcnet_jax.training.record_cache import get_or_build
for dataset_key in "abc":
    get_or_build(dataset_key, "0", lambda _: None)
"""


def test_cache_is_private_and_evicts_outdated_entries_unless_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("PCNET_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", BUILD_ENTRIES_SCRIPT], check=True, cwd=ROOT)
    os.utime(tmp_path / "tfds" / "c-0", (0, 0))
    for version_key in "12":
        directory = record_cache.get_or_build("a", version_key, lambda _: None)
    assert sorted(path.name for path in directory.parent.iterdir() if path.is_dir()) == ["a-1", "a-2", "b-0"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (directory, directory.parent)} == {0o700}


@pytest.mark.slow
def test_truncated_cache_files_are_rebuilt(shapes_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("PCNET_CACHE", str(tmp_path / "cache"))
    assert run_train(shapes_dataset, tmp_path / "first", "train.steps=2") == 0
    for path in (tmp_path / "cache").rglob("[!.]*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run_train(shapes_dataset, tmp_path / "second", "train.steps=2") == 0
    np.testing.assert_array_equal(read_final_params(tmp_path / "second"), read_final_params(tmp_path / "first"))
