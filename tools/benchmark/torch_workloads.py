"""The PyTorch workloads. Each `prepare_` function matches the one in `jax_workloads`, with `mode` as a last argument.

The modes are:
    float32: eager execution with PyTorch's defaults.
    tuned: channels-last, fused attention, and bfloat16 if the JAX workload uses it.
    compiled: the same as tuned, with torch.compile.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcnet_jax.data.transforms import resize_image
from pcnet_jax.inference import exports
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from tools import torch_pcnet
from tools.benchmark.inputs import (
    PROMPT_IMAGE_SIZE,
    PROMPT_POINTS,
    SyntheticEpisode,
    generate_episode,
    generate_square_image,
    get_precision,
)
from tools.benchmark.timing import Workload
from tools.random_weights import get_random_weights_path

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _should_use_bfloat16(mode: str) -> bool:
    return mode != "float32" and resolve_compute_dtype(get_precision()) != np.float32


def _configure_module(module: nn.Module, mode: str, is_trainable: bool = False) -> nn.Module:
    """Moves `module` to the device and applies `mode`. Trainable parameters stay in float32."""
    if mode != "float32":
        torch.backends.cudnn.benchmark = True
        dtype = torch.bfloat16 if _should_use_bfloat16(mode) and not is_trainable else torch.float32
        module = module.to(dtype, memory_format=torch.channels_last)
    return torch.compile(module.to(_DEVICE)) if mode == "compiled" else module.to(_DEVICE)


def _enable_autocast(mode: str) -> torch.autocast:
    return torch.autocast(_DEVICE, torch.bfloat16, enabled=_should_use_bfloat16(mode))


def _load_pcnet(model_path: Path, mode: str, is_trainable: bool = False) -> tuple[nn.Module, nn.Module]:
    """Returns the backbone and the head, with the weights of an exported JAX model."""
    export = exports.read_export(model_path)
    backbone = torch_pcnet.TorchBackbone(get_random_weights_path("resnet50"))
    head = torch_pcnet.TorchPCNet(export.config["image_size"], fused=mode != "float32")
    head.load_state_dict(torch_pcnet.convert_flax_params(export.params))
    return _configure_module(backbone, mode), _configure_module(head, mode, is_trainable)


def _to_tensors(episode: SyntheticEpisode, image_size: int) -> tuple[Tensor, Tensor]:
    """Returns the uint8 images, (1 + shots, size, size, 3) with the query first, and the masks, (1, shots, h, w)."""
    pixels = np.stack([resize_image(image, image_size) for image in (episode.query, *episode.support_images)])
    masks = np.stack(episode.support_masks)[None]
    return torch.tensor(pixels, device=_DEVICE), torch.tensor(masks, device=_DEVICE).float()


def _generate_image_tensor(image_size: int) -> Tensor:
    """Returns an image of shape (1, 3, size, size), with values from 0 to 1."""
    return torch.tensor(generate_square_image(image_size), device=_DEVICE).permute(2, 0, 1)[None] / 255


def prepare_episode(model_path: Path, shots: int, mode: str) -> Workload:
    backbone, head = _load_pcnet(model_path, mode)
    episode = generate_episode(shots)

    @torch.inference_mode()
    def run_episode() -> Any:
        pixels, masks = _to_tensors(episode, head.image_size)
        with _enable_autocast(mode):
            logits, _ = head(backbone(pixels), masks, torch.ones_like(masks))
        return (torch_pcnet.resize_bilinear(logits[None].float(), episode.query.shape[:2]) > 0).cpu().numpy()

    return run_episode


def prepare_training_step(model_path: Path, batch_size: int, mode: str) -> Workload:
    backbone, head = _load_pcnet(model_path, mode, is_trainable=True)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.001, momentum=0.9, weight_decay=0.0001)
    episode_pixels, episode_masks = _to_tensors(generate_episode(1), head.image_size)
    episode_masks = torch_pcnet.resize_bilinear(episode_masks, head.image_size)
    # Each step transfers its batch from the host, as the JAX workload does.
    host_pixels = episode_pixels.repeat(batch_size, 1, 1, 1).cpu()
    host_masks = episode_masks.repeat(batch_size, 1, 1, 1).cpu()

    def run_step() -> float:
        optimizer.zero_grad()
        with _enable_autocast(mode):
            pixels, masks = host_pixels.to(_DEVICE), host_masks.to(_DEVICE)
            logits, prototypes = head(backbone(pixels), masks, torch.ones_like(masks))
            loss = torch_pcnet.compute_loss(logits, prototypes, masks[:, 0], masks[:, 0] >= 0)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def _build_sam(image_size: int, mode: str) -> nn.Module:
    import transformers  # noqa: PLC0415 - keeps transformers out of the other workloads' memory

    config = transformers.Sam2Config()  # The defaults are those of SAM 2.1 tiny.
    config.prompt_encoder_config.image_size = image_size
    config.vision_config.backbone_feature_sizes = [[image_size // stride] * 2 for stride in (4, 8, 16)]
    sam = transformers.Sam2Model(config).eval().to(_DEVICE)
    sam.vision_encoder = _configure_module(sam.vision_encoder, mode)
    sam.mask_decoder = _configure_module(sam.mask_decoder, mode)
    return sam


def prepare_sam_encoder(image_size: int, mode: str) -> Workload:
    sam, pixels = _build_sam(image_size, mode), _generate_image_tensor(image_size)

    @torch.inference_mode()
    def encode_image() -> float:
        with _enable_autocast(mode):
            embeddings = sam.get_image_embeddings(pixels)
        return embeddings[-1].flatten()[0].item()  # Reading a value waits for the device.

    return encode_image


def prepare_sam_prompt(image_size: int, mode: str) -> Workload:
    sam, pixels = _build_sam(image_size, mode), _generate_image_tensor(image_size)
    with torch.inference_mode(), _enable_autocast(mode):
        embeddings = sam.get_image_embeddings(pixels)

    @torch.inference_mode()
    def decode_prompt() -> Any:
        points = torch.tensor([[PROMPT_POINTS]], device=_DEVICE) * image_size / PROMPT_IMAGE_SIZE
        with _enable_autocast(mode):
            output = sam(image_embeddings=embeddings, input_points=points, multimask_output=False)
        return (torch_pcnet.resize_bilinear(output.pred_masks[0].float(), PROMPT_IMAGE_SIZE) > 0).cpu().numpy()

    return decode_prompt


def prepare_dinov2(image_size: int, mode: str) -> Workload:
    import transformers  # noqa: PLC0415 - keeps transformers out of the other workloads' memory

    config = transformers.Dinov2WithRegistersConfig(
        hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14
    )
    backbone = _configure_module(transformers.AutoModel.from_config(config).eval(), mode)
    pixels = _generate_image_tensor(image_size)

    @torch.inference_mode()
    def extract_features() -> float:
        with _enable_autocast(mode):
            tokens = backbone(pixels).last_hidden_state
        return tokens[0, 0, 0].item()  # Reading a value waits for the device.

    return extract_features
