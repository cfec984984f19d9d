"""Loading and validation of exported models."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

from pcnet_jax import PcnetError, Segmenter
from tests.helpers import tiny_recipe
from tests.helpers.common import make_shapes_scene, run_cli


def test_export_config_sets_the_default_image_size_and_threshold(tiny_export, tmp_path):
    metadata_path = shutil.copytree(tiny_export, tmp_path / "model") / "model.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["config"] |= {"inference_size": 96, "threshold": 0.1}
    metadata_path.write_text(json.dumps(metadata))

    (image, label_map), (query, _) = make_shapes_scene(0), make_shapes_scene(4)
    from_config, from_argument = (
        segmenter.segment(query, segmenter.encode(image, label_map == 1))
        for segmenter in (Segmenter.load(metadata_path.parent), Segmenter.load(tiny_export, image_size=96))
    )
    np.testing.assert_array_equal(from_config.probability, from_argument.probability)
    np.testing.assert_array_equal(from_config.mask, from_argument.probability[0] > 0.1)
    assert from_config.mask.sum() > from_argument.mask.sum()


def test_load_rejects_a_backbone_with_another_checksum(tiny_export, tmp_path):
    tensors = safetensors.numpy.load_file(tiny_recipe.get_config().backbone.weights)
    tensors["layer4.0.conv3.weight"].flat[0] += 0.001
    safetensors.numpy.save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(PcnetError, match="not the resnet50 backbone that this model was trained on"):
        Segmenter.load(tiny_export, backbone_weights=tmp_path / "other.safetensors")


def test_load_rejects_missing_corrupt_and_newer_exports(tiny_export, tmp_path):
    with pytest.raises(PcnetError, match="no model in"):
        Segmenter.load(tmp_path)
    directory = shutil.copytree(tiny_export, tmp_path / "copy")
    (directory / "params" / "manifest.ocdbt").write_bytes(b"damaged")
    with pytest.raises(PcnetError, match="missing or damaged"):
        Segmenter.load(directory)
    (directory / "model.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(PcnetError, match="upgrade pcnet-jax"):
        Segmenter.load(directory)


def test_export_rejects_a_non_empty_output_directory(tiny_export):
    assert run_cli("export", f"--model={tiny_export}", f"--out={tiny_export}") == 1


def test_export_does_not_contain_its_directory_path(tiny_export):
    contents = [path.read_bytes() for path in tiny_export.rglob("*") if path.is_file()]
    assert contents
    assert not any(os.fsencode(tiny_export.parent) in content for content in contents)
