"""TransCNN (Liu et al., 2021, arXiv 2106.03180v2), following Kunhong Yu's PyTorch version.

Hierarchical attention: attend in small grids, pool, attend again, then upsample and add.
Module names are those of that version's checkpoints.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvexport.zoo.base import ReferenceModel, attend

WIDTHS = (64, 64, 128, 256)
ATTENTION_WIDTHS = (64, 128, 256, 512)
KERNELS = (5, 3, 5, 3)
GRIDS = ((4, 4, 2), (4, 4, 2), (4, 2, 2), (2, 2, 2))


def _conv_norm(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    return conv, nn.BatchNorm2d(outputs)


class GridAttention(nn.Module):
    def __init__(self, dim: int, inner: int, heads: int, grid: int) -> None:
        super().__init__()
        self.heads, self.inner, self.grid = heads, inner, grid
        self.query, self.key, self.value = (nn.Sequential(nn.Linear(dim, inner)) for _ in range(3))
        self.LN = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) to (B, H, W, E), attending on (B, heads, rows, columns, G*G, head size)."""
        _, height, width, channels = x.shape
        grid, heads, head_size = self.grid, self.heads, self.inner // self.heads
        rows, columns = height // grid, width // grid
        x = x.reshape(-1, rows, grid, columns, grid, channels).permute(0, 1, 3, 2, 4, 5)
        x = self.LN(x.reshape(-1, rows, columns, grid**2, channels))
        query, key, value = (
            part(x).reshape(-1, rows, columns, grid**2, heads, head_size).permute(0, 4, 1, 2, 3, 5)
            for part in (self.query, self.key, self.value)
        )
        x = attend(query, key, value).reshape(-1, heads, rows, columns, grid, grid, head_size)
        return x.permute(0, 2, 4, 3, 5, 1, 6).reshape(-1, height, width, self.inner)


class HierarchicalAttention(nn.Module):
    """H-MHSA. As in the original, level 2 reuses `mlp0`, and `mlp2` is stored but never run."""

    def __init__(self, dim: int, inner: int, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids = grids
        bound = math.sqrt(3 / inner)
        self.W_p0, self.W_p1, self.W_p2 = (
            nn.Parameter(torch.empty(1, 1, 1, inner, dim).uniform_(-bound, bound)) for _ in grids
        )
        self.mhsa0, self.mhsa1, self.mhsa2 = (
            GridAttention(dim, inner, 2**level, grid) for level, grid in enumerate(grids)
        )
        self.mlp0, self.mlp1, self.mlp2 = (
            nn.Sequential(nn.Linear(dim, 5 * dim), nn.GELU(), nn.Linear(5 * dim, dim), nn.GELU())
            for _ in grids
        )

    def forward(self, x: Tensor) -> Tensor:
        first, second, _ = self.grids
        fine = _level(x, self.mhsa0, self.W_p0, self.mlp0)
        middle = _level(_pool(fine, first), self.mhsa1, self.W_p1, self.mlp1)
        coarse = _level(_pool(middle, second), self.mhsa2, self.W_p2, self.mlp0)
        return fine + _upsample(middle, first) + _upsample(coarse, first * second)


def _level(x: Tensor, attention: nn.Module, projection: Tensor, mlp: nn.Module) -> Tensor:
    attended = attention(x.permute(0, 2, 3, 1)).unsqueeze(3) @ projection
    x = attended.squeeze(3).permute(0, 3, 1, 2) + x
    out: Tensor = x + mlp(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return out


def _pool(x: Tensor, factor: int) -> Tensor:
    return functional.max_pool2d(x, factor) + functional.avg_pool2d(x, factor)


def _upsample(x: Tensor, factor: int) -> Tensor:
    return functional.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=True)


class InvertedResidual(nn.Module):
    def __init__(self, dim: int, hidden: int, kernel: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_conv_norm(dim, hidden),
            nn.SiLU(),
            *_conv_norm(hidden, hidden, kernel, groups=hidden),
            nn.SiLU(),
            *_conv_norm(hidden, dim),
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.layers(x)
        return out


class TwoBranchDownsample(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch1 = nn.Sequential(*_conv_norm(inputs, outputs, 3, 2))
        self.branch2 = nn.Sequential(nn.MaxPool2d(3, 2, 1), *_conv_norm(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.branch1(x) + self.branch2(x))


class TransCNN(ReferenceModel):
    classifier_name = "cls.0"

    def __init__(
        self,
        depths: Sequence[int],
        expansions: Sequence[int],
        grids: Sequence[Sequence[int]] = GRIDS,
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        if [len(sides) for sides in grids] != [3] * 4 or min(map(min, grids)) < 1:
            raise ValueError(f"grids needs three positive sides for each stage, as in {GRIDS}")
        self.size_multiple = math.lcm(*((4 << i) * math.prod(grids[i]) for i in range(4)))
        self.conv = nn.Sequential(
            OrderedDict(
                layer1=nn.Sequential(*_conv_norm(3, 16, 3, 2), nn.ReLU()),
                layer2=nn.Sequential(*_conv_norm(16, 64, 3, 2), nn.ReLU()),
            )
        )
        self.stages = nn.ModuleList()
        for i, (dim, inner) in enumerate(zip(WIDTHS, ATTENTION_WIDTHS, strict=True)):
            stage = nn.ModuleList(
                nn.Sequential(
                    OrderedDict(
                        hmhsa=HierarchicalAttention(dim, inner, grids[i]),
                        irb=InvertedResidual(dim, dim * expansions[i], KERNELS[i]),
                    )
                )
                for _ in range(depths[i])
            )
            self.stages.append(nn.Sequential(*stage, TwoBranchDownsample(dim, inner)))
        self.cls = nn.Sequential(nn.Linear(ATTENTION_WIDTHS[-1], num_classes))

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        x = self.conv(x)
        feature_maps = []
        for stage in self.stages:
            *blocks, downsample = stage.children()
            for block in blocks:
                x = block(x)
            feature_maps.append(x)
            x = downsample(x)
        if self.features_only:
            return feature_maps
        logits: Tensor = self.cls(functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits
