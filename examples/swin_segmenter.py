"""A light decoder over a Swin-T. `train_segmenter.py` makes its weights."""

import timm
from torch import Tensor, nn
from torch.nn import functional

BACKBONE = "swin_tiny_patch4_window7_224.ms_in1k"


class Decoder(nn.Module):
    """Sums every stage's features at the second stage's size, and classifies each position."""

    def __init__(self, channels: list[int], classes: int, width: int = 128) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width))
            for inputs in channels
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        """Four channels-last feature maps to logits of (batch, classes, height / 8, width / 8)."""
        maps = [x.permute(0, 3, 1, 2) for x in features]
        maps[0] = functional.avg_pool2d(maps[0], 2)
        first, second, *coarse = (layer(x) for layer, x in zip(self.laterals, maps, strict=True))
        total = first + second
        for x in coarse:
            total = total + functional.interpolate(x, total.shape[2:], mode="bilinear")
        logits: Tensor = self.head(total)
        return logits


class Segmenter(nn.Module):
    def __init__(self, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.backbone = timm.create_model(BACKBONE, pretrained=pretrained, features_only=True)
        self.decoder = Decoder(self.backbone.feature_info.channels(), classes)

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.decoder(self.backbone(image))
        return logits


def segmenter(classes: int = 81) -> Segmenter:
    """It downloads nothing, since the trained file holds the backbone's weights too."""
    return Segmenter(classes, pretrained=False)
