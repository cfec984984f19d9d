"""Fine-tuning with Model Doctor's auxiliary losses."""

import jax
import numpy as np
import pytest

from pcnet_jax.inference import exports
from tests.helpers.common import flatten_params, make_shapes_scene, read_final_params, read_metrics, run_cli, run_train
from tools.draw_superpixels import load_superpixel_predictor


@pytest.mark.slow
def test_treatments_update_model_and_add_no_parameters_to_export(tiny_export, shapes_dataset, tmp_path):
    workdir, export_directory = tmp_path / "run", tmp_path / "model"
    settings = f"init_from={tiny_export}", "train.steps=20", "optimizer.learning_rate=0.003"
    assert run_train(shapes_dataset, workdir, *settings, "treatments.category=1", "treatments.boundary=13") == 0
    first, last = read_metrics(workdir)
    assert last["loss"] == pytest.approx(last["kl"] + last["bce"] + last["category"] + 13 * last["boundary"])
    assert 0 < last["boundary"] < first["boundary"]
    assert last["category"] > 0

    assert run_cli("export", f"--workdir={workdir}", "--checkpoint=latest", f"--out={export_directory}") == 0
    initial_params = exports.read_export(tiny_export).params
    assert jax.tree.structure(initial_params) == jax.tree.structure(exports.read_export(export_directory).params)
    assert not np.array_equal(flatten_params(initial_params), read_final_params(workdir))

    # Each pixel is assigned to its grid cell or to an adjacent one.
    cell_indices = load_superpixel_predictor(str(workdir))(make_shapes_scene(0)[0])
    assert np.abs(np.stack(np.divmod(cell_indices, 8)) - np.indices((64, 64)) // 8).max() == 1
