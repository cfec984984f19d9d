"""Validation of the options that several commands share."""

from tests.helpers.common import build_train_arguments, read_error_line, run_cli


def test_incomplete_multihost_options_are_rejected(shapes_dataset, tmp_path, capsys):
    assert run_cli(*build_train_arguments(shapes_dataset, tmp_path), "--num_hosts=2") == 1
    assert "together" in read_error_line(capsys)
