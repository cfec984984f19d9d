"""Training runs that are killed, run out of disk space, or have their work directory in a bucket."""

import json
import shutil
import signal
import time

import numpy as np
import pytest

from pcnet_jax.inference import exports
from pcnet_jax.storage import arrays
from tests.helpers import fake_gcs
from tests.helpers.common import (
    build_train_arguments,
    flatten_params,
    get_exit_results,
    read_final_params,
    run_train,
    start_process,
)
from tools.kill_and_resume import find_run_differences, kill_repeatedly, read_logged_steps

pytestmark = pytest.mark.slow


def read_last_logged_step(work_directory):
    return max(read_logged_steps(work_directory), default=0)


def test_killed_and_terminated_run_is_bitwise_equal_to_an_uninterrupted_run(shapes_dataset, tmp_path):
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    arguments = build_train_arguments(shapes_dataset, interrupted, "train.steps=100000")
    kill_repeatedly(arguments, interrupted, kill_count=2, last_step=60)
    killed_step = read_last_logged_step(interrupted)
    process = start_process(arguments)
    while process.poll() is None and read_last_logged_step(interrupted) <= killed_step:
        time.sleep(0.002)
    process.send_signal(signal.SIGTERM)
    (result,) = get_exit_results(process)
    saved_step = arrays.find_latest_step(interrupted / "checkpoints")
    assert result["status"] == 130
    assert f"saved at step {saved_step}." in result["out"]
    for work_directory in (interrupted, uninterrupted):
        assert run_train(shapes_dataset, work_directory, f"train.steps={saved_step + 15}") == 0
    assert find_run_differences(interrupted, uninterrupted) == []


def test_full_disk_leaves_the_last_checkpoint_intact(trained_workdir, shapes_dataset, tmp_path):
    work_directory = shutil.copytree(trained_workdir, tmp_path / "run")
    overrides = "train.steps=100000", "train.checkpoint_every=61", "train.log_every=1000"
    process = start_process(
        build_train_arguments(shapes_dataset, work_directory, *overrides), TEST_MAX_FILE_BYTES=30_000
    )
    (result,) = get_exit_results(process)
    assert result["status"] == 1
    assert result["errors"].splitlines()[-1].startswith(f"pcnet: error: Could not write to {work_directory}")
    assert "Traceback" not in result["errors"]
    np.testing.assert_array_equal(read_final_params(work_directory), read_final_params(trained_workdir))
    assert run_train(shapes_dataset, work_directory, "train.steps=61") == 0
    assert read_logged_steps(work_directory) == [10, 20, 30, 40, 50, 60, 61]


def test_run_in_a_bucket_resumes_and_exports(trained_workdir, shapes_dataset, tmp_path):
    with fake_gcs.serve_bucket() as (objects, environment):
        objects["run/checkpoints/50/default/_METADATA"] = "1", b"a partial checkpoint of a killed run"
        process = start_process(
            build_train_arguments(shapes_dataset, "gs://bucket/run", "train.steps=20"),
            build_train_arguments(shapes_dataset, "gs://bucket/run"),
            build_train_arguments(shapes_dataset, "gs://bucket/run", "seed=1"),
            ["export", "--workdir=gs://bucket/run", "--checkpoint=latest", f"--out={tmp_path / 'model'}"],
            build_train_arguments(shapes_dataset, "gs://no-such-bucket/run"),
            cwd=tmp_path,
            **environment,
        )
        results = get_exit_results(process)
    assert [result["status"] for result in results] == [0, 0, 1, 0, 1]
    assert "another seed" in results[2]["errors"]
    assert "Could not write to gs://no-such-bucket/run" in results[4]["errors"]
    exported_params = flatten_params(exports.read_export(tmp_path / "model").params)
    np.testing.assert_array_equal(exported_params, read_final_params(trained_workdir))
    _, metrics_content = objects["run/metrics.jsonl"]
    assert [json.loads(line)["step"] for line in metrics_content.splitlines()] == read_logged_steps(trained_workdir)
    assert any(name.startswith("run/tensorboard/events.") for name in objects)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
