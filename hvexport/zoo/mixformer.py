"""MixFormer (Chen et al., CVPR 2022, arXiv 2204.02557).

Window attention and a depthwise convolution run side by side, and each gates the other.
Module names are those of the authors' checkpoints.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvexport.zoo.base import ReferenceModel, attend

WINDOW = 7


def tokens_to_map(x: Tensor, height: int, width: int) -> Tensor:
    """(B, H*W, C) to (B, C, H, W)."""
    return x.transpose(1, 2).reshape(-1, x.shape[2], height, width)


def nhwc_to_windows(x: Tensor) -> Tensor:
    """(B, H, W, C) to (B * windows, 49, C)."""
    _, height, width, channels = x.shape
    x = x.reshape(-1, height // WINDOW, WINDOW, width // WINDOW, WINDOW, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, WINDOW**2, channels)


def windows_to_nhwc(x: Tensor, height: int, width: int) -> Tensor:
    channels = x.shape[2]
    x = x.reshape(-1, height // WINDOW, width // WINDOW, WINDOW, WINDOW, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, height, width, channels)


def nchw_to_windows(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B * windows, 49, C)."""
    _, channels, height, width = x.shape
    x = x.reshape(-1, channels, height // WINDOW, WINDOW, width // WINDOW, WINDOW)
    return x.permute(0, 2, 4, 3, 5, 1).reshape(-1, WINDOW**2, channels)


def windows_to_nchw(x: Tensor, height: int, width: int) -> Tensor:
    channels = x.shape[2]
    x = x.reshape(-1, height // WINDOW, width // WINDOW, WINDOW, WINDOW, channels)
    return x.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)


def _relative_positions() -> Tensor:
    """(49, 49): the row of the bias table for each query and key."""
    token = torch.arange(WINDOW**2)
    dy, dx = (at[:, None] - at + WINDOW - 1 for at in (token // WINDOW, token % WINDOW))
    return dy * (2 * WINDOW - 1) + dx


def _gate(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, hidden, 1),
        nn.BatchNorm2d(hidden),
        nn.GELU(),
        nn.Conv2d(hidden, outputs, 1),
    )


class MixingAttention(nn.Module):
    relative_position_index: Tensor

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        half = dim // 2
        self.heads, self.head_size = heads, half // heads
        table = torch.empty((2 * WINDOW - 1) ** 2, heads).uniform_(-1, 1)
        self.relative_position_bias_table = nn.Parameter(table)
        self.register_buffer("relative_position_index", _relative_positions(), persistent=False)
        self.proj_attn = nn.Linear(dim, half)
        self.proj_attn_norm = nn.LayerNorm(half)
        self.proj_cnn = nn.Linear(dim, dim)
        self.proj_cnn_norm = nn.LayerNorm(dim)
        self.dwconv3x3 = nn.Sequential(
            nn.Conv2d(dim, dim, 3, padding=1, groups=dim), nn.BatchNorm2d(dim), nn.GELU()
        )
        self.channel_interaction = _gate(dim, dim // 8, half)
        self.projection = nn.Conv2d(dim, half, 1)
        self.conv_norm = nn.BatchNorm2d(half)
        self.qkv = nn.Linear(half, 3 * half)
        self.spatial_interaction = _gate(half, dim // 16, 1)
        self.attn_norm = nn.LayerNorm(half)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """Mix the windows (B * windows, 49, C) of a padded `height` x `width` feature map."""
        heads, head_size, tokens = self.heads, self.head_size, WINDOW**2
        attn = self.proj_attn_norm(self.proj_attn(x))
        conv = windows_to_nchw(self.proj_cnn_norm(self.proj_cnn(x)), height, width)
        conv = self.dwconv3x3(conv)
        channel_gate = self.channel_interaction(functional.adaptive_avg_pool2d(conv, 1)).sigmoid()
        conv = self.projection(conv)

        qkv = self.qkv(attn).reshape(-1, tokens, 3, heads, head_size).permute(2, 0, 3, 1, 4)
        windows = (height // WINDOW) * (width // WINDOW)
        value = qkv[2].reshape(-1, windows, heads, tokens, head_size)
        value = value * channel_gate.reshape(-1, 1, heads, 1, head_size)
        bias = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1)
        attn = attend(qkv[0], qkv[1], value.reshape(-1, heads, tokens, head_size), bias[None])
        attn = attn.transpose(1, 2).reshape(-1, tokens, heads * head_size)

        spatial_gate = self.spatial_interaction(windows_to_nchw(attn, height, width)).sigmoid()
        conv = nchw_to_windows(self.conv_norm(spatial_gate * conv))
        mixed: Tensor = self.proj(torch.cat([self.attn_norm(attn), conv], -1))
        return mixed


class MixingBlock(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.attn = MixingAttention(dim, heads)
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(dim, 4 * dim), act=nn.GELU(), fc2=nn.Linear(4 * dim, dim))
        )

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """(B, H*W, C) in and out. Padded positions take part in the mix, unmasked."""
        channels = x.shape[2]
        padded_height, padded_width = (
            (side + WINDOW - 1) // WINDOW * WINDOW for side in (height, width)
        )
        mixed = self.norm1(x).reshape(-1, height, width, channels)
        mixed = functional.pad(mixed, (0, 0, 0, padded_width - width, 0, padded_height - height))
        mixed = self.attn(nhwc_to_windows(mixed), padded_height, padded_width)
        mixed = windows_to_nhwc(mixed, padded_height, padded_width)[:, :height, :width]
        x = x + mixed.reshape(-1, height * width, channels)
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


class Stem(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        half = dim // 2
        self.stem = nn.Sequential()
        for inputs, stride in ((3, 2), (half, 1), (half, 1)):
            self.stem += nn.Sequential(
                nn.Conv2d(inputs, half, 3, stride, 1), nn.BatchNorm2d(half), nn.GELU()
            )
        self.proj = nn.Conv2d(half, dim, 2, 2)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        """(B, 3, H, W) to (B, H/4 * W/4, C)."""
        tokens: Tensor = self.norm(self.proj(self.stem(x)).flatten(2).transpose(1, 2))
        return tokens


class Stage(nn.Module):
    def __init__(self, dim: int, depth: int, heads: int, last: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(MixingBlock(dim, heads) for _ in range(depth))
        self.downsample = None
        if not last:
            self.downsample = nn.Sequential(
                OrderedDict(norm=nn.BatchNorm2d(dim), reduction=nn.Conv2d(dim, 2 * dim, 2, 2))
            )

    def forward(self, x: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        """The stage's NCHW feature map, and the tokens for the next stage."""
        for block in self.blocks:
            x = block(x, height, width)
        features = tokens_to_map(x, height, width)
        if self.downsample is not None:
            x = self.downsample(features).flatten(2).transpose(1, 2)
        return features, x


class MixFormer(ReferenceModel):
    classifier_name = "head"
    size_multiple = 32

    def __init__(
        self, width: int, depths: Sequence[int], heads: Sequence[int], num_classes: int = 1000
    ) -> None:
        super().__init__()
        self.patch_embed = Stem(width)
        self.layers = nn.ModuleList(
            Stage(width << i, depths[i], heads[i], last=i == 3) for i in range(4)
        )
        self.norm = nn.LayerNorm(8 * width)
        self.last_proj = nn.Linear(8 * width, 1280)
        self.head = nn.Linear(1280, num_classes)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        height, width = x.shape[2] // 4, x.shape[3] // 4
        x = self.patch_embed(x)
        feature_maps = []
        for stage in self.layers:
            features, x = stage(x, height, width)
            feature_maps.append(features)
            height, width = height // 2, width // 2
        if self.features_only:
            return feature_maps
        logits: Tensor = self.head(functional.gelu(self.last_proj(self.norm(x))).mean(1))
        return logits
