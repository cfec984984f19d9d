"""Validation, download errors and caching of backbone weights."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from pcnet_jax import PcnetError
from pcnet_jax.models.backbones.loading import load_backbone
from tests.helpers import tiny_recipe

TINY_BACKBONE = tiny_recipe.get_config().backbone


def load_tiny_backbone(weights):
    return load_backbone("resnet50", str(weights), TINY_BACKBONE.options, jnp.float32)


@pytest.fixture
def offline_hub_cache(monkeypatch, tmp_path):
    """Disables downloads, empties the weights cache, and returns the directory of an empty Hugging Face cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("PCNET_CACHE", str(tmp_path / "cache"))
    (tmp_path / "hub").mkdir()
    return tmp_path / "hub"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layer9.extra": np.zeros(1, np.float32)}, "unexpected tensors: layer9.extra"),
        ({"layer2.1.bn2.running_var": None}, "lacks .*layer2.1.bn2.running_var"),
        ({"conv1.weight": np.zeros((4, 3, 3, 3), np.float32)}, r"conv1.weight has shape \(4, 3, 3, 3\)"),
    ],
)
def test_error_names_invalid_tensor(tmp_path, overrides, message):
    tensors = safetensors.numpy.load_file(TINY_BACKBONE.weights) | overrides
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(PcnetError, match=message):
        load_tiny_backbone(path)


def test_missing_and_pickled_weights_are_rejected(tmp_path):
    path = tmp_path / "weights.pth"
    with pytest.raises(PcnetError, match="do not exist"):
        load_backbone("resnet50", str(path), {}, jnp.float32)
    path.write_bytes(b"\x80\x04 a pickle")
    with pytest.raises(PcnetError, match="never opened"):
        load_backbone("resnet50", str(path), {}, jnp.float32)


def test_failed_download_suggests_bundle_export(offline_hub_cache):
    with pytest.raises(PcnetError, match=r"timm/resnet50.a1_in1k.*export --bundle"):
        load_backbone("resnet50", "", {}, jnp.float32)


@pytest.mark.parametrize("revision", ["", "@" + "a" * 40])
def test_cached_weights_are_rebuilt_if_truncated_and_load_without_hub_cache(offline_hub_cache, tmp_path, revision):
    repository, commit = offline_hub_cache / "models--some--net", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    shutil.copy(TINY_BACKBONE.weights, repository / "snapshots" / commit / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    def load_params():
        return jax.device_get(load_tiny_backbone(f"some/net{revision}").params)

    expected = load_params()
    (cache_path,) = (tmp_path / "cache" / "backbones").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-100])
    np.testing.assert_equal(load_params(), expected)
    shutil.rmtree(offline_hub_cache)
    np.testing.assert_equal(load_params(), expected)


def test_modified_weights_are_converted_again(tmp_path):
    tensors, path = safetensors.numpy.load_file(TINY_BACKBONE.weights), tmp_path / "weights.safetensors"
    checksums = set()
    for _ in range(2):
        tensors["conv1.weight"] += 1
        safetensors.numpy.save_file(tensors, path)
        checksums.add(load_tiny_backbone(path).checksum)
    assert len(checksums) == 2
