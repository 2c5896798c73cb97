"""A MixFormer and a feature pyramid under torchvision's FCOS (Tian et al., ICCV 2019)."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

import hvexport


class Pyramid(nn.Module):
    """Five levels, at strides from 8 to 128, from the backbone's last three stages."""

    def __init__(self, backbone: nn.Module, width: int) -> None:
        super().__init__()
        self.body = backbone
        with torch.no_grad():
            channels = [x.shape[1] for x in self.body(torch.zeros(1, 3, 224, 224))[1:]]
        self.fpn = FeaturePyramidNetwork(channels, width, LastLevelP6P7(width, width))
        self.out_channels = width

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        stages = OrderedDict((str(n), x) for n, x in enumerate(self.body(image)[1:]))
        levels: dict[str, Tensor] = self.fpn(stages)
        return levels


class DenseFCOS(FCOS):
    """The same weights, with a box and its class scores for every position, and so fixed shapes."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = list(self.backbone(self.transform.normalize(images)).values())
        head = self.head(levels)
        anchors = self.anchor_generator(ImageList(images, [images.shape[2:]]), levels)[0]
        return {
            "boxes": self.box_coder.decode(head["bbox_regression"], anchors),
            "scores": (head["cls_logits"].sigmoid() * head["bbox_ctrness"].sigmoid()).sqrt(),
        }


def fcos(
    backbone: str = "mixformer-b1",
    classes: int = 91,
    width: int = 128,
    size: int = 320,
    nms: bool = True,
    score_threshold: float = 0.2,
    **backbone_args: Any,
) -> FCOS:
    """It takes pixels from 0 to 1, and normalises them itself. `size` must be the input's."""
    return (FCOS if nms else DenseFCOS)(
        Pyramid(hvexport.create_model(backbone, features=True, **backbone_args), width),
        classes,
        min_size=size,
        max_size=size,
        score_thresh=score_threshold,
    )
