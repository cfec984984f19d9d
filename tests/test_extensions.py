"""Registration of a custom backbone and loss, as in examples/own_backbone.py."""

import json

import jax
import numpy as np
import pytest

from pcnet_jax import PcnetError, extensions
from pcnet_jax.models.backbones.features import build_extractor
from pcnet_jax.models.backbones.loading import load_backbone
from pcnet_jax.models.backbones.registry import BACKBONES
from pcnet_jax.recipes import load_recipe
from tests.helpers.common import ROOT, compute_relative_error, make_shapes_scene, read_error_line, read_metrics, run_cli

EXAMPLE_RECIPE = ROOT / "examples" / "own_backbone.py"


@pytest.fixture(autouse=True)
def restore_registry():
    original = dict(BACKBONES)
    yield
    BACKBONES.clear()
    BACKBONES.update(original)


@pytest.mark.slow
def test_example_recipe_trains_resumes_exports_and_evaluates(shapes_dataset, tmp_path, capsys):
    settings = [
        f"data.path={shapes_dataset}",
        "image_size=64",
        "inference_size=0",
        "validation.episodes=2",
        "train.batch_size=1",
    ]
    overrides = [f"--config.{setting}" for setting in settings]
    train = ["train", f"--config={EXAMPLE_RECIPE}", f"--workdir={tmp_path}", *overrides]
    assert run_cli(*train, "--config.train.steps=2") == 0
    assert run_cli(*train, "--config.train.extra_losses.dice=1") == 1
    assert "another train.extra_losses.dice;" in read_error_line(capsys)
    assert run_cli(*train, "--config.train.steps=2") == 0
    (metrics,) = read_metrics(tmp_path)
    expected_loss = metrics["kl"] + metrics["bce"] / 4 + metrics["jaccard"] + 0.5 * metrics["extra_dice"]
    assert metrics["loss"] == pytest.approx(expected_loss)
    assert 0 < metrics["extra_dice"] < 1
    assert run_cli(*train, "--config.train.steps=3") == 0
    assert [metrics["step"] for metrics in read_metrics(tmp_path)] == [2, 3]

    del BACKBONES["resnet18"]
    assert run_cli("export", f"--workdir={tmp_path}", f"--out={tmp_path / 'model'}") == 0
    evaluate = [
        "evaluate",
        f"--model={tmp_path / 'model'}",
        f"--data={shapes_dataset}",
        f"--out={tmp_path}",
        "--episodes=4",
    ]
    assert run_cli(*evaluate) == 1
    assert "--recipe=FILE" in read_error_line(capsys)
    assert run_cli(*evaluate, f"--recipe={EXAMPLE_RECIPE}") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["trained_on"] == ["red", "green", "blue", "cyan"]


@pytest.mark.slow
def test_example_backbone_matches_timm():
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    load_recipe(str(EXAMPLE_RECIPE))
    pixels = make_shapes_scene(0)[0]
    actual = build_extractor(load_backbone("resnet18", "", {}, np.float32))(pixels)[-1]
    with torch.no_grad():
        inputs = torch.tensor(np.array(extensions.normalise(pixels))).permute(2, 0, 1)[None]
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().forward_features(inputs)
    assert compute_relative_error(jax.nn.relu(actual), expected[0].permute(1, 2, 0)) < 1e-4


def test_editing_custom_backbone_file_changes_its_version(tmp_path):
    versions = []
    for suffix in ("", "", "# edited\n"):
        (tmp_path / "recipe.py").write_text(EXAMPLE_RECIPE.read_text() + suffix)
        load_recipe(str(tmp_path / "recipe.py"))
        versions.append(BACKBONES["resnet18"].version)
    assert versions[0] == versions[1] != versions[2]


def test_built_in_backbone_cannot_be_replaced():
    with pytest.raises(PcnetError, match="built-in"):
        extensions.register_backbone("resnet50", BACKBONES["dinov2_small"].architecture)
