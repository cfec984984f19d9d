import pytest

from pcnet_jax.storage import files


@pytest.mark.parametrize("truncated_file_name", ["a", ".sizes.json"])
def test_cache_directory_is_rebuilt_only_if_a_file_is_truncated(tmp_path, truncated_file_name):
    cache_directory = tmp_path / "entry"
    build_calls = []

    def build(directory):
        build_calls.append(directory)
        (directory / "a").write_text("whole")

    for _ in range(2):
        files.build_cache_directory(cache_directory, build)
    (cache_directory / truncated_file_name).write_text("wh")
    assert (files.build_cache_directory(cache_directory, build) / "a").read_text() == "whole"
    assert len(build_calls) == 2
