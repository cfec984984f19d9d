"""The validation of a warm start before and after fine-tuning, and the checkpoint that it selects."""

import re

import numpy as np
import pytest

from pcnet_jax import Segmenter
from pcnet_jax.evaluation.metrics import DetectionErrors
from pcnet_jax.inference import exports
from pcnet_jax.training.dataset_splits import load_dataset_splits
from pcnet_jax.training.few_shot import FewShotTask
from pcnet_jax.training.task import ValidationResult
from tests.helpers.common import (
    flatten_params,
    load_tiny_recipe,
    make_noise_image,
    read_final_params,
    run_cli,
    run_train,
    write_shapes_dataset,
)
from tests.helpers.training import FINE_TUNING_OVERRIDES, write_sample


@pytest.mark.slow
def test_printed_errors_count_the_held_out_images(tiny_export, tmp_path, capsys):
    data_directory = write_shapes_dataset(tmp_path / "data")
    for index in range(4):
        negative_image = make_noise_image(99 + index, (60, 80)) // 4
        write_sample(data_directory, f"good {index}", negative_image, np.zeros((60, 80), np.uint8))
    overrides = f"init_from={tiny_export}", "optimizer.learning_rate=0", "train.steps=1", "validation.episodes=50"
    assert run_train(data_directory, tmp_path / "run", *FINE_TUNING_OVERRIDES, *overrides) == 0
    output = capsys.readouterr().out

    (split,) = load_dataset_splits(load_tiny_recipe(data_directory, *FINE_TUNING_OVERRIDES))
    samples = [split.dataset.samples[index] for index in split.validation_indices]
    positive_count = sum(len(sample.class_areas) for sample in samples)
    negative_count = 4 * len(samples) - positive_count
    assert any(not sample.class_areas for sample in samples)
    assert f"Validation on {len(samples)} held-out images" in output
    before, after = re.findall(r"([\d.]+) mIoU; missed \d+ of (\d+), false alarms on \d+ of (\d+)", output)
    assert before == after == (before[0], str(positive_count), str(negative_count))
    assert run_cli("export", f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'model'}") == 0
    assert Segmenter.load(tmp_path / "model").trained_classes == ("blue", "cyan", "green", "red")


@pytest.mark.parametrize(
    ("miou", "miss_count", "false_alarm_count", "is_exported"),
    [
        pytest.param(40, 0, 0, False, marks=pytest.mark.slow),
        (60, 0, 5, False),
        (60, 2, 1, True),
        pytest.param(60, 0, 0, True, marks=pytest.mark.slow),
    ],
)
def test_fine_tuned_model_is_exported_only_if_not_worse_than_the_warm_start(
    tiny_export, shapes_dataset, tmp_path, monkeypatch, capsys, miou, miss_count, false_alarm_count, is_exported
):
    initial_validation = ValidationResult(50, 9, DetectionErrors(1, 4, 2, 5))
    final_validation = ValidationResult(miou, 9, DetectionErrors(miss_count, 4, false_alarm_count, 5))
    validations = iter([initial_validation, final_validation])
    monkeypatch.setattr(FewShotTask, "validate", lambda *_: next(validations))
    assert run_train(shapes_dataset, tmp_path / "run", f"init_from={tiny_export}", "train.steps=1") == 0
    assert f"after:  {miou}.0 mIoU; missed {miss_count} of 4" in capsys.readouterr().out

    assert run_cli("export", f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'model'}") == 0
    initial_params = flatten_params(exports.read_export(tiny_export).params)
    final_params = read_final_params(tmp_path / "run")
    exported_params = flatten_params(exports.read_export(tmp_path / "model").params)
    assert (initial_params != final_params).any()
    np.testing.assert_array_equal(exported_params, final_params if is_exported else initial_params)
