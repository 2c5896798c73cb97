"""The user's own `nn.Module`, which is changed for the export and restored afterwards."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.checkpoints.loading import load_checkpoint
from hvexport.sources.checkpoints.reading import read_checkpoint
from hvexport.sources.loaded import Loaded
from hvexport.sources.timm import timm_preprocessing
from hvexport.zoo.base import ReferenceModel


def load_instance(
    name: str, module: nn.Module, options: ModelOptions, cleanup: ExitStack
) -> Loaded:
    if options.pretrained or options.features:
        flag = "--pretrained" if options.pretrained else "--features"
        raise InputError(f"{flag} is for hf:, reference and timm models, and not for {name}")
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        with torch.no_grad():  # copied, since its tensors live in C++ and cannot be swapped
            module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    else:
        cleanup.enter_context(_borrowed(module))
    loaded = Loaded(name, module, "the module's own weights")
    if hasattr(module, "pretrained_cfg"):
        loaded.preprocessing = timm_preprocessing(module)
    elif isinstance(module, ReferenceModel):
        side = -(-224 // module.size_multiple) * module.size_multiple
        loaded.preprocessing = Preprocessing((side, side))
    elif _normalises_its_input(module):
        loaded.preprocessing = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3)
    if options.weights:
        loaded.note = load_checkpoint(module, read_checkpoint(options.weights), options.weights_key)
    elif options.untrained:
        loaded.trained, loaded.note = False, "the module's own weights, taken as untrained"
    return loaded


def _normalises_its_input(module: nn.Module) -> bool:
    """torchvision's detectors take pixels from 0 to 1, and have a `transform` for the rest."""
    transform = getattr(module, "transform", None)
    return isinstance(transform, nn.Module) and hasattr(transform, "image_mean")


@contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """Puts `module` in eval mode with FP32 CPU copies of its tensors, and restores it on exit.

    A deep copy would not do: hooks and closures in it would still refer to the original.
    """
    saved = [(part, dict(vars(part))) for part in module.modules()]
    copies: dict[int, torch.Tensor] = {}

    def working_copy(tensor: Any) -> Any:
        if tensor is None or nn.parameter.is_lazy(tensor):
            return tensor
        if tensor.is_meta:
            raise InputError("the module is on the meta device, so it has no weights to export")
        if id(tensor) not in copies:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            data = tensor.detach().to("cpu", dtype, copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
        return copies[id(tensor)]

    try:
        for part, attributes in saved:
            for table in ("_parameters", "_buffers"):
                vars(part)[table] = {k: working_copy(v) for k, v in attributes[table].items()}
            vars(part)["_modules"] = copy.copy(attributes["_modules"])
        module.eval()
        yield
    finally:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)
