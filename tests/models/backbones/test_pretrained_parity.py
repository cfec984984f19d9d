"""The backbones with their pretrained weights, compared with timm and transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from pcnet_jax.data.synthetic.cabin import generate_cabin_scene
from pcnet_jax.models.backbones.features import build_extractor
from pcnet_jax.models.backbones.loading import load_backbone
from pcnet_jax.models.backbones.registry import BACKBONES
from tests.helpers.common import compute_relative_error, make_noise_image

pytestmark = pytest.mark.slow


@pytest.fixture(params=["synthetic", "real"])
def image(request):
    if request.param == "synthetic":
        return Image.fromarray(generate_cabin_scene(0)[0])
    return Image.open(request.getfixturevalue("real_data_directory") / "exif" / "Landscape_1.jpg").convert("RGB")


def to_torch_input(pixels):
    torch = pytest.importorskip("torch")
    return torch.tensor((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(2, 0, 1)[None]


def extract_features(name, pixels, weights=""):
    return build_extractor(load_backbone(name, weights, {}, jnp.float32))(pixels)


def test_resnet_feature_maps_match_timm(image):
    timm = pytest.importorskip("timm")
    pixels = np.asarray(image.resize((400, 400)))
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().requires_grad_(False)
    expected_maps = []
    for block in [model.layer1[-1], *model.layer2, *model.layer3, *model.layer4]:
        block.act3.register_forward_pre_hook(lambda _, args: expected_maps.append(args[0][0].permute(1, 2, 0).clone()))
    model(to_torch_input(pixels))
    feature_maps = extract_features("resnet50", pixels)
    assert [len(feature_map) for feature_map in feature_maps] == [100] + [50] * 4 + [25] * 6 + [13] * 3
    for actual, expected in zip(feature_maps, expected_maps, strict=True):
        assert compute_relative_error(actual, expected) < 1e-4


def test_resnet_with_transformers_tensor_names_matches_transformers():
    transformers = pytest.importorskip("transformers")
    pixels = make_noise_image(0, (70, 90))
    model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50").eval().requires_grad_(False)
    expected = model(to_torch_input(pixels)).last_hidden_state[0].permute(1, 2, 0)
    feature_maps = extract_features("resnet50", pixels, weights="microsoft/resnet-50")
    assert compute_relative_error(np.maximum(feature_maps[-1], 0), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "size_wh"),
    [
        ("dinov2_small_registers", (448, 448)),
        ("dinov2_small_registers", (600, 75)),
        ("dinov2_small", (600, 75)),
        ("dinov2_base", (112, 84)),
        ("dinov2_base_registers", (112, 84)),
    ],
)
def test_dinov2_feature_maps_match_transformers(image, name, size_wh):
    transformers = pytest.importorskip("transformers")
    pixels = np.asarray(image.resize(size_wh))
    repository, _, _ = BACKBONES[name].weights.partition("@")
    model = transformers.AutoModel.from_pretrained(repository).eval().requires_grad_(False)
    hidden_states = model(to_torch_input(pixels), output_hidden_states=True).hidden_states
    prefix_token_count = 5 if "registers" in name else 1
    for layer, feature_map in zip((6, 9, 11, 12), extract_features(name, pixels), strict=True):
        expected = model.layernorm(hidden_states[layer])[0, prefix_token_count:]
        assert compute_relative_error(feature_map.reshape(-1, feature_map.shape[-1]), expected) < 1e-4
