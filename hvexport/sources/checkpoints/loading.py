"""Loads a checkpoint into a model strictly, since no parity check can detect a missed weight."""

import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn

from hvexport.runtime.errors import InputError
from hvexport.sources.checkpoints.reading import Checkpoint, unwrapped

_EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# Optimizer state beside bare weights, and the counters that the thop profiler leaves in a model.
_BOOKKEEPING = re.compile(r"^optim|\btotal_(ops|params)$")
_LISTED = 8


def load_checkpoint(model: nn.Module, checkpoint: Checkpoint, key: str | None = None) -> str:
    """Load the entry `key`, or else the one that fits, and say which weights were taken."""
    state = {name: t for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    # Integer buffers are indices and counters, which the constructor has already made.
    needed = {unwrapped(name) for name, tensor in state.items() if tensor.is_floating_point()}
    tensors, origin = select_entry(checkpoint, needed, key)
    if checkpoint.paddle:
        for layer, module in model.named_modules():
            name = unwrapped(f"{layer}.weight").lstrip(".")
            if isinstance(module, nn.Linear) and name in tensors and tensors[name].ndim == 2:
                tensors[name] = tensors[name].T
    # safetensors keeps only one name of a tensor that layers share.
    shared = {state[n].data_ptr(): tensors[unwrapped(n)] for n in state if unwrapped(n) in tensors}
    for name, tensor in state.items():
        if tensor.numel() and tensor.data_ptr() in shared:
            tensors.setdefault(unwrapped(name), shared[tensor.data_ptr()])
    _check_fit(model, state, needed, tensors, checkpoint)
    taken = {name: tensors[unwrapped(name)] for name in state if unwrapped(name) in tensors}
    model.load_state_dict(taken, strict=False)
    return f"{len(taken)} tensors from {origin}"


def select_entry(
    checkpoint: Checkpoint, needed: Collection[str], key: str | None
) -> tuple[dict[str, Tensor], str]:
    """The tensors of the entry `key`, or else of the one that fits, and a note on which that is."""
    found = {unwrapped(name): tensor for name, tensor in checkpoint.tensors.items()}
    entries = _fitting_entries(found, needed)
    entry = _choose(entries, key, checkpoint)
    others = tuple(other for other in entries if not entry.startswith(other))
    tensors = {
        name.removeprefix(entry): tensor
        for name, tensor in found.items()
        if name.startswith(entry) and not name.startswith(others)
    }
    note = checkpoint.path.name
    if entry:
        note += f", entry {entry[:-1]!r}"
    if alternatives := [other[:-1] for other in entries if other != entry]:
        note += f" (--weights-key takes another: {', '.join(map(repr, alternatives))})"
    return tensors, note


def _fitting_entries(found: Collection[str], needed: Collection[str]) -> list[str]:
    """The prefixes (`""`, `"state_dict.net."`) that hold the most of the model's tensors."""
    votes = Counter(
        name[:start]
        for name in found
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in needed
    )
    best = max(votes.values(), default=0)
    return [prefix for prefix, count in votes.items() if count == best] or [""]


def _choose(entries: list[str], key: str | None, checkpoint: Checkpoint) -> str:
    choices = ", ".join(repr(entry[:-1]) for entry in entries)
    if key is not None:
        entry = f"{unwrapped(key)}." if key else ""
        matches = [entry] if entry in entries else [e for e in entries if e.startswith(entry)]
        if len(matches) != 1:
            raise InputError(f"--weights-key {key!r}: {checkpoint.path} has {choices}")
        return matches[0]
    # Averaged weights are the ones that training recipes evaluate and publish.
    preferred = [entry for entry in entries if _EMA.search(entry)] or entries
    if len(preferred) > 1:
        raise InputError(
            f"{checkpoint.path} holds several sets of weights ({choices}): "
            "choose one with --weights-key"
        )
    return preferred[0]


def _check_fit(
    model: nn.Module,
    state: dict[str, Tensor],
    needed: set[str],
    tensors: dict[str, Tensor],
    checkpoint: Checkpoint,
) -> None:
    shapes = {unwrapped(name): tuple(tensor.shape) for name, tensor in state.items()}
    known = shapes.keys() | {unwrapped(name) for name, _ in model.named_buffers()}
    faults = {
        "missing": [name for name in shapes if name in needed and name not in tensors],
        "misshapen": [
            f"{name} (file {tuple(tensors[name].shape)}, model {shape})"
            for name, shape in shapes.items()
            if name in tensors and tuple(tensors[name].shape) != shape
            if name in needed or tensors[name].numel() > 1
        ],
        "not floating-point": [
            name
            for name in shapes
            if name in needed and name in tensors and not tensors[name].is_floating_point()
        ],
        "unexpected": [
            name
            for name, tensor in tensors.items()
            if name not in known and tensor.is_floating_point() and tensor.ndim > 0
            if not _BOOKKEEPING.search(name)
        ],
    }
    if listed := [
        f"{len(names)} {kind}: {list_some(names)}" for kind, names in faults.items() if names
    ]:
        raise InputError(
            f"{checkpoint.path} does not fit this model; check the model's name and --arg. "
            f"Tensors {'; '.join(listed)}"
        )


def check_finite(model: nn.Module) -> None:
    """Refuses NaN anywhere, and infinity in weights and running statistics. Masks may hold it."""
    learned = {name for name, _ in model.named_parameters()}
    broken = [
        name
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and not torch.isfinite(tensor.sum())
        if tensor.isnan().any()
        or ((name in learned or "running_" in name) and tensor.isinf().any())
    ]
    if broken:
        raise InputError(
            f"the weights hold NaN or infinity in {list_some(broken)}: use a checkpoint from "
            "before training diverged, or one that did not overflow FP16"
        )


def list_some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
