"""Telling which kind of MODEL a name is."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.sources.factory import call_factory
from hvexport.sources.hf.loading import load_hf, needs_dynamic_size
from hvexport.sources.hf.repository import PREFIX as HF_PREFIX
from hvexport.sources.loaded import Loaded
from hvexport.sources.module import load_instance
from hvexport.sources.reference import load_reference
from hvexport.sources.timm import load_timm
from hvexport.zoo.base import ReferenceModel


def with_implied_options(model: str | Path | nn.Module, options: ModelOptions) -> ModelOptions:
    """Resizing by the shorter side implies `--dynamic-size`."""
    is_hf = isinstance(model, str | Path) and str(model).startswith(HF_PREFIX)
    if options.crop_mode == "shorter" or (is_hf and needs_dynamic_size(str(model), options)):
        return replace(options, dynamic_size=True)
    return options


def load_module(model: str | Path | nn.Module, options: ModelOptions, cleanup: ExitStack) -> Loaded:
    if isinstance(model, nn.Module):
        if options.args:
            raise InputError("args are for a model given by name: this module is already made")
        loaded = load_instance(type(model).__name__, model, options, cleanup)
    elif not isinstance(model, str | Path):
        raise InputError(f"the model must be a name or an nn.Module, not {type(model).__name__}")
    elif (name := str(model)).startswith("timm:"):
        loaded = load_timm(name, options)
    elif name.startswith(HF_PREFIX):
        loaded = load_hf(name, options)
    elif ":" in name or name.endswith(".py"):
        loaded = load_instance(
            Path(name).name, call_factory(name, options, cleanup), options, cleanup
        )
    else:
        loaded = load_reference(name, options)
    if isinstance(loaded.module, ReferenceModel) and options.size:
        loaded.module.check_size(*options.size)
    return loaded
