"""Creates the model with its weights. transformers fills gaps at random, which is refused here."""

import inspect
import pickle
from typing import Any

import torch
from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.sources.checkpoints.loading import list_some, select_entry
from hvexport.sources.checkpoints.reading import read_checkpoint
from hvexport.sources.hf.repository import Repository
from hvexport.sources.loaded import UNTRAINED
from hvexport.sources.untrained import seeded


def create(repository: Repository, options: ModelOptions) -> tuple[Any, str]:
    """The model in FP32 and eval mode, and a note on where its weights came from."""
    if options.untrained:
        with seeded():
            return repository.model_class(repository.config).float().eval(), UNTRAINED
    if options.weights is None:
        model, report = _load(repository, repository.location, **repository.hub_arguments)
        origin, note = repository.name, "the repository's weights"
    else:
        checkpoint = read_checkpoint(options.weights)
        tensors, taken = select_entry(checkpoint, _tensor_names(repository), options.weights_key)
        model, report = _load(repository, None, state_dict=tensors)
        origin, note = str(options.weights), f"{len(tensors)} tensors from {taken}"
    if misshapen := sorted(report["mismatched_keys"]):
        shapes = [f"{n} (file {tuple(a)}, model {tuple(b)})" for n, a, b in misshapen]
        raise InputError(
            f"the weights of {origin} do not fit the configuration: {list_some(shapes)}. Give the "
            "fields that they were trained with, such as --arg num_labels=N, or give --untrained"
        )
    notes = [note, *_settle_missing(model, sorted(report["missing_keys"]), origin)]
    unused = sorted(name for name in report["unexpected_keys"] if "num_batches_tracked" not in name)
    if unused and not options.features:
        notes.append(f"the model does not use {list_some(unused)}")
    return model, "; ".join(notes)


def _load(repository: Repository, location: str | None, **keywords: Any) -> tuple[Any, Any]:
    try:
        with seeded():
            model, report = repository.model_class.from_pretrained(
                location,
                config=repository.config,
                dtype=torch.float32,
                weights_only=True,
                trust_remote_code=False,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that they are reported, and not only logged
                output_loading_info=True,
                **keywords,
            )
    except pickle.UnpicklingError as error:
        raise InputError(
            f"the weights of {repository.name} are refused: their pickle is damaged, or holds more "
            "than tensors and could run code. Nothing was run; save them as safetensors"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot load the weights of {repository.name}: {str(error).splitlines()[0]} "
            "Without them, give --weights or --untrained"
        ) from error
    return model, report


def _tensor_names(repository: Repository) -> set[str]:
    """Both the modules' names and those in saved files, which keep transformers 4's names."""
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        model = repository.model_class(repository.config)
    return {*model.state_dict(), *revert_weight_conversion(model, model.state_dict())}


def _settle_missing(model: Any, names: list[str], origin: str) -> list[str]:
    """Refuses missing weights, except in three cases where nothing random reaches an output.

    1. A mask token is read only in pretraining.
    2. A bare backbone's optional pooler is removed.
    3. The norms that a backbone class adds to each stage start with no scale and no shift.
    """
    state, notes = model.state_dict(), []
    missing = [n for n in names if state[n].is_floating_point() and not n.endswith("mask_token")]
    if (pooler := [n for n in missing if n.startswith("pooler.")]) and _pooler_is_optional(model):
        model.pooler = None
        missing = [name for name in missing if name not in pooler]
        notes.append("the pooler is left out, since it has no weights")
    if norms := [name for name in missing if _is_new_stage_norm(model, name)]:
        missing = [name for name in missing if name not in norms]
        notes.append("the feature maps are normalised with no learned scale or shift")
    if missing:
        raise InputError(
            f"{origin} lacks {len(missing)} tensors of {type(model).__name__}, which would be "
            f"random: {list_some(missing)}. Give complete weights with --weights, or --untrained"
        )
    return notes


def _pooler_is_optional(model: nn.Module) -> bool:
    return "add_pooling_layer" in inspect.signature(type(model)).parameters


def _is_new_stage_norm(model: nn.Module, name: str) -> bool:
    return name.startswith("hidden_states_norms.") and isinstance(
        model.get_submodule(name.rpartition(".")[0]), nn.LayerNorm
    )
