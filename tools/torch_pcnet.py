"""PCNet in plain PyTorch: the reference of the parity test and the baseline of the benchmark.

It is written from the design, independently of the JAX code. It uses channels-first tensors, timm's ResNet50 with its
batch norm unfolded, and the whole attention matrix.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResNetStage(NamedTuple):
    channels: int
    block_count: int


STAGES = (ResNetStage(512, 4), ResNetStage(1024, 6), ResNetStage(2048, 3))
HEAD_COUNT = 8
# The state dict prefixes of the Flax modules whose names differ here. `half` is a method of `nn.Module`.
_RENAMED_PREFIXES = {"dense": "", "half": "half_size."}


class TorchBackbone(nn.Module):
    """Returns the output, before the ReLU, of the first stage's last bottleneck and of all later bottlenecks."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet50", num_classes=0).eval().requires_grad_(False)
        self.resnet.load_state_dict(safetensors.torch.load_file(weights))
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]))
        self.blocks = [block for i in range(1, 5) for block in getattr(self.resnet, f"layer{i}")]
        for block in self.blocks:
            block.act3 = nn.Identity()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Returns 14 feature maps, (b, c, h, w), for uint8 `pixels` of shape (b, H, W, 3)."""
        x = (pixels / 255 - self.mean) / self.std
        resnet = self.resnet
        x = resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(x.permute(0, 3, 1, 2).contiguous()))))
        feature_maps = []
        for block in self.blocks:
            feature_maps.append(block(x))
            x = F.relu(feature_maps[-1])
        return feature_maps[2:]


def build_conv_block(widths: tuple[int, ...], use_norm: bool) -> nn.Sequential:
    """Returns 3 × 3 convolutions with ReLUs. `widths` starts with the number of input channels."""
    block = nn.Sequential()
    for i in range(len(widths) - 1):
        block.add_module(f"conv{i}", nn.Conv2d(widths[i], widths[i + 1], 3, padding=1))
        if use_norm:
            block.add_module(f"norm{i}", nn.GroupNorm(4, widths[i + 1]))
        block.add_module(f"relu{i}", nn.ReLU())
    return block


def resize_bilinear(x: Tensor, size: int | Sequence[int], antialias: bool = False) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", antialias=antialias)


def build_sinusoidal_embedding(token_count: int, channels: int) -> Tensor:
    embedding = torch.zeros(token_count, channels, dtype=torch.float64)
    frequencies = torch.exp(-math.log(1e4) * torch.arange(0, channels, 2).double() / channels)
    angles = torch.arange(token_count)[:, None] * frequencies
    embedding[:, 0::2], embedding[:, 1::2] = angles.sin(), angles.cos()
    return embedding.float()


class TorchPCNet(nn.Module):
    """PCNet's trainable layers, for a batch of episodes. With `fused`, it uses `scaled_dot_product_attention`."""

    def __init__(self, image_size: int, fused: bool = False) -> None:
        super().__init__()
        self.image_size, self.fused = image_size, fused
        for i, (channels, block_count) in enumerate(STAGES):
            projections = {"query": nn.Linear(channels, channels), "key": nn.Linear(channels, channels, bias=False)}
            self.add_module(f"attention_{i}", nn.ModuleDict(projections))
            token_count = math.ceil(image_size / (8 << i)) ** 2
            self.register_buffer(f"positions_{i}", build_sinusoidal_embedding(token_count, channels), persistent=False)
            self.add_module(f"prototype_{i}", nn.Linear(channels, 64))
            self.add_module(f"cues_{i}", nn.Conv2d(block_count, 16, 3, padding=1))
        self.fusion = nn.ModuleDict(
            {f"stage{i}": build_conv_block((80, 64, 128), use_norm=True) for i in range(3)}
            | {f"merge{i}": build_conv_block((128,) * 4, use_norm=True) for i in range(2)}
        )
        self.decoder = nn.ModuleDict(
            {
                "skip_eighth": nn.Linear(512, 32),
                "skip_quarter": nn.Linear(256, 32),
                "eighth": build_conv_block((160, 64), use_norm=False),
                "quarter": build_conv_block((96, 64, 32), use_norm=False),
                "half_size": build_conv_block((32, 16), use_norm=False),
                "logit": nn.Conv2d(16, 1, 3, padding=1),
            }
        )

    def forward(self, feature_maps: list[Tensor], masks: Tensor, valid: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Segments a batch of episodes.

        Args:
            feature_maps: from `TorchBackbone`, for each episode's query followed by its k support images.
            masks: the support masks at their original size, (b, k, H, W).
            valid: 0 for ignored pixels and 1 elsewhere, (b, k, H, W).

        Returns:
            The logits, (b, image_size, image_size), and the 13 projected prototypes, each (b, 64).
        """
        feature_maps = [x.unflatten(0, (len(masks), -1)) for x in feature_maps]
        stages, prototypes, start = [], [], 1
        for i, (_, block_count) in enumerate(STAGES):
            output, stage_prototypes = self.apply_pcc_block(i, feature_maps[start : start + block_count], masks, valid)
            stages.append(self.fusion[f"stage{i}"](output))
            prototypes += stage_prototypes
            start += block_count
        x = self.fusion["merge1"](stages[1] + resize_bilinear(stages[2], stages[1].shape[2:]))
        x = self.fusion["merge0"](stages[0] + resize_bilinear(x, stages[0].shape[2:]))

        stride8_skip = self.decoder["skip_eighth"](feature_maps[4][:, 0].movedim(1, -1)).movedim(-1, 1)
        stride4_skip = self.decoder["skip_quarter"](feature_maps[0][:, 0].movedim(1, -1)).movedim(-1, 1)
        x = self.decoder["eighth"](torch.cat([x, stride8_skip], dim=1))
        x = self.decoder["quarter"](torch.cat([resize_bilinear(x, stride4_skip.shape[2:]), stride4_skip], dim=1))
        x = self.decoder["half_size"](resize_bilinear(x, math.ceil(self.image_size / 2)))
        return resize_bilinear(self.decoder["logit"](x), self.image_size)[:, 0], prototypes

    def apply_pcc_block(
        self, stage: int, feature_maps: list[Tensor], masks: Tensor, valid: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns one stage's PCC block output, (b, 80, h, w), and each feature map's projected prototype."""
        size_hw = feature_maps[0].shape[3:]
        masks, valid = resize_bilinear(masks, size_hw, antialias=True), resize_bilinear(valid, size_hw, antialias=True)
        areas = masks.sum((2, 3))[..., None]
        shot_counts = (areas > 0).sum(1)
        prototypes = []
        for x in feature_maps:
            averages = (x[:, 1:] * masks[:, :, None]).sum((3, 4)) / torch.where(areas > 0, areas, 1)
            prototypes.append(getattr(self, f"prototype_{stage}")(F.normalize(averages.sum(1) / shot_counts)))
        pixel_cues = torch.stack([self.compute_pixel_cue(stage, x, masks, valid) for x in feature_maps], dim=1)
        area_fraction = areas.sum(1) / shot_counts / size_hw.numel()
        class_cues = (area_fraction * prototypes[0])[..., None, None].expand(-1, -1, *size_hw)
        return torch.cat([getattr(self, f"cues_{stage}")(pixel_cues), class_cues], dim=1), prototypes

    def compute_pixel_cue(self, stage: int, feature_map: Tensor, masks: Tensor, valid: Tensor) -> Tensor:
        """Computes Eq. 1, (b, h, w), from a `feature_map` of shape (b, 1 + k, c, h, w) in which the query is first."""
        batch_size, head_dim = len(feature_map), feature_map.shape[2] // HEAD_COUNT
        tokens = feature_map.flatten(3).transpose(2, 3) + getattr(self, f"positions_{stage}")
        projections = getattr(self, f"attention_{stage}")
        q = projections["query"](tokens[:, 0]).reshape(batch_size, -1, HEAD_COUNT, head_dim).transpose(1, 2)
        k = projections["key"](tokens[:, 1:]).reshape(batch_size, -1, HEAD_COUNT, head_dim).transpose(1, 2)
        v = torch.stack([masks.flatten(1), valid.flatten(1)], dim=-1)[:, None]
        if self.fused:  # The fused kernel requires V to be as wide as K.
            v = F.pad(v, (0, head_dim - 2)).to(k.dtype).expand(-1, HEAD_COUNT, -1, -1)
            attended = F.scaled_dot_product_attention(q, k, v)
        else:
            attended = torch.softmax(q @ k.transpose(2, 3) / math.sqrt(head_dim), dim=-1) @ v
        return (attended[..., 0] / attended[..., 1]).mean(1).reshape(batch_size, *feature_map.shape[3:])


def compute_loss(
    logits: Tensor, prototypes: list[Tensor], target: Tensor, valid: Tensor, temperature: float = 0.5
) -> Tensor:
    """Computes the BCE over valid pixels plus the reverse prototype distillation loss (Eq. 9)."""
    pixel_losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    loss = ((pixel_losses * valid).sum((1, 2)) / valid.sum((1, 2))).mean()
    for i in range(1, len(prototypes)):
        teacher = F.softmax(prototypes[i].detach() / temperature, dim=1)
        student = F.log_softmax(prototypes[i - 1] / temperature, dim=1)
        loss = loss + F.kl_div(student, teacher, reduction="batchmean")
    return loss


def convert_flax_params(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Converts PCNet's Flax parameters, or their gradients, to a state dict of `TorchPCNet`."""
    state: dict[str, Tensor] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            state |= convert_flax_params(value, prefix + _RENAMED_PREFIXES.get(name, f"{name}."))
        else:
            array = np.asarray(value)
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            state[prefix + ("bias" if name == "bias" else "weight")] = torch.tensor(array.copy())
    return state
