"""A small hybrid model that can tell colours apart, and photos of them."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = {"blue": (60, 60, 200), "green": (60, 200, 60), "red": (200, 60, 60)}
SIZE = 32


class Hybrid(nn.Module):
    def __init__(self, width=32, gain=1.0):
        super().__init__()
        self.gain = gain
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.down = nn.Conv2d(16, width, 3, 2, 1)
        self.local = nn.Sequential(nn.Conv2d(width, width, 5, 1, 2, groups=width), nn.SiLU())
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Linear(width, len(COLOURS))

    def forward(self, x):
        x = self.local(self.down(self.stem(x))).permute(0, 2, 3, 1) * self.gain
        _, height, width, channels = x.shape
        x = x.reshape(-1, height // 4, 4, width // 4, 4, channels).transpose(2, 3)
        x = x.reshape(-1, 16, channels)
        q, k, v = self.qkv(self.norm(x)).reshape(-1, 16, 3, 2, channels // 2).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-2, -1) * 0.25).softmax(-1) @ v
        x = self.mlp(x + mixed.transpose(1, 2).reshape(-1, 16, channels))
        return self.head(x.reshape(-1, height * width, channels).mean(1))


def pixels(colour, random):
    blobs = random.normal(colour, 35, (8, 8, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blobs).resize((40, 40))


@cache
def _weights(gain):
    torch.manual_seed(0)
    model, random = Hybrid(gain=gain).eval(), np.random.default_rng(0)
    images = [pixels(colour, random).resize((SIZE, SIZE)) for colour in [*COLOURS.values()] * 4]
    batch = (torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), torch.arange(12) % 3).backward()
        optimizer.step()
    return model.state_dict()


def trained(gain=1.0):
    model = Hybrid(gain=gain).eval()
    model.load_state_dict(_weights(gain))
    return model


def write_images(folder, each, seed):
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels(colour, random).save(folder / name / f"{index}.png")
    return folder
