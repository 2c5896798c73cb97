"""The reference models' names and settings. Imports no torch, so that listing them is instant."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from hvexport.runtime.errors import InputError


@dataclass(frozen=True)
class Entry:
    """`parameters` is for 1000 classes; `published_top1` is the authors' accuracy on ImageNet."""

    name: str
    family: str
    size: int
    parameters: int
    config: dict[str, Any]
    published_top1: float | None = None
    url: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class Namesake:
    """Another architecture that was published under a family's name."""

    tensor: str
    """The end of a tensor's name in its checkpoints, which none of the family's has."""
    explanation: str


_THEIR_CODE = "give the authors' code as the model, as in TransCNN.py:TransCNN_Small"
NAMESAKES = {
    "TransCNN": Namesake(
        "attn.grid_norm.weight",
        "it is a checkpoint of HAT-Net's authors. Their TransCNN-Small (26.5 M parameters) is not "
        "our transcnn-small (13.9 M), which is Kunhong Yu's architecture. For their HAT-Net, name "
        f"a hat-net model, and for their TransCNN, {_THEIR_CODE}",
    ),
    "HAT-Net": Namesake(
        "ds2.residual.weight",
        f"it holds the authors' earlier TransCNN, which is another architecture: {_THEIR_CODE}",
    ),
}


def _mixformer(
    variant: int, width: int, depths: tuple[int, ...], heads: int, parameters: int, top1: float
) -> Entry:
    config = {"width": width, "depths": depths, "heads": tuple(heads << i for i in range(4))}
    url = (
        "https://paddle-imagenet-models-name.bj.bcebos.com/dygraph/"
        f"MixFormer_B{variant}_pretrained.pdparams"
    )
    published = None if variant in (0, 5) else url
    return Entry(f"mixformer-b{variant}", "MixFormer", 224, parameters, config, top1, published)


def _transcnn(variant: str, parameters: int, **config: Any) -> Entry:
    return Entry(f"transcnn-{variant}", "TransCNN", 256, parameters, config)


def _hat_net(variant: str, parameters: int, top1: float, **config: Any) -> Entry:
    url = f"https://github.com/yun-liu/HAT-Net/releases/download/v2.0/HAT-Net_{variant.title()}.pth"
    return Entry(f"hat-net-{variant}", "HAT-Net", 224, parameters, config, top1, url)


CATALOG = {
    entry.name: entry
    for entry in (
        _mixformer(0, 24, (1, 2, 6, 6), 3, 5_098_767, 76.5),
        _mixformer(1, 32, (1, 2, 6, 6), 2, 7_887_877, 78.9),
        _mixformer(2, 32, (2, 2, 8, 8), 2, 9_894_848, 80.0),
        _mixformer(3, 48, (2, 2, 8, 6), 3, 16_747_808, 81.7),
        _mixformer(4, 64, (2, 2, 8, 8), 4, 34_797_572, 83.0),
        _mixformer(5, 96, (1, 2, 8, 6), 6, 61_692_403, 83.5),
        _mixformer(6, 96, (2, 4, 16, 12), 6, 119_505_054, 83.8),
        _transcnn("small", 13_913_224, depths=(2, 2, 2, 2), expansions=(4, 4, 6, 5)),
        _transcnn("base", 25_944_840, depths=(3, 4, 8, 3), expansions=(4, 4, 6, 6)),
        _hat_net(
            "tiny", 12_655_912, 79.8, depths=(2, 2, 6, 3), widths=(48, 96, 240, 384), head_size=48
        ),
        _hat_net("small", 25_747_784, 82.6, depths=(2, 3, 8, 3)),
        _hat_net("medium", 42_942_472, 84.0, depths=(3, 6, 18, 3), kernels=(5, 3, 5, 3)),
        _hat_net("large", 63_132_488, 84.2, depths=(3, 8, 27, 3), widths=(64, 128, 320, 640)),
    )
}


def find_entry(name: str) -> Entry:
    if name in CATALOG:
        return CATALOG[name]
    close = get_close_matches(name.lower().replace("_", "-"), CATALOG, n=1)
    hint = f"did you mean {close[0]}? " if close else ""
    raise InputError(
        f"unknown model {name!r}: {hint}Give a name from `hvexport list`, timm:NAME, hf:NAME, "
        "FILE.py:FACTORY, package.module:FACTORY or FILE.onnx"
    )
