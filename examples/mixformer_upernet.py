"""A MixFormer under a UPerNet-style decoder (Xiao et al., ECCV 2018, arXiv 1807.10221)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hvexport


def conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def resized(x: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=False)


class UPerNet(nn.Module):
    """`backbone` returns NCHW feature maps with these `channels`, from fine to coarse."""

    def __init__(self, backbone: nn.Module, channels: list[int], classes: int, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), conv(channels[-1], width, 1))
            for size in (1, 2, 3, 6)
        )
        self.bottleneck = conv(channels[-1] + len(self.pools) * width, width, 3)
        self.laterals = nn.ModuleList(conv(inputs, width, 1) for inputs in channels[:-1])
        self.smoothers = nn.ModuleList(conv(width, width, 3) for _ in channels[:-1])
        self.fuse = conv(len(channels) * width, width, 3)
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Logits of (batch, classes, height, width)."""
        *features, last = self.backbone(image)
        pooled = [resized(pool(last), last) for pool in self.pools]
        x = self.bottleneck(torch.cat([last, *pooled], 1))
        levels = [x]
        for n in reversed(range(len(features))):
            x = self.laterals[n](features[n]) + resized(x, features[n])
            levels.insert(0, self.smoothers[n](x))
        fused = self.fuse(torch.cat([resized(level, x) for level in levels], 1))
        return resized(self.classifier(fused), image)


def upernet(
    backbone: str = "mixformer-b1", classes: int = 21, width: int = 128, **backbone_args: Any
) -> UPerNet:
    features = hvexport.create_model(backbone, features=True, **backbone_args)
    with torch.no_grad():
        channels = [x.shape[1] for x in features(torch.zeros(1, 3, 224, 224))]
    return UPerNet(features, channels, classes, width)
