"""From each kind of model name to an `nn.Module` with its weights and its own settings."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvexport.capture.source_factory import call_factory
from hvexport.capture.source_timm import imagenet_names, timm_model, timm_preprocessing
from hvexport.options import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.images import Preprocessing
from hvexport.zoo.base import ReferenceModel
from hvexport.zoo.catalog import find_entry
from hvexport.zoo.checkpoint import read_checkpoint
from hvexport.zoo.create import reference_model
from hvexport.zoo.loading import load_checkpoint
from hvexport.zoo.untrained import seed_weights

_UNTRAINED = "untrained, seeded weights"


@dataclass
class Loaded:
    """`prepare` finishes the weights, given a way to run the module on its example input."""

    name: str
    module: nn.Module
    note: str
    trained: bool = True
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    labels: tuple[str, ...] | None = None
    size_hint: str = "Give the size that it takes with --size, or its inputs with --input"
    prepare: Callable[[Callable[[], object]], None] | None = None

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.module, ReferenceModel) or hasattr(self.module, "pretrained_cfg")


def load_module(model: str | Path | nn.Module, options: ModelOptions, cleanup: ExitStack) -> Loaded:
    if isinstance(model, nn.Module):
        if options.args:
            raise InputError("args are for a model given by name: this module is already made")
        loaded = _own(type(model).__name__, model, options, cleanup)
    elif not isinstance(model, str | Path):
        raise InputError(f"the model must be a name or an nn.Module, not {type(model).__name__}")
    elif (name := str(model)).startswith("timm:"):
        loaded = _timm(name, options)
    elif ":" in name or name.endswith(".py"):
        loaded = _own(Path(name).name, call_factory(name, options, cleanup), options, cleanup)
    else:
        loaded = _reference(name, options)
    if isinstance(loaded.module, ReferenceModel) and options.size:
        loaded.module.check_size(*options.size)
    return loaded


def _reference(name: str, options: ModelOptions) -> Loaded:
    if Path(name).suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".pdparams"):
        raise InputError(f"{name} holds weights only: name the model, and give this to --weights")
    entry = find_entry(name)
    module, note = reference_model(entry, options)
    size = options.size or (entry.size, entry.size)
    module.check_size(*size)
    return Loaded(
        name,
        module,
        note or _UNTRAINED,
        trained=note is not None,
        preprocessing=Preprocessing(size),
        labels=imagenet_names(1000) if options.pretrained else None,
    )


def _timm(name: str, options: ModelOptions) -> Loaded:
    module, note, labels = timm_model(name.removeprefix("timm:"), options)
    loaded = Loaded(name, module, note or _UNTRAINED, trained=note is not None, labels=labels)
    loaded.preprocessing = timm_preprocessing(module)
    loaded.size_hint = "Its own size is {}x{}; others may need a multiple of its stride".format(
        *loaded.preprocessing.size
    )
    if note is None:
        loaded.prepare = partial(seed_weights, module)
    return loaded


def _own(name: str, module: nn.Module, options: ModelOptions, cleanup: ExitStack) -> Loaded:
    if options.pretrained or options.features:
        flag = "--pretrained" if options.pretrained else "--features"
        raise InputError(f"{flag} is for reference and timm models, and {name} is neither")
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        with torch.no_grad():  # a copy, since its tensors live in C++ and cannot be lent
            module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    else:
        cleanup.enter_context(_borrowed(module))
    loaded = Loaded(name, module, "the module's own weights")
    if hasattr(module, "pretrained_cfg"):
        loaded.preprocessing = timm_preprocessing(module)
    elif isinstance(module, ReferenceModel):
        side = -(-224 // module.size_multiple) * module.size_multiple
        loaded.preprocessing = Preprocessing((side, side))
    if options.weights:
        loaded.note = load_checkpoint(module, read_checkpoint(options.weights), options.weights_key)
    elif options.untrained:
        loaded.trained, loaded.note = False, "the module's own weights, taken as untrained"
    return loaded


@contextmanager
def _borrowed(module: nn.Module) -> Iterator[None]:
    """Lend `module` in eval mode with FP32 copies of its tensors on the CPU, then put all back.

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
