"""Seeded weights with which every layer affects the output.

Training initialisations hide export faults: zeroed norms and tiny layer scales switch whole blocks
off, and activations fade or explode with depth. These weights keep each layer's output near 1.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_Weighted = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


@contextmanager
def seeded() -> Iterator[None]:
    """Make torch's random numbers repeatable, and leave the caller's stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@torch.no_grad()
def seed_weights(model: nn.Module, run: Callable[[], object]) -> None:
    """Overwrites the weights of `model`, which is in eval mode. `run` calls it on one example."""
    # In eval mode BatchNorm corrects nothing, so a deep stack of SiLUs and gates with no other norm
    # explodes on a brighter image. Larger shifts and gentler gates hold it steady.
    damped = not any(isinstance(m, nn.LayerNorm | nn.GroupNorm) for m in model.modules())
    with seeded():
        for module in model.modules():
            _draw(module, shift=0.8 if damped and isinstance(module, _BatchNorm) else 0.1)
    scaled: set[nn.Module] = set()

    def rescale(layer: Any, _: Any, output: Tensor) -> Tensor:
        size = float(output.square().mean().sqrt())
        if layer in scaled or not 0 < size < math.inf:
            return output
        scaled.add(layer)
        if damped and output.shape[2:] == (1, 1):
            size *= 5
        elif isinstance(layer, nn.Linear):
            # Never scale up: padded windows make the output look small, and sharper attention
            # magnifies rounding errors.
            size = max(size, 1)
        # Coarse steps, so that another CPU's rounding still gives the very same weights.
        factor: float = 2 ** (-round(2 * math.log2(size)) / 2)
        for parameter in layer.parameters(recurse=False):
            parameter.mul_(factor)
        return output * factor

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _Weighted):
                hooks.enter_context(module.register_forward_hook(rescale))
        run()


def _draw(module: nn.Module, shift: float) -> None:
    # Uniform draws only: torch's normal draws differ between instruction sets.
    for name, parameter in module.named_parameters(recurse=False):
        if name == "bias":
            parameter.uniform_(-shift, shift)
        elif name == "weight" and isinstance(module, _Weighted):
            bound = math.sqrt(3 / parameter[0].numel())
            parameter.uniform_(-bound, bound)
            if parameter.shape[1] >= 8:
                # Rows that sum to zero drop the offset that activations add, which would
                # otherwise pile up and drown the input.
                axes = tuple(range(1, parameter.ndim))
                parameter.sub_(parameter.mean(axes, keepdim=True, dtype=torch.float64).float())
        elif name == "weight" and parameter.ndim == 1:
            parameter.uniform_(0.7, 1.3)
        elif (parameter.abs() < 1e-3).all():
            parameter.uniform_(0.1, 0.5)
    if isinstance(module, _BatchNorm) and module.running_var is not None:
        module.get_buffer("running_mean").uniform_(-0.1, 0.1)
        module.running_var.uniform_(0.7, 1.3)
