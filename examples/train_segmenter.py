"""Trains the decoder of `swin_segmenter.py` on the masks of a COCO JSON, over a frozen backbone.

Class 0 is the background, and the categories follow in the order of their ids.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from safetensors.torch import save_file
from swin_segmenter import Decoder, Segmenter
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import normalize, to_tensor

SIZE, MASK_SIZE, BATCH = 224, 56, 8
DEFAULT_OUTPUT = Path(__file__).with_name("segmenter.safetensors")  # where the recipe looks


def read_image(path: Path) -> Tensor:
    with Image.open(path) as image:
        squashed = image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    pixels: Tensor = normalize(to_tensor(squashed), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    return pixels


def read_mask(coco: COCO, image_id: int) -> Tensor:
    """Small objects are painted last, so that they stay visible."""
    classes = {category: n for n, category in enumerate(sorted(coco.cats), 1)}
    mask = np.zeros((coco.imgs[image_id]["height"], coco.imgs[image_id]["width"]), np.int32)
    for annotation in sorted(coco.imgToAnns[image_id], key=lambda own: -own["area"]):
        if annotation.get("segmentation"):
            mask[coco.annToMask(annotation) > 0] = classes[annotation["category_id"]]
    small = Image.fromarray(mask).resize((MASK_SIZE, MASK_SIZE), Image.Resampling.NEAREST)
    return torch.tensor(np.array(small), dtype=torch.int64)


def train(decoder: Decoder, features: list[Tensor], masks: Tensor, epochs: int) -> None:
    pixels = torch.bincount(masks.ravel(), minlength=decoder.head[-1].out_channels)
    class_weights = pixels.clamp(min=100) ** -0.25  # mIoU counts a rare class as much as any other
    optimizer = torch.optim.AdamW(decoder.parameters(), weight_decay=0.05)
    steps = epochs * -(-len(masks) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    decoder.train()
    for epoch in range(epochs):
        losses = []
        for chosen in torch.randperm(len(masks)).split(BATCH):
            logits = decoder([stage[chosen] for stage in features])
            logits = functional.interpolate(logits, MASK_SIZE, mode="bilinear")
            loss = functional.cross_entropy(logits, masks[chosen], class_weights)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1} of {epochs}: loss {np.mean(losses):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of images")
    parser.add_argument("annotations", type=Path, help="their COCO JSON")
    parser.add_argument("-o", "--output", type=Path, default=DEFAULT_OUTPUT)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    coco = COCO(args.annotations)
    paths = {key: args.images / image["file_name"] for key, image in coco.imgs.items()}
    paths = {key: path for key, path in paths.items() if path.is_file()}
    if not paths:
        parser.error(f"{args.images} holds none of the images that {args.annotations} lists")
    torch.manual_seed(0)
    model = Segmenter(len(coco.cats) + 1, pretrained=True).eval()
    with torch.no_grad():  # the backbone is frozen, so each image goes through it only once
        stages = [model.backbone(read_image(path)[None]) for path in paths.values()]
    features = [torch.cat(stage) for stage in zip(*stages, strict=True)]
    masks = torch.stack([read_mask(coco, key) for key in paths])
    train(model.decoder, features, masks, args.epochs)
    save_file(model.state_dict(), args.output)
    print(f"wrote {args.output}: {len(coco.cats) + 1} classes, from {len(paths)} images")


if __name__ == "__main__":
    main()
