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
    most_images: tuple[int, int] | None = None
    """To calibrate and to validate on, where fewer than all will do."""

    def model_options(self, data: Path) -> dict:
        checkpoint = data / "weights" / f"{self.model}-flowers.safetensors"
        return self.options | ({"weights": checkpoint} if self.images == "flowers" else {})

    def folders(self, data: Path) -> dict:
        folder = data / "data" / self.images
        val = "annotations/instances_val.json" if self.images == "coco" else "val"
        return {"calibration": folder / "calibration", "val": folder / val}

    def limited_folders(self, data: Path, scratch: Path) -> dict:
        if self.most_images is None:
            return self.folders(data)
        counts = zip(self.folders(data).items(), self.most_images, strict=True)
        return {name: _subset(path, most, scratch / name) for (name, path), most in counts}


def _subset(folder: Path, most: int, copy: Path) -> Path:
    """Copies evenly spaced images, so that every class keeps its share."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in {files[number * len(files) // most] for number in range(most)}:
        (path := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        file.copy(path)
    return copy


def _trained(model: str, images: str, threads: int = 2, **options: object) -> Case:
    return Case(model, images, options, threads, most_images=(100, 100))


def _untrained(model: str) -> Case:
    """Only the error of its outputs can be checked, and a few images show that."""
    return Case(model, options={"untrained": True}, most_images=(20, 20))


HEADLINE = {
    "mixformer-b1": Case("mixformer-b1", "flowers"),
    "transcnn-small": Case("transcnn-small", "flowers"),
    "hat-net-tiny": Case("hat-net-tiny", "flowers"),
    "swin-t": Case("timm:swin_tiny_patch4_window7_224.ms_in1k"),
    "efficientnet-b0": Case("timm:efficientnet_b0.ra_in1k"),
    "convnext-t": Case("timm:convnext_tiny.fb_in1k"),
}
WIDER = {
    "mixformer-b1-batch-8": _trained("mixformer-b1", "flowers", batch=8),
    "mixformer-b1-dynamic": _trained("mixformer-b1", "flowers", batch="dynamic"),
    "mixformer-b1-1-thread": _trained("mixformer-b1", "flowers", threads=1),
    "mixformer-b1-384x512": _trained("mixformer-b1", "flowers", size="384x512"),
    "mixformer-b4": _untrained("mixformer-b4"),
    "deit-t": _trained("timm:deit_tiny_patch16_224.fb_in1k", "imagenet"),
    "tiny-vit-5m": _untrained("timm:tiny_vit_5m_224"),
    "maxvit-pico": _untrained("timm:maxvit_rmlp_pico_rw_256"),
    "swin-v2-t": _untrained("torchvision.models:swin_v2_t"),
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
