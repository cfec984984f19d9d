"""`pcnet train` and `pcnet export`, end to end."""

import collections
import io
import json

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto import event_pb2

from pcnet_jax.inference import exports
from tests.helpers.common import load_tiny_recipe, read_error_line, read_final_params, read_metrics, run_cli, run_train


def read_tensorboard_values(workdir):
    """Returns each scalar or encoded image in a run's only event file, by tag and step."""
    (event_file,) = (workdir / "tensorboard").glob("events.*")
    remaining_bytes = event_file.read_bytes()
    values = collections.defaultdict(dict)
    while remaining_bytes:  # A record is an 8-byte length, a 4-byte checksum, the event and another checksum.
        length = int.from_bytes(remaining_bytes[:8], "little")
        event = event_pb2.Event.FromString(remaining_bytes[12 : 12 + length])
        remaining_bytes = remaining_bytes[16 + length :]
        for value in event.summary.value:
            values[value.tag][event.step] = value.image.encoded_image_string or value.simple_value
    return values


def test_training_reduces_the_loss_and_logs_metrics(trained_workdir):
    lines = read_metrics(trained_workdir)
    assert [line["step"] for line in lines] == [10, 20, 30, 40, 50, 60]
    assert lines[-1]["loss"] < 0.7 * lines[0]["loss"]
    assert lines[-1]["prototype_spread"] > 0


def test_tensorboard_has_metrics_throughput_and_previews(trained_workdir):
    lines, values = read_metrics(trained_workdir), read_tensorboard_values(trained_workdir)
    assert values["loss"] == pytest.approx({line["step"]: line["loss"] for line in lines})
    assert list(values["predictions"]) == [line["step"] for line in lines if "validation_miou" in line]
    assert Image.open(io.BytesIO(values["predictions"][60])).size == (768, 384)
    assert min(values["episodes_per_second"].values()) > 0
    assert values["learning_rate"][60] == pytest.approx(load_tiny_recipe("").optimizer.learning_rate)


def test_export_has_metadata_and_only_the_best_parameters(trained_workdir, tmp_path):
    assert run_cli("export", f"--workdir={trained_workdir}", f"--out={tmp_path}") == 0
    description = json.loads((tmp_path / "model.json").read_text())
    validation_lines = [line for line in read_metrics(trained_workdir) if "validation_miou" in line]
    best_line = max(validation_lines, key=lambda line: line["validation_miou"])
    assert (description["format_version"], description["step"]) == (1, best_line["step"])
    assert description["trained_classes"] == ["blue", "green", "red"]
    assert description["backbone"]["name"] == "resnet50"
    layer_prefixes = {name.split("_")[0] for name in exports.read_export(tmp_path).params}
    assert layer_prefixes == {"attention", "cues", "decoder", "fusion", "prototype"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "no key train.stepz"),
        ("train.steps=many", "needs a value like 60"),
        ("train.steps=0", "train.steps must be >= 1, got 0"),
        ("train.accumulate=3", "use 3 or 6"),
        ("train.accumulate=-1", "train.accumulate must be >= 0, got -1"),
        ("data.leave_out=red,purple", "data.leave_out has purple"),
        ("data.left_out_pixels=gone", "must be background or void, got 'gone'"),
        ("train.shots=30", "fewer than 31 different images"),
        ("data.path=", "no data"),
        ("model.name=similarity", "has no option"),
    ],
)
def test_invalid_config_gives_a_one_line_error(shapes_dataset, tmp_path, capsys, override, message):
    assert run_train(shapes_dataset, tmp_path, override) == 1
    assert message in read_error_line(capsys)


@pytest.mark.slow
def test_non_finite_values_are_never_checkpointed(shapes_dataset, tmp_path, capsys):
    assert run_train(shapes_dataset, tmp_path, "optimizer.learning_rate=1e30", "train.checkpoint_every=1") == 1
    assert "finite" in read_error_line(capsys)
    assert np.isfinite(read_final_params(tmp_path)).all()
