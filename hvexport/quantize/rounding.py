"""Rounds weights to 8 bits so that their errors cancel on real inputs.

Weights are rounded one input at a time. Those not yet rounded are adjusted to compensate for each
error, so that the layer's output changes least (Frantar et al., GPTQ, 2023). The equivalent form
used here needs no matrix inverse (Chee et al., QuIP, 2023).

AVX2 without VNNI multiplies unsigned activations by signed weights and adds neighbouring products
in 16 bits, which can saturate. With `paired`, the weights of input channels 2i and 2i + 1 never sum
to more than 128 in magnitude, so no activations can overflow. That costs about a third of a bit of
precision, whereas 7-bit weights cost a whole bit.

With `in_fours`, the same bound holds for channels 8i + (0, 1, 4, 5) and 8i + (2, 3, 6, 7). That
costs about half a bit more, and lets a kernel add two steps' products before it widens them.
"""

import numpy as np
import torch

from hvexport.runtime.tensor_spec import Array

PAIR_LIMIT = 128
_BLOCK = 64
_DAMPING = 0.01


def round_weights(
    weight: Array,
    groups: int,
    covariance: torch.Tensor | None,
    rows: int,
    paired: bool,
    in_fours: bool = False,
) -> tuple[Array, Array]:
    """Returns integer values shaped like `weight`, and the scale of each output channel.

    `covariance` is the covariance of each group's input patches, measured on `rows` patches.
    """
    outputs, channels = weight.shape[:2]
    taps = weight[0, 0].size
    paired = paired and channels > 1  # depthwise kernels widen before they add
    in_fours = in_fours and paired and channels % 8 == 0
    # An odd channel count shifts the pairs at each kernel position, so any two weights may pair up.
    limit = PAIR_LIMIT // 2 if paired and channels % 2 and taps > 1 else 127
    peaks = np.abs(weight).reshape(outputs, -1).max(axis=1) / limit
    if paired:
        peaks = np.maximum(peaks, largest_pair_sums(weight) / PAIR_LIMIT)
    if in_fours:
        peaks = np.maximum(peaks, largest_sums_of_four(weight) / PAIR_LIMIT)
    steps = np.where(peaks > 0, peaks, 1).astype(np.float32)
    # (inputs, groups, outputs of a group), so that each step of the loop reads whole rows
    scaled = (weight.reshape(outputs, -1) / steps[:, None]).reshape(groups, -1, channels * taps)
    width = scaled.shape[2]
    order, compensation = np.arange(width), None
    if covariance is not None:
        ranked = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
        order = ranked.numpy()
        compensation = _compensation_matrix(covariance, ranked, rows)
    others = np.arange(channels)[:, None] ^ ([1, 4, 5] if in_fours else [1])
    partners = others.repeat(taps, 0) * taps + np.tile(np.arange(taps), channels)[:, None]
    exact = np.ascontiguousarray(scaled.transpose(0, 2, 1)[:, order])
    pending = exact.copy()
    quantized = np.zeros((groups, width + taps, pending.shape[2]), np.float32)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        errors = np.zeros_like(pending[:, start:stop])
        for index in range(start, stop):
            wanted = pending[:, index]
            if compensation is not None and index > start:
                wanted = (
                    wanted
                    + (compensation[:, None, start:index, index] @ errors[:, : index - start])[:, 0]
                )
            value = np.minimum(np.maximum(np.rint(wanted), -limit), limit)
            if paired:
                other = quantized[:, partners[order[index]]]
                below, above = np.minimum(other, 0).sum(1), np.maximum(other, 0).sum(1)
                value = np.minimum(np.maximum(value, -PAIR_LIMIT - below), PAIR_LIMIT - above)
            quantized[:, order[index]] = value
            errors[:, index - start] = exact[:, index] - value
        if compensation is not None and stop < width:
            later = torch.from_numpy(compensation[:, start:stop, stop:]).mT
            torch.from_numpy(pending[:, stop:]).baddbmm_(later, torch.from_numpy(errors))
    return quantized[:, :width].transpose(0, 2, 1).reshape(weight.shape), steps


def largest_pair_sums(weight: Array) -> Array:
    """For each output, the largest magnitude of a sum over input channels 2i and 2i + 1."""
    even = weight.shape[1] // 2 * 2
    sums = weight[:, 0:even:2] + weight[:, 1:even:2]
    largest: Array = np.abs(sums).reshape(len(weight), -1).max(axis=1, initial=0)
    return largest


def largest_sums_of_four(weight: Array) -> Array:
    """For each output, the largest magnitude that any part of a group of four can sum to."""
    groups = weight.reshape(len(weight), -1, 2, 2, 2, weight[0, 0].size)
    sums = [np.maximum(signed, 0).sum((2, 4)) for signed in (groups, -groups)]
    largest: Array = np.maximum(*sums).max((1, 2, 3))
    return largest


def _compensation_matrix(covariance: torch.Tensor, order: torch.Tensor, rows: int) -> Array:
    """Entry (i, j): the share of the i-th input's error that the later j-th one makes up for."""
    backwards = order.flip(0)
    covariance = covariance.index_select(1, backwards).index_select(2, backwards)
    variances = covariance.diagonal(dim1=1, dim2=2)
    # Few rows for many inputs give spurious correlations, so add more damping.
    shrinkage = variances.clamp(min=0) * (covariance.shape[1] / rows)
    variances += shrinkage + _DAMPING * variances.mean(1, keepdim=True) + 1e-20
    lower, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        lower[failed != 0] = torch.eye(covariance.shape[1])
    upper = lower.flip(1, 2)
    compensation: Array = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).contiguous().numpy()
    return compensation
