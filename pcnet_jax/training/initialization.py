"""The initial parameters of a run: random, a warm start (`init_from`), or padded from a smaller model (`grow_from`)."""

import operator

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Array
from ml_collections import ConfigDict

from pcnet_jax.errors import PcnetError
from pcnet_jax.inference import exports
from pcnet_jax.models import treatments
from pcnet_jax.models.base import Params
from pcnet_jax.training.examples import RawExample
from pcnet_jax.training.task import Task


def initialize_params(task: Task, config: ConfigDict, warm_start_params: Params | None = None) -> Params:
    """Returns the parameters at step 0, including a random superpixel branch if `treatments.boundary` is set."""
    if warm_start_params is not None and not config.treatments.boundary:
        return warm_start_params
    random_params = _initialize_random_params(task, config)
    if warm_start_params is not None:
        return random_params | warm_start_params
    if config.grow_from:
        return pad_pretrained_params(exports.read_export(config.grow_from).params, random_params)
    return random_params


def _initialize_random_params(task: Task, config: ConfigDict) -> Params:
    """Runs Flax's initializers. Backbone stages that the model trains start from their pretrained weights."""

    def initialize(key: Array, frozen_params: Params, pretrained_params: Params, example: RawExample) -> Params:
        prediction, variables = task.model.init_with_output(key, *task.build_model_inputs(frozen_params, example))
        params = task.model.init_from_backbone(dict(variables["params"]), pretrained_params)
        if config.treatments.boundary:
            shallow_features, output_shape = prediction.intermediates["shallow"], prediction.logits.shape[1:]
            branch_variables = treatments.SuperpixelBranch().init(key, shallow_features, output_shape)
            params[treatments.SUPERPIXEL_BRANCH_NAME] = branch_variables["params"]
        return params

    backbone = task.backbone
    batch = backbone.add_cached_features(task.loader.load_batch(0, range(1)))
    example = jax.tree.map(operator.itemgetter(0), batch)
    return jax.jit(initialize)(jax.random.key(config.seed), backbone.params, backbone.pretrained_params, example)


def pad_pretrained_params(pretrained_params: Params, target_params: Params) -> Params:
    """Copies a smaller model's parameters into a larger model's tree.

    Each array is padded with zeros to the target's shape, so new input channels initially have no effect. Arrays that
    exist only in `target_params` keep their values.
    """
    params = traverse_util.flatten_dict(target_params, sep="/")
    for name, array in traverse_util.flatten_dict(pretrained_params, sep="/").items():
        if name not in params:
            raise PcnetError(f"grow_from parameter {name} does not exist in the target model.")
        target_shape = params[name].shape
        if len(target_shape) != array.ndim or np.less(target_shape, array.shape).any():
            raise PcnetError(f"grow_from parameter {name} has shape {array.shape}; the target shape is {target_shape}.")
        padding = [(0, target_size - size) for target_size, size in zip(target_shape, array.shape, strict=True)]
        params[name] = np.pad(array, padding)
    return traverse_util.unflatten_dict(params, sep="/")
