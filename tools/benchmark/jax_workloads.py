"""The JAX workloads. Those that are compared with PyTorch use random weights, which hardly affects their speed."""

import functools
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from pcnet_jax import PromptSegmenter, Segmenter
from pcnet_jax.data.transforms import resize_image
from pcnet_jax.inference import exports
from pcnet_jax.inference.prompts.prompt_segmenter import load_sam
from pcnet_jax.models.backbones.features import build_extractor
from pcnet_jax.models.backbones.loading import load_backbone
from pcnet_jax.models.mask_pyramid import pack_mask
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.recipes import load_recipe
from pcnet_jax.training.examples import RawExample
from tools.benchmark.inputs import (
    PCNET_IMAGE_SIZE,
    PROMPT_IMAGE_SIZE,
    PROMPT_POINTS,
    generate_episode,
    generate_square_image,
    get_precision,
)
from tools.benchmark.timing import Workload
from tools.random_weights import get_random_weights_path


def make_training_example(image_size: int, shots: int = 1) -> RawExample:
    """Returns one synthetic episode as `EpisodeLoader` yields it. The query reuses the first support image's mask."""
    query, support_images, support_masks = generate_episode(shots)
    masks = [support_masks[0], *support_masks]
    packed_masks = [pack_mask(mask.astype(np.uint16), [1], image_size) for mask in masks]
    pixels = np.stack([resize_image(image, image_size) for image in (query, *support_images)])
    labels = jax.tree.map(lambda *leaves: np.stack(leaves), *packed_masks)
    return cast(RawExample, {"images": pixels, "labels": labels})  # The arrays stay on the host.


def write_untrained_pcnet(directory: Path, image_size: int = PCNET_IMAGE_SIZE) -> None:
    """Exports a randomly initialized PCNet with a random ResNet50 backbone."""
    from pcnet_jax.training import few_shot  # noqa: PLC0415 - keeps TFDS out of the inference workloads' memory

    weights_path = str(get_random_weights_path("resnet50"))
    backbone = load_backbone("resnet50", weights_path, {}, np.float32)

    def initialize_params(backbone_params: Any) -> Any:
        example = few_shot.prepare_episode(PCNet(), make_training_example(32))
        inputs = few_shot.build_model_inputs(backbone.architecture, backbone_params, example)
        return PCNet().init(jax.random.key(0), *inputs)["params"]

    config = load_recipe("pcnet_resnet50", {"backbone.weights": weights_path, "image_size": str(image_size)}).to_dict()
    params = jax.jit(initialize_params)(backbone.params)
    export = exports.Export(
        config=config, params=params, backbone_checksum=backbone.checksum, trained_classes=(), step=0
    )
    exports.write_export(export, directory)


def prepare_episode(model_path: str | Path, shots: int) -> Workload:
    """Returns a workload that encodes a support set and segments a query, without a feature cache."""
    segmenter = Segmenter.load(model_path, precision=get_precision(), feature_cache_gb=0)
    query, support_images, support_masks = generate_episode(shots)
    return lambda: segmenter.segment(query, segmenter.encode(support_images, support_masks))


def prepare_default_model_query(shots: int, class_count: int) -> Workload:
    """Returns a workload that segments one query with the default model, from an encoded support set.

    The support masks are a grid of up to 20 rectangles, which are large enough not to trigger tiling.
    """
    segmenter = Segmenter.load(precision=get_precision())
    episode = generate_episode(shots)
    grid = np.kron(np.arange(1, 21, dtype=np.uint8).reshape(4, 5), np.ones((96, 102), np.uint8))
    labels = np.pad(grid * (grid <= class_count), ((0, 0), (0, 2)))
    support = segmenter.encode(episode.support_images, [labels] * shots)
    return functools.partial(segmenter.segment, episode.query, support)


def prepare_dinov2(image_size: int) -> Workload:
    """Returns a workload that runs DINOv2-small on one image."""
    name = "dinov2_small_registers"
    backbone = load_backbone(name, str(get_random_weights_path(name)), {}, resolve_compute_dtype(get_precision()))
    extract_features, pixels = build_extractor(backbone), generate_square_image(image_size)
    return lambda: jax.block_until_ready(extract_features(pixels))


def prepare_sam_encoder(image_size: int) -> Workload:
    """Returns a workload that runs SAM's image encoder on one image."""
    extract_features = build_extractor(load_sam(get_precision(), weights=get_random_weights_path("sam")))
    pixels = generate_square_image(image_size)
    return lambda: jax.block_until_ready(extract_features(pixels))


def prepare_sam_prompt(image_size: int) -> Workload:
    """Returns a workload that decodes two point prompts into a one-megapixel mask."""
    sam = PromptSegmenter.load(image_size=image_size, precision=get_precision(), weights=get_random_weights_path("sam"))
    embedding = sam.embed(generate_square_image(PROMPT_IMAGE_SIZE))
    whole_image = (0, 0, PROMPT_IMAGE_SIZE, PROMPT_IMAGE_SIZE)
    return lambda: sam.segment(embedding, points=PROMPT_POINTS, within=whole_image).mask


def prepare_training_step(model_path: Path, batch_size: int) -> Workload:
    """Returns a workload that runs one SGD step of PCNet, including the batch's transfer from the host."""
    from pcnet_jax.training import few_shot, optimization, step  # noqa: PLC0415 - see write_untrained_pcnet

    export, dtype = exports.read_export(model_path), resolve_compute_dtype(get_precision())
    backbone, model = export.load_backbone(dtype), PCNet(dtype=dtype)
    optimizer = optimization.build_optimizer(load_recipe("pcnet_resnet50").optimizer, 1)

    def compute_loss(params: Any, backbone_params: Any, example: RawExample) -> Any:
        episode = few_shot.prepare_episode(model, example)
        return few_shot.compute_episode_loss(model, backbone.architecture, params, backbone_params, episode)

    train_step = step.make_step(compute_loss, optimizer)
    example = make_training_example(export.config["image_size"])
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * batch_size), example)
    microbatches = step.split_batch(batch, jax.device_count(), step.get_default_accumulation_steps(batch_size))
    initial_state = step.TrainState(export.params, optimizer.init(export.params))
    state, backbone_params = step.replicate_on_devices((initial_state, backbone.params))

    def run_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, backbone_params, microbatches))

    return run_step
