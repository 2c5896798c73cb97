"""Seeded synthetic images, for when a model's weights or real inputs are not available."""

from collections.abc import Sequence

import numpy as np


def synthetic_images(shape: Sequence[int], seed: int = 0) -> np.ndarray:
    """Seeded (N, C, H, W) substitutes for normalised images: patches at several scales, plus noise.

    White noise alone averages out, and every sample would give the same prediction.
    """
    batch, channels, height, width = shape
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    random = np.random.RandomState(seed)
    images = random.uniform(-0.5, 0.5, shape).astype(np.float32)
    for cells in (1, 3, 11, 37):
        patches = random.uniform(-1, 1, (batch, channels, cells, cells))
        patches *= random.uniform(0.3, 1.2, (batch, 1, 1, 1))
        rows, columns = (np.arange(side) * cells // side for side in (height, width))
        images += patches.astype(np.float32)[:, :, rows][:, :, :, columns]
    return images
