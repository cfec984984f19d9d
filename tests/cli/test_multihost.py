"""Commands on several devices and several hosts, which are simulated by processes on the loopback address."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.helpers.common import (
    build_train_arguments,
    get_exit_results,
    load_image,
    read_final_params,
    read_metrics,
    run_cli,
    run_train,
    start_process,
)
from tests.helpers.results import assert_outputs_consistent
from tools.kill_and_resume import read_logged_steps

pytestmark = pytest.mark.slow

# The scenes' ignored bands differ in height, so each device has a different fraction of ignored pixels.
SHORT_RUN = ("optimizer.name=sgd", "train.steps=10")
LONG_RUN = ("optimizer.name=sgd", "train.steps=100000", "train.log_every=1", "validation.every=100000")


def build_evaluate_arguments(model, dataset, output_directory):
    return ["evaluate", f"--model={model}", f"--data={dataset}", f"--out={output_directory}", "--episodes=7"]


def build_segment_arguments(model, root, output_directory):
    flags = f"--model={model}", f"--support={root / 'examples'}", f"--out={output_directory}", "--format=coco,labelme"
    return ["segment", *flags, root / "queries"]


def build_two_host_flags():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return [f"--coordinator=127.0.0.1:{listener.getsockname()[1]}", "--num_hosts=2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, shapes_dataset, tiny_export):
    """A directory with the inputs, the initial parameters, and the reference outputs of a single device."""
    root = tmp_path_factory.mktemp("multihost")
    assert run_train(shapes_dataset, root / "initial", *SHORT_RUN, "optimizer.learning_rate=0") == 0
    assert run_train(shapes_dataset, root / "one_device", *SHORT_RUN) == 0
    assert run_cli(*build_evaluate_arguments(tiny_export, shapes_dataset, root / "one_device")) == 0
    shutil.copytree(shapes_dataset, root / "examples", ignore=shutil.ignore_patterns("0[1-9].png", "1*.png"))
    shutil.copytree(shapes_dataset / "images", root / "queries")
    (root / "queries" / "01b.png").write_bytes(b"broken")
    assert run_cli(*build_segment_arguments(tiny_export, root, root / "one_device_results")) == 1
    return root


def build_host_commands(root, model, host_flags, host_index):
    """Returns the commands that one host runs in order, by name. Relative paths are private to the host."""
    return {
        "train": [
            *build_train_arguments("shapes", root / "two_hosts", *SHORT_RUN),
            *host_flags,
            f"--host_index={host_index}",
        ],
        "evaluate": build_evaluate_arguments(model, "shapes", root / "two_hosts"),
        "segment": build_segment_arguments(model, root, root / "two_host_results"),
        "unshared_results": build_segment_arguments(model, root, "local_results"),
        "different_thresholds": [
            *build_segment_arguments(model, root, root / "thresholds"),
            f"--threshold=0.{host_index + 4}",
        ],
        "unshared_workdir": build_train_arguments("shapes", "local_workdir"),
        "different_seeds": build_train_arguments("shapes", root / "seeds", f"seed={host_index}"),
        "missing_dataset": build_evaluate_arguments(model, ("shapes", "nonexistent")[host_index], root / "missing"),
        "terminated": build_train_arguments("shapes", root / "terminated", *LONG_RUN),
    }


@pytest.fixture(scope="module")
def host_results(root, shapes_dataset, tiny_export):
    """Both hosts' exit results, by command name. Each host has two devices, and a separate home, cache and dataset."""
    assert (
        run_train("shapes", root / "terminated", *LONG_RUN, f"data.root={shapes_dataset.parent}", "train.steps=2") == 0
    )
    host_flags, processes = build_two_host_flags(), []
    for host_index in range(2):
        home = root / f"host{host_index}"
        shutil.copytree(shapes_dataset, home / "shapes")
        commands = build_host_commands(root, tiny_export, host_flags, host_index)
        environment = {"HOME": home, "PCNET_CACHE": home / "cache", "JAX_NUM_CPU_DEVICES": 2, "JAX_PLATFORMS": "cpu"}
        processes.append(start_process(*commands.values(), cwd=home, **environment))
    try:
        deadline = time.monotonic() + 600
        while len(read_logged_steps(root / "terminated")) < 3 and time.monotonic() < deadline:
            if any(process.poll() is not None for process in processes):
                break
            time.sleep(0.05)
        processes[1].send_signal(signal.SIGTERM)
        result_pairs = zip(*map(get_exit_results, processes), strict=True)
        return dict(zip(commands, result_pairs, strict=True))
    finally:
        for process in processes:
            process.kill()


def assert_same_parameter_update(root, run_name, reference_name="one_device"):
    initial_params = read_final_params(root / "initial")
    expected = read_final_params(root / reference_name) - initial_params
    actual = read_final_params(root / run_name) - initial_params
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def assert_training_matches_one_device(root, run_name):
    assert_same_parameter_update(root, run_name)
    (expected,), (actual,) = read_metrics(root / "one_device"), read_metrics(root / run_name)
    assert actual.pop("validation_miou") == pytest.approx(expected.pop("validation_miou"), abs=0.05)
    assert actual == pytest.approx(expected, rel=1e-3)


def assert_scores_match_one_device(root, run_name):
    expected, actual = (json.loads((root / name / "scores.json").read_text()) for name in ("one_device", run_name))
    assert actual["episode_list"] == expected["episode_list"]
    for key in ("class_iou", "fb_iou"):
        assert actual["results"][0][key] == pytest.approx(expected["results"][0][key], abs=0.02)


def read_output_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*.*")}


def test_gradient_accumulation_and_feature_cache_do_not_change_training(root, shapes_dataset):
    assert run_train(shapes_dataset, root / "accumulated", *SHORT_RUN, "train.accumulate=2", "feature_cache_gb=0") == 0
    assert_training_matches_one_device(root, "accumulated")


def test_four_devices_match_one_in_training_evaluation_and_segmentation(root, shapes_dataset, tiny_export):
    process = start_process(
        build_train_arguments(shapes_dataset, root / "four_devices", *SHORT_RUN),
        build_evaluate_arguments(tiny_export, shapes_dataset, root / "four_devices"),
        build_segment_arguments(tiny_export, root, root / "four_device_results"),
        JAX_NUM_CPU_DEVICES=4,
        JAX_PLATFORMS="cpu",
    )
    assert [result["status"] for result in get_exit_results(process)] == [0, 0, 1]
    assert_training_matches_one_device(root, "four_devices")
    assert_scores_match_one_device(root, "four_devices")
    for index in range(1, 16):
        actual = load_image(root / "four_device_results" / f"masks/{index:02}.png")
        expected = load_image(root / "one_device_results" / f"masks/{index:02}.png")
        assert np.mean(actual != expected) < 1e-3


def test_two_hosts_write_the_same_results_as_one(root, host_results, tiny_export, capsys):
    expected_files = read_output_files(root / "one_device_results")
    assert len(expected_files) > 5 * 16
    assert read_output_files(root / "two_host_results") == expected_files
    coordinator, worker = host_results["segment"]
    assert "Segmented 16, already done 0, failed 1." in coordinator["out"]
    assert "01b.png" in coordinator["errors"]
    assert (worker["status"], worker["out"]) == (1, "")
    assert run_cli(*build_segment_arguments(tiny_export, root, root / "two_host_results")) == 1
    assert "Segmented 0, already done 16, failed 1." in capsys.readouterr().out


# Makes writing the summary files take longer than JAX's shutdown timeout.
SLOW_COORDINATOR_PROGRAM = """
import sys, time
from pcnet_jax import cli
from pcnet_jax.batch.reports import summaries
from pcnet_jax.runtime import hosts

write_summaries = summaries.write_summaries

def write_summaries_slowly(*arguments):
    time.sleep(10)
    write_summaries(*arguments)

assert hosts._SHUTDOWN_SECONDS > 4
hosts._SHUTDOWN_SECONDS = 4
summaries.write_summaries = write_summaries_slowly
sys.exit(cli.run_program())
"""


def test_workers_wait_until_host_0_has_written_the_summaries(tiny_export, shapes_dataset, tmp_path):
    arguments = [
        "segment",
        f"--model={tiny_export}",
        f"--support={shapes_dataset}",
        f"--out={tmp_path}",
        shapes_dataset / "images",
    ]
    command = [sys.executable, "-c", SLOW_COORDINATOR_PROGRAM, *arguments, *build_two_host_flags()]
    processes = [subprocess.Popen([*command, f"--host_index={host_index}"]) for host_index in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert len(assert_outputs_consistent(tmp_path)) == 16


def test_two_hosts_match_one_in_training_and_evaluation(root, host_results):
    assert [result["status"] for name in ("train", "evaluate") for result in host_results[name]] == [0] * 4
    assert_training_matches_one_device(root, "two_hosts")
    assert_scores_match_one_device(root, "two_hosts")
    assert read_logged_steps(root / "two_hosts") == [10]
    assert ["mIoU" in result["out"] for result in host_results["evaluate"]] == [True, False]


@pytest.mark.usefixtures("host_results")
def test_training_resumes_from_one_device_to_two_hosts_and_back(root, shapes_dataset):
    last_step = read_logged_steps(root / "terminated")[-1] + 2
    shutil.copytree(root / "terminated", root / "resumed")
    for run_name in ("resumed", "uninterrupted"):
        overrides = (*LONG_RUN, f"data.root={shapes_dataset.parent}", f"train.steps={last_step}")
        assert run_train("shapes", root / run_name, *overrides) == 0
    assert read_logged_steps(root / "resumed") == list(range(1, last_step + 1))
    assert_same_parameter_update(root, "resumed", "uninterrupted")


@pytest.mark.parametrize(
    ("command_name", "expected_message"),
    [
        ("unshared_results", "Host 1 does not share local_results"),
        ("different_thresholds", "differ in examples or settings"),
        ("unshared_workdir", "Host 1 does not share local_workdir"),
        ("different_seeds", "The hosts differ in seed;"),
        ("missing_dataset", "nonexistent"),
    ],
)
def test_every_host_fails_with_the_same_error(host_results, command_name, expected_message):
    for result in host_results[command_name]:
        assert result["status"] == 1
        assert expected_message in result["errors"]


def test_sigterm_to_one_host_checkpoints_both_at_the_same_step(root, host_results):
    step = read_logged_steps(root / "terminated")[-1]
    assert (root / "terminated" / "checkpoints" / str(step)).is_dir()
    for result in host_results["terminated"]:
        assert result["status"] == 130
        assert f"saved at step {step}." in result["out"]
