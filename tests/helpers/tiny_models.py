"""Small few-shot models with random parameters, whose compiled programs are shared within a test process."""

import functools

import jax
import numpy as np

from pcnet_jax.data import transforms
from pcnet_jax.models.backbones.dinov2 import DinoV2
from pcnet_jax.models.backbones.resnet import ResNet
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.models.similarity.contrast import ContrastNet
from pcnet_jax.models.similarity.model import SimilarityNet
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training.few_shot import build_model_inputs
from tests.helpers.common import make_shapes_scene

IMAGE_SIZE = 70
_PCNET = PCNet(heads=2, cue_width=8, prototype_width=8, fusion_width=16)
_RESNET = ResNet(width=4, blocks=(1, 2, 1, 1))
_DINOV2 = DinoV2(width=64, depth=4, layers=(1, 2, 3, 4))
# If the solver stops early, it amplifies the rounding error of another summation order to differences of 0.5%.
_SIMILARITY_OPTIONS = {"width": 16, "presence_bias": 20.0, "solver_tolerance": 1e-6, "solver_steps": 200}
_MODULES = {
    "pcnet": (_PCNET, _RESNET),
    "standardised": (_PCNET.clone(standardise_cues=True, jaccard_weight=1.0), _RESNET),
    "ablated": (_PCNET.clone(use_prototypes=False, masked_features=True), _RESNET),
    "similarity": (SimilarityNet(**_SIMILARITY_OPTIONS), _DINOV2),
    "contrast": (ContrastNet(**_SIMILARITY_OPTIONS), _DINOV2),
}


def sample_parameter(rng, path, leaf):
    """Returns random values in the shape of `leaf`: variance-preserving kernels, scales near 1 and small biases."""
    std = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.1
    mean = path[-1].key == "scale"
    return mean + np.float32(std) * rng.standard_normal(leaf.shape, np.float32)


class TinyNetwork:
    """A model and its backbone, with random parameters."""

    def __init__(self, model, architecture):
        self.model, self.architecture = model, architecture
        episode, key = self.make_episode([0, 4]), jax.random.key(0)
        sample = functools.partial(sample_parameter, np.random.default_rng(0))
        backbone_shapes = jax.eval_shape(architecture.init, key, episode["images"])["params"]
        self.backbone_params = jax.tree.map_with_path(sample, backbone_shapes)
        shapes = jax.eval_shape(lambda: model.init(key, *self.build_inputs(episode)))["params"]
        self.params = jax.tree.map_with_path(sample, shapes)
        self.apply = jax.jit(lambda params, episode: model.apply({"params": params}, *self.build_inputs(episode)))

    def make_episode(self, scenes, classes=(1,)):
        """Returns a prepared training example whose query is the first scene.

        Each scene is an (image, label map) pair, or an index for `make_shapes_scene`.
        """
        scenes = [make_shapes_scene(scene) if isinstance(scene, int) else scene for scene in scenes]
        label_maps = [np.where(labels == 255, np.uint16(IGNORE_INDEX), labels) for _, labels in scenes]
        masks, valid = transforms.build_host_mask_pyramid(
            label_maps[1:], classes, self.model.get_mask_sizes(IMAGE_SIZE)
        )
        output_size = self.model.get_output_size(IMAGE_SIZE)
        (target,), (target_valid,) = transforms.build_host_mask_pyramid(label_maps[:1], classes[:1], [output_size])
        return {
            "images": np.stack([transforms.resize_image(image, IMAGE_SIZE) for image, _ in scenes]),
            "masks": masks,
            "valid": valid,
            "target": target[..., 0],
            "target_valid": target_valid[0],
        }

    def make_batch(self, episode_scenes):
        episodes = [self.make_episode(scenes) for scenes in episode_scenes]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *episodes)

    def build_inputs(self, episode):
        return build_model_inputs(self.architecture, self.backbone_params, episode)

    def predict(self, scenes, classes=(1,)):
        return self.apply(self.params, self.make_episode(scenes, classes))


@functools.cache
def build_tiny_network(name):
    return TinyNetwork(*_MODULES[name])
