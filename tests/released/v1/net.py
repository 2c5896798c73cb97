"""The model behind the released files. It has no random weights, so it is the same everywhere."""

import torch
from torch import nn


def make(classes=3):
    layers = [nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.GELU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))
    for number, weight in enumerate(model.parameters()):
        steps = (torch.arange(weight.numel()) ** 2 + 7 * number) % 61
        weight.data = ((steps - 30) / 128).reshape(weight.shape)
    return model
