"""Lowers every recipe's full-size training and inference steps for accelerators, without running them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pcnet_jax.models.backbones.registry import build_architecture
from pcnet_jax.models.mask_pyramid import PackedMask
from pcnet_jax.models.pcnet import mask_attention
from pcnet_jax.models.registry import build_model
from pcnet_jax.recipes import RECIPE_DIRECTORY, load_recipe
from pcnet_jax.training import few_shot, step, supervised
from pcnet_jax.training.augmentation import Augmentation
from pcnet_jax.training.optimization import build_optimizer

pytestmark = pytest.mark.usefixtures("accelerator_activations")

RECIPES = {path.stem: load_recipe(path.stem) for path in sorted(RECIPE_DIRECTORY.glob("*.py"))}


class AbstractNetwork:
    """A full-size model and its backbone, whose parameters are only shapes."""

    def __init__(self, backbone_name, model_name, dtype):
        self.is_supervised = model_name == "pspnet"
        options = {"labels": (1, 2), "names": ("a", "b")} if self.is_supervised else {}
        self.model = build_model(model_name, options, dtype)
        # PSPNet's backbone is the first two stages.
        self.architecture = build_architecture(backbone_name, {"blocks": (3, 4)} if self.is_supervised else {}, dtype)
        key, example = jax.random.key(0), self.make_example(56, shot_count=1)
        self.backbone_params = jax.eval_shape(self.architecture.init, key, example["images"])["params"]

        def init_model(backbone_params):
            return self.model.init(key, *self.build_inputs(backbone_params, example))

        self.params = jax.eval_shape(init_model, self.backbone_params)["params"]

    def make_example(self, image_size, shot_count):
        image_count = 1 if self.is_supervised else 1 + shot_count
        masks = PackedMask(np.zeros((image_count, 1, 640, 640), np.uint8), np.ones((image_count, 2), np.int32))
        return {
            "images": np.zeros((image_count, image_size, image_size, 3), np.uint8),
            "labels": np.zeros((1, image_size, image_size), np.uint8) if self.is_supervised else masks,
            "augmentation": np.float32([Augmentation()] * image_count),
        }

    def make_abstract_batch(self, batch_shape, image_size, shot_count):
        example = self.make_example(image_size, shot_count)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch_shape, *x.shape), x.dtype), example)

    def prepare_example(self, example):
        prepare = supervised.prepare_image if self.is_supervised else few_shot.prepare_episode
        return prepare(self.model, example)

    def build_inputs(self, backbone_params, example):
        task = supervised if self.is_supervised else few_shot
        return task.build_model_inputs(self.architecture, backbone_params, self.prepare_example(example))

    def predict_logits(self, params, backbone_params, example):
        return self.model.apply({"params": params}, *self.build_inputs(backbone_params, example)).logits

    def build_training_step(self):
        """Returns the whole step, from uint8 inputs to updated parameters, and its initial state."""
        loss_fn = supervised.compute_image_loss if self.is_supervised else few_shot.compute_episode_loss

        def compute_loss(params, backbone_params, example):
            return loss_fn(self.model, self.architecture, params, backbone_params, self.prepare_example(example))

        optimizer = optax.sgd(0.1)
        state = step.TrainState(params=self.params, optimiser=optimizer.init(self.params))
        return step.make_fused_step(compute_loss, optimizer), state


build_abstract_network = functools.cache(AbstractNetwork)


def build_recipe_network(recipe_name, dtype=jnp.bfloat16):
    config = RECIPES[recipe_name]
    return build_abstract_network(config.backbone.name, config.model.name, dtype)


def lower_for_accelerators(function, *arguments):
    program = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments).mlir_module()
    assert "callback" not in program
    return program


@functools.cache
def lower_training_step(network, image_size, shot_count, batch_size):
    step_fn, state = network.build_training_step()
    batch = network.make_abstract_batch((1, batch_size), image_size, shot_count)
    return lower_for_accelerators(step_fn, state, network.backbone_params, batch)


@functools.cache
def lower_inference(network, image_size):
    example = network.make_example(image_size, shot_count=1)
    return lower_for_accelerators(network.predict_logits, network.params, network.backbone_params, example)


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", RECIPES)
def test_training_step_lowers(recipe_name):
    config, network = RECIPES[recipe_name], build_recipe_network(recipe_name)
    program = lower_training_step(network, config.image_size, max(config.train.shots), 2)
    assert "bf16" in program
    assert "all_reduce" in program
    optimizer, params = build_optimizer(config.optimizer, config.train.steps), network.params
    state = step.TrainState(params=params, optimiser=jax.eval_shape(optimizer.init, params))
    assert "bf16" not in lower_for_accelerators(functools.partial(step.apply_gradient, optimizer), state, params, [{}])


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["pcnet_resnet50", "pspnet_ss9i"])
def test_only_logit_convolution_stays_in_float32(recipe_name):
    program = lower_training_step(build_recipe_network(recipe_name), RECIPES[recipe_name].image_size, 1, 2)
    signatures = re.findall(r"stablehlo\.convolution.* : (.*)", program)
    assert len(signatures) > 40
    assert [signature for signature in signatures if "f32" in signature and "x1xf32" not in signature] == []


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", RECIPES)
def test_inference_lowers(recipe_name):
    config = RECIPES[recipe_name]
    assert "bf16" in lower_inference(build_recipe_network(recipe_name), config.inference_size or config.image_size)


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["pcnet_resnet50", "default_model", "pspnet_ss9i"])
def test_float32_products_use_highest_precision_on_accelerators(recipe_name):
    network = build_recipe_network(recipe_name, jnp.float32)
    for program in (lower_inference(network, 56), lower_training_step(network, 56, 1, 1)):
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
        assert len(products) > 20
        assert [product for product in products if "HIGHEST" not in product] == []


def test_backbone_activations_stay_in_bfloat16():
    program = lower_inference(build_abstract_network("resnet50", "pcnet", jnp.bfloat16), 400)
    assert "tensor<2x100x100x256xbf16>" in program
    assert "tensor<2x100x100x256xf32>" not in program


@pytest.mark.slow
@pytest.mark.parametrize("shot_count", [1, 5])
def test_training_step_and_batched_inference_lower_to_cudnn_attention(monkeypatch, shot_count):
    """JAX queries the local GPU's capabilities while tracing, so this test substitutes those of an H100."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: float(capability) <= 9)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: capability == "9.0")
    monkeypatch.setattr(mask_attention, "has_cudnn_kernel", lambda dtype, head_dim: head_dim <= 128)
    network = build_abstract_network("resnet50", "pcnet", jnp.bfloat16)

    def list_cudnn_kernels(function, *arguments):
        program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        assert "2500x2500" not in program and "2500x12500" not in program
        return sorted(re.findall(r"custom_call @__cudnn\$(\w+)", program))

    step_fn, state = network.build_training_step()
    batch = network.make_abstract_batch((1, 8), 400, shot_count)
    kernels = list_cudnn_kernels(step_fn, state, network.backbone_params, batch)
    assert kernels == ["fmhaSoftmax"] * 2 + ["fmhaSoftmaxBackward"] * 2

    predict_batch = jax.vmap(network.predict_logits, (None, None, 0))
    episodes = network.make_abstract_batch((8,), 400, shot_count)
    assert list_cudnn_kernels(predict_batch, network.params, network.backbone_params, episodes) == ["fmhaSoftmax"] * 2
