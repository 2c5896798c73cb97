"""Images of coloured rectangles with their annotations, and models that really find them."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = {"red": (220, 40, 40), "green": (40, 220, 40), "blue": (40, 40, 220)}
NAMES = ["background", *COLOURS]
SIZE = 64


def write_scenes(folder, count, seed):
    """Writes `images/`, `masks/` and `objects.json`. Returns each image's mask and boxes."""
    random, scenes = np.random.default_rng(seed), {}
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": 10 * n, "name": name} for n, name in enumerate(COLOURS, 1)]
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        height, width = (int(side) for side in random.integers(90, 200, 2))
        mask, boxes = np.zeros((height, width), np.uint8), []
        for label in range(3):  # each in its own third of the width, up to the image's edges
            left, top = label * width // 3 + random.integers(5), random.integers(height // 2)
            box = [int(v) for v in (left, top, left + width // 4, top + height // 2)]
            mask[box[1] : box[3], box[0] : box[2]] = label + 1
            boxes.append(box)
            bbox = [*box[:2], box[2] - box[0], box[3] - box[1]]
            entry = {"image_id": 100 + index, "category_id": 10 * label + 10, "bbox": bbox}
            coco["annotations"].append(entry | {"id": len(coco["annotations"]) + 1})
        pixels = np.array([(128, 128, 128), *COLOURS.values()])[mask]
        pixels = (pixels + random.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := folder / "images" / f"scene{index}.png")
        Image.fromarray(mask).save(folder / "masks" / file.name)
        entry = {"id": 100 + index, "file_name": file.name, "height": height, "width": width}
        coco["images"].append(entry)
        scenes[file] = mask, np.array(boxes)
    (folder / "objects.json").write_text(json.dumps(coco))
    return scenes


class Segmenter(nn.Module):
    """Its logits are highest for the nearest colour. The middle layer is wide enough for INT8."""

    def __init__(self, stride=2):
        super().__init__()
        self.pool = nn.AvgPool2d(stride)
        self.up, self.mix = nn.Conv2d(3, 32, 1, bias=False), nn.Conv2d(32, 32, 1, bias=False)
        self.head = nn.Conv2d(32, 4, 1)
        colours = torch.tensor([(128.0,) * 3, *COLOURS.values()]) / 255
        centres = (colours - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        random = torch.Generator().manual_seed(0)
        half, turn = (
            torch.linalg.qr(torch.randn(n, m, generator=random))[0] for n, m in ((16, 3), (32, 32))
        )
        up = torch.cat([half, -half])  # relu(x) - relu(-x) is x
        with torch.no_grad():
            self.up.weight.copy_(up[..., None, None])
            self.mix.weight.copy_(turn[..., None, None])
            self.head.weight.copy_((2 * centres @ up.T @ turn.T)[..., None, None])
            self.head.bias.copy_(-centres.square().sum(1))

    def forward(self, x):
        return self.head(self.mix(self.up(self.pool(x)).relu()))


class Detector(nn.Module):
    """Finds each colour's box from the mean and spread of its pixels, in one of the layouts."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.segmenter = layout, Segmenter(stride=1)

    def forward(self, x):
        weights = (4 * self.segmenter(x)).softmax(1)[:, 1:]
        area, steps = weights.sum((2, 3)) + 1e-3, torch.arange(SIZE) + 0.5
        profiles = torch.stack([weights.sum(2), weights.sum(3)], 2) / area[..., None, None]
        centre = (profiles * steps).sum(-1)
        size = (12 * (profiles * (steps - centre[..., None]).square()).sum(-1) + 1).sqrt()
        logit = area.log()[..., None] - 3
        logits = torch.eye(3) * (logit + 8) - 8
        if self.layout == "queries":
            boxes = torch.cat([centre, size], -1) / SIZE
            return {"logits": torch.cat([logits, 0 * logit], -1), "pred_boxes": boxes}
        if self.layout == "grid":  # each object is found twice, for NMS to remove one
            rows = torch.cat([centre, size, logits.sigmoid()], -1)
            again = torch.cat([centre + 1, size, logits.sigmoid() / 2], -1)
            return torch.cat([again, rows, again * 0, again * 0], 1).transpose(1, 2)
        scores = logit[0, :, 0].sigmoid()
        kept = torch.nonzero(scores > 0.5)[:, 0]
        boxes = torch.cat([centre - size / 2, centre + size / 2], -1)[0]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": kept}
