"""The models that the benchmarks use, and where their weights and images lie in a data folder.

DATA/weights/NAME-flowers.safetensors      reference models trained on five kinds of flower
DATA/data/flowers/{calibration,val}        images for those
DATA/data/imagenet/{calibration,val}       images for pretrained models
DATA/data/coco/{calibration,val}           images for detectors and segmenters
DATA/data/coco/annotations/instances_val.json
"""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Case:
    model: str
    images: str = "imagenet"
    options: dict = field(default_factory=dict)
    threads: int = 2

    def model_options(self, data: Path) -> dict:
        checkpoint = data / "weights" / f"{self.model}-flowers.safetensors"
        return self.options | ({"weights": checkpoint} if self.images == "flowers" else {})

    def folders(self, data: Path) -> dict:
        folder = data / "data" / self.images
        val = "annotations/instances_val.json" if self.images == "coco" else "val"
        return {"calibration": folder / "calibration", "val": folder / val}


HEADLINE = {
    "mixformer-b1": Case("mixformer-b1", "flowers"),
    "transcnn-small": Case("transcnn-small", "flowers"),
    "hat-net-tiny": Case("hat-net-tiny", "flowers"),
    "swin-t": Case("timm:swin_tiny_patch4_window7_224.ms_in1k"),
    "efficientnet-b0": Case("timm:efficientnet_b0.ra_in1k"),
    "convnext-t": Case("timm:convnext_tiny.fb_in1k"),
}
UNTRAINED = {"untrained": True}
WIDER = {
    "mixformer-b1-batch-8": Case("mixformer-b1", "flowers", {"batch": 8}),
    "mixformer-b1-dynamic": Case("mixformer-b1", "flowers", {"batch": "dynamic"}),
    "mixformer-b1-1-thread": Case("mixformer-b1", "flowers", threads=1),
    "mixformer-b1-384x512": Case("mixformer-b1", "flowers", {"size": "384x512"}),
    "mixformer-b4": Case("mixformer-b4", options=UNTRAINED),
    "deit-t": Case("timm:deit_tiny_patch16_224.fb_in1k"),
    "tiny-vit-5m": Case("timm:tiny_vit_5m_224", options=UNTRAINED),
    "maxvit-pico": Case("timm:maxvit_rmlp_pico_rw_256", options=UNTRAINED),
    "swin-v2-t": Case("torchvision.models:swin_v2_t", options=UNTRAINED),
}
EXAMPLES = Path(__file__).parents[1] / "examples"
DENSE = {
    "mixformer-fcos": Case(str(EXAMPLES / "mixformer_fcos.toml"), "coco"),
    "segmenter": Case(str(EXAMPLES / "swin_segmenter.toml"), "coco"),  # train it first
    "detr": Case("hf:facebook/detr-resnet-50", "coco"),
    "detr-480x640": Case("hf:facebook/detr-resnet-50", "coco", {"size": "480x640"}),
}
GROUPS = {"wider": WIDER, "dense": DENSE}
CASES = HEADLINE | WIDER | DENSE


def markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
