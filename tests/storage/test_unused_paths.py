"""The search for the first free numbered path."""

from pcnet_jax.storage import files


def test_find_unused_path_skips_existing_paths_unless_reusable(tmp_path):
    def format_path(number):
        return tmp_path / f"scores.{number}.json"

    format_path(1).write_text("first")
    format_path(2).write_text("second")
    assert files.find_unused_path(format_path) == format_path(3)
    assert files.find_unused_path(format_path, start=0) == format_path(0)
    assert files.find_unused_path(format_path, is_reusable=lambda path: path.read_text() == "second") == format_path(2)
