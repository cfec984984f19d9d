"""The full-width PCNet, compared with tools/torch_pcnet.py with the same weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcnet_jax.data import transforms
from pcnet_jax.data.synthetic.cabin import generate_cabin_scene
from pcnet_jax.models.backbones.loading import load_backbone
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training.few_shot import build_model_inputs
from tests.helpers.common import compute_relative_error
from tests.helpers.tiny_models import sample_parameter
from tools.random_weights import get_random_weights_path

IMAGE_SIZE = 104  # The grids are 13, 7 and 4 cells wide, so none is exactly twice the next.
LABEL = 7


def make_episode(shot_count):
    """Returns the resized images and the original label maps of the query and the shots, and the query's target."""
    scenes = [generate_cabin_scene(6 + 36 * i) for i in range(1 + shot_count)]
    images = np.stack([transforms.resize_image(image, IMAGE_SIZE) for image, _ in scenes])
    label_maps = np.stack([labels for _, labels in scenes])
    label_maps[:, :70] = IGNORE_INDEX
    label_maps[3:4][label_maps[3:4] == LABEL] = 0  # The third shot, if there is one, does not contain the class.
    return images, label_maps, label_maps[0, : 3 * IMAGE_SIZE : 3, : 4 * IMAGE_SIZE : 4]


def sample_parameter_by_path(path, leaf):
    rng = np.random.default_rng(list(jax.tree_util.keystr(path).encode()))
    return sample_parameter(rng, path, leaf)


@pytest.mark.slow
@pytest.mark.parametrize(("shot_count", "use_cpu_recipe_options"), [(1, False), (5, False), (1, True)])
def test_logits_loss_and_gradients_match_pytorch(shot_count, use_cpu_recipe_options):
    torch = pytest.importorskip("torch")
    pytest.importorskip("timm")
    from tools import torch_pcnet

    images, label_maps, query_labels = make_episode(shot_count)
    target, target_valid = query_labels == LABEL, query_labels != IGNORE_INDEX
    weights_path = get_random_weights_path("resnet50")

    model = PCNet(standardise_cues=True, jaccard_weight=2.0) if use_cpu_recipe_options else PCNet()
    backbone = load_backbone("resnet50", str(weights_path), {}, jnp.float32)
    masks, valid = transforms.build_host_mask_pyramid(label_maps[1:], [LABEL], model.get_mask_sizes(IMAGE_SIZE))
    inputs = jax.jit(build_model_inputs, static_argnums=0)(
        backbone.architecture, backbone.params, {"images": images, "masks": masks, "valid": valid}
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)["params"]
    params = jax.tree.map_with_path(sample_parameter_by_path, shapes)

    def compute_loss(params, inputs):
        prediction = model.apply({"params": params}, *inputs)
        loss, _ = model.compute_loss(prediction, jnp.float32(target)[None], jnp.float32(target_valid))
        return loss, prediction.logits[0]

    (loss, logits), gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(params, inputs)

    torch_model = torch_pcnet.TorchPCNet(IMAGE_SIZE)
    torch_model.load_state_dict(torch_pcnet.convert_flax_params(params))
    if use_cpu_recipe_options:
        for stage in range(3):
            layer = getattr(torch_model, f"cues_{stage}")
            layer.register_forward_pre_hook(lambda _, args: torch.nn.functional.instance_norm(args[0], eps=1e-8))
    feature_maps = torch_pcnet.TorchBackbone(weights_path)(torch.tensor(images))
    support_masks = torch.tensor(label_maps[None, 1:] == LABEL).float()
    support_valid = torch.tensor(label_maps[None, 1:] != IGNORE_INDEX).float()
    torch_logits, prototypes = torch_model(feature_maps, support_masks, support_valid)
    torch_loss = torch_pcnet.compute_loss(
        torch_logits, prototypes, torch.tensor(target).float()[None], torch.tensor(target_valid)[None]
    )
    if use_cpu_recipe_options:
        probability = torch_logits[0].sigmoid()
        union = target.sum() + probability[~target & target_valid].sum()
        torch_loss += 2 * (1 - probability[target].sum() / union)
    torch_loss.backward()

    assert compute_relative_error(logits, torch_logits[0].detach()) < 1e-4
    assert compute_relative_error(loss, torch_loss.detach()) < 1e-5
    converted_gradients = torch_pcnet.convert_flax_params(gradients)
    for name, parameter in torch_model.named_parameters():
        # The tolerance is wide, because rounding can change the sign of a ReLU's input, and so its gradient.
        assert (converted_gradients[name] - parameter.grad).norm() < 5e-3 * parameter.grad.norm(), name
