"""Conversion of SAM 2.1's pretrained tensors, named as in `transformers`, to the parameters of `Sam`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pcnet_jax.models.backbones.base import Tensors
from pcnet_jax.models.sam import hiera, mask_decoder
from pcnet_jax.models.sam.prompt_encoder import EMBED_DIM

UNUSED_PREFIXES = (
    # Only video uses these.
    "memory_",
    "mask_downsample.",
    "object_pointer_proj.",
    "temporal_",
    "no_memory_positional",
    "no_object_",
    "occlusion_",
    "mask_decoder.pred_obj_score_head.",
    # This duplicates the position embedding's frequencies.
    "shared_image_embedding.",
)
_TRUNK = "vision_encoder.backbone"
_WINDOW_GRID_SIZE = hiera.WINDOW_POSITION_GRID_SIZE
_EMBEDDING_SHAPES = {
    f"{_TRUNK}.pos_embed": (1, hiera.BASE_DIM, hiera.POSITION_GRID_SIZE, hiera.POSITION_GRID_SIZE),
    f"{_TRUNK}.pos_embed_window": (1, hiera.BASE_DIM, _WINDOW_GRID_SIZE, _WINDOW_GRID_SIZE),
    "no_memory_embedding": (1, 1, EMBED_DIM),
    "prompt_encoder.shared_embedding.positional_embedding": (2, EMBED_DIM // 2),
    "prompt_encoder.point_embed.weight": (4, EMBED_DIM),
    "prompt_encoder.not_a_point_embed.weight": (1, EMBED_DIM),
    "prompt_encoder.no_mask_embed.weight": (1, EMBED_DIM),
    "mask_decoder.obj_score_token.weight": (1, EMBED_DIM),
    "mask_decoder.iou_token.weight": (1, EMBED_DIM),
    "mask_decoder.mask_tokens.weight": (mask_decoder.MASK_COUNT, EMBED_DIM),
}


class _LayerMapping(NamedTuple):
    """One layer's Flax parameter path, its name in the checkpoint, and the shape of its weight there."""

    flax_path: str
    torch_name: str
    weight_shape: tuple[int, ...]

    @property
    def is_transposed_conv(self) -> bool:
        return "upscale_conv" in self.torch_name


def get_tensor_shapes() -> dict[str, tuple[int, ...]]:
    """Returns the shape of each pretrained tensor that `convert_tensors` needs, by name."""
    shapes: dict[str, tuple[int, ...]] = dict(_EMBEDDING_SHAPES)
    for layer in (*_iter_encoder_layers(), *_iter_decoder_layers()):
        output_channels = layer.weight_shape[1 if layer.is_transposed_conv else 0]
        shapes[f"{layer.torch_name}.weight"] = layer.weight_shape
        shapes[f"{layer.torch_name}.bias"] = (output_channels,)
    return shapes


def convert_tensors(tensors: Tensors) -> Tensors:
    """Returns the parameters of `Sam` by "/"-joined path."""
    encoder = {f"encoder/{path}": value for path, value in _convert_encoder(tensors).items()}
    decoder = {f"decoder/{path}": value for path, value in _convert_decoder(tensors).items()}
    return encoder | decoder


def _convert_encoder(tensors: Tensors) -> Tensors:
    params = _convert_layers(_iter_encoder_layers(), tensors)
    params["positions"] = tensors[f"{_TRUNK}.pos_embed"][0].transpose(1, 2, 0)
    params["window_positions"] = tensors[f"{_TRUNK}.pos_embed_window"][0].transpose(1, 2, 0)
    params["patches/kernel"] = params["patches/kernel"].reshape(hiera.PATCH_KERNEL_SIZE, hiera.PATCH_KERNEL_SIZE, 3, -1)
    for path in [path for path in params if "/qkv/" in path]:
        query, key, value = np.split(params.pop(path), 3, axis=-1)
        params[path.replace("qkv", "query")] = query * hiera.BASE_DIM**-0.5
        params[path.replace("qkv", "key")] = key
        params[path.replace("qkv", "value")] = value
    # The neck and the decoder's skip projection are consecutive linear layers, and far cheaper as one.
    for stage in range(2):
        skip_kernel, skip_bias = params.pop(f"skip{stage}/kernel"), params.pop(f"skip{stage}/bias")
        params[f"neck{stage}/kernel"] = params[f"neck{stage}/kernel"] @ skip_kernel
        params[f"neck{stage}/bias"] = params[f"neck{stage}/bias"] @ skip_kernel + skip_bias
    params["neck2/bias"] = params["neck2/bias"] + tensors["no_memory_embedding"].ravel()
    return params


def _convert_decoder(tensors: Tensors) -> Tensors:
    output_tokens = [tensors[f"mask_decoder.{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")]
    point_embeddings = [tensors[f"prompt_encoder.{name}.weight"] for name in ("point_embed", "not_a_point_embed")]
    return _convert_layers(_iter_decoder_layers(), tensors) | {
        "tokens": np.concatenate(output_tokens),
        "prompts/frequencies": tensors["prompt_encoder.shared_embedding.positional_embedding"],
        "prompts/kinds": np.concatenate(point_embeddings),
        "prompts/no_mask": tensors["prompt_encoder.no_mask_embed.weight"][0],
    }


def _convert_layers(layers: Iterable[_LayerMapping], tensors: Tensors) -> dict[str, np.ndarray]:
    """Converts each layer. A convolution becomes a dense layer over its window, in (row, column, channel) order."""
    params: dict[str, np.ndarray] = {}
    for layer in layers:
        weight, bias = tensors[f"{layer.torch_name}.weight"], tensors[f"{layer.torch_name}.bias"]
        if weight.ndim == 1:  # A layer norm.
            params[f"{layer.flax_path}/scale"] = weight
        else:
            matrix = np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
            params[f"{layer.flax_path}/kernel"] = matrix if layer.is_transposed_conv else matrix.T
        params[f"{layer.flax_path}/bias"] = np.tile(bias, 4) if layer.is_transposed_conv else bias
    return params


def _iter_encoder_layers() -> Iterator[_LayerMapping]:
    patch_shape = (hiera.BASE_DIM, 3, hiera.PATCH_KERNEL_SIZE, hiera.PATCH_KERNEL_SIZE)
    yield _LayerMapping("patches", f"{_TRUNK}.patch_embed.projection", patch_shape)
    for index, (input_dim, dim, _) in enumerate(hiera.iter_block_configs()):
        path, name = f"block{index}", f"{_TRUNK}.blocks.{index}"
        yield _LayerMapping(f"{path}/layer_norm1", f"{name}.layer_norm1", (input_dim,))
        yield _LayerMapping(f"{path}/qkv", f"{name}.attn.qkv", (3 * dim, input_dim))
        yield _LayerMapping(f"{path}/out", f"{name}.attn.proj", (dim, dim))
        yield _LayerMapping(f"{path}/layer_norm2", f"{name}.layer_norm2", (dim,))
        yield _LayerMapping(f"{path}/fc1", f"{name}.mlp.proj_in", (4 * dim, dim))
        yield _LayerMapping(f"{path}/fc2", f"{name}.mlp.proj_out", (dim, 4 * dim))
        if dim > input_dim:
            yield _LayerMapping(f"{path}/proj", f"{name}.proj", (dim, input_dim))
    for stage in range(4):
        neck_shape = (EMBED_DIM, hiera.BASE_DIM << stage, 1, 1)
        yield _LayerMapping(f"neck{stage}", f"vision_encoder.neck.convs.{3 - stage}", neck_shape)
    for stage in range(2):
        skip_shape = (hiera.FEATURE_MAP_CHANNELS[stage], EMBED_DIM, 1, 1)
        yield _LayerMapping(f"skip{stage}", f"mask_decoder.conv_s{stage}", skip_shape)


def _iter_decoder_layers() -> Iterator[_LayerMapping]:
    mask_embedding_shapes: dict[str, tuple[int, ...]] = {
        "conv1": (4, 1, 2, 2),
        "conv2": (16, 4, 2, 2),
        "conv3": (EMBED_DIM, 16, 1, 1),
        "layer_norm1": (4,),
        "layer_norm2": (16,),
    }
    for name, shape in mask_embedding_shapes.items():
        yield _LayerMapping(f"prompts/{name}", f"prompt_encoder.mask_embed.{name}", shape)

    for index in range(mask_decoder.LAYER_COUNT):
        path, name = f"layer{index}", f"mask_decoder.transformer.layers.{index}"
        yield from _iter_attention_layers(f"{path}/self_attn", f"{name}.self_attn", EMBED_DIM)
        for attention in ("cross_attn_token_to_image", "cross_attn_image_to_token"):
            yield from _iter_attention_layers(f"{path}/{attention}", f"{name}.{attention}", EMBED_DIM // 2)
        yield from _iter_mlp_layers(f"{path}/mlp", f"{name}.mlp", (mask_decoder.MLP_DIM, EMBED_DIM))
        for norm in range(1, 5):
            yield _LayerMapping(f"{path}/layer_norm{norm}", f"{name}.layer_norm{norm}", (EMBED_DIM,))
    yield from _iter_attention_layers("final", "mask_decoder.transformer.final_attn_token_to_image", EMBED_DIM // 2)
    yield _LayerMapping("final_norm", "mask_decoder.transformer.layer_norm_final_attn", (EMBED_DIM,))

    fine_channels, medium_channels, _ = hiera.FEATURE_MAP_CHANNELS
    yield _LayerMapping("upscale_conv1", "mask_decoder.upscale_conv1", (EMBED_DIM, medium_channels, 2, 2))
    yield _LayerMapping("upscale_layer_norm", "mask_decoder.upscale_layer_norm", (medium_channels,))
    yield _LayerMapping("upscale_conv2", "mask_decoder.upscale_conv2", (medium_channels, fine_channels, 2, 2))
    for index in range(mask_decoder.MASK_COUNT):
        name = f"mask_decoder.output_hypernetworks_mlps.{index}"
        yield from _iter_mlp_layers(f"mask{index}", name, (EMBED_DIM, EMBED_DIM, fine_channels))
    iou_head_widths = (EMBED_DIM, EMBED_DIM, mask_decoder.MASK_COUNT)
    yield from _iter_mlp_layers("scores", "mask_decoder.iou_prediction_head", iou_head_widths)


def _iter_attention_layers(flax_path: str, torch_name: str, qkv_dim: int) -> Iterator[_LayerMapping]:
    for projection in ("q_proj", "k_proj", "v_proj"):
        yield _LayerMapping(f"{flax_path}/{projection}", f"{torch_name}.{projection}", (qkv_dim, EMBED_DIM))
    yield _LayerMapping(f"{flax_path}/o_proj", f"{torch_name}.o_proj", (EMBED_DIM, qkv_dim))


def _iter_mlp_layers(flax_path: str, torch_name: str, widths: tuple[int, ...]) -> Iterator[_LayerMapping]:
    layer_names = ["proj_in", *(f"layers.{i}" for i in range(len(widths) - 2)), "proj_out"]
    input_widths = (EMBED_DIM, *widths)
    for index, name in enumerate(layer_names):
        yield _LayerMapping(f"{flax_path}/fc{index + 1}", f"{torch_name}.{name}", (widths[index], input_widths[index]))
