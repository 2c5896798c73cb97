"""Read a safetensors, PyTorch or PaddlePaddle checkpoint into one flat table of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hvexport.runtime.errors import InputError
from hvexport.sources.checkpoints import unpickle

# The names that DataParallel, EMA helpers and torch.compile give to the module that they wrap.
_WRAPPERS = ("module", "_orig_mod")
_PADDLE_NAMES = {"_mean": "running_mean", "_variance": "running_var"}
# A file from before PyTorch 1.6 starts with a pickle of this number.
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    """Every tensor in a file, under its dotted path there, such as `model_ema.head.weight`.

    In a Paddle checkpoint, Linear weights are still (in, out): only a model can tell which
    tensors those are.
    """

    path: Path
    tensors: dict[str, torch.Tensor]
    paddle: bool

    def classes(self, classifier_name: str) -> int | None:
        """How many outputs the layer of this name has, if the checkpoint holds it."""
        for name, tensor in self.tensors.items():
            if f".{unwrapped(name)}".endswith(f".{classifier_name}.weight") and tensor.ndim > 1:
                return tensor.shape[1 if self.paddle and tensor.ndim == 2 else 0]
        return None


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"there is no checkpoint file at {path}")
    try:
        tensors = dict(_flatten(_read(path), "", set()))
    except InputError:
        raise
    except unpickle.HostilePickle as error:
        raise InputError(
            f"{path} is refused: its pickle would run code ({error}). Nothing was run; "
            "get the weights from a source that you trust"
        ) from error
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror or error}") from error
    except Exception as error:  # Damaged bytes can make these readers raise nearly anything.
        raise InputError(
            f"{path} is truncated, damaged or not a checkpoint (safetensors, PyTorch or "
            ".pdparams): download or save it again"
        ) from error
    if not tensors:
        raise InputError(
            f"{path} holds no state dict. A whole pickled model is not loaded, since that runs "
            "its code: save `model.state_dict()` instead"
        )
    leaves = {name.rpartition(".")[2] for name in tensors}
    paddle = "_variance" in leaves or (path.suffix == ".pdparams" and "running_var" not in leaves)
    if paddle:
        tensors = {_from_paddle(name): tensor for name, tensor in tensors.items()}
    return Checkpoint(path, tensors, paddle)


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(32)
        file.seek(0)
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if head.startswith(b"PK"):
            # torch.load would hand a TorchScript archive to torch.jit.load, which runs its code.
            if "constants.pkl" in torch.PyTorchFileReader(str(path)).get_all_records():
                raise InputError(
                    f"{path} is a TorchScript program, not a checkpoint: "
                    "save `model.state_dict()` instead"
                )
        elif _LEGACY_MAGIC not in head:
            return unpickle.load(file)
        # Our unpickler is as safe as `weights_only`, which refuses most training checkpoints.
        return torch.load(file, map_location="cpu", pickle_module=unpickle, weights_only=False)


def _flatten(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.Tensor):
        yield path, node
    elif isinstance(node, unpickle.Record) and (array := node.as_array()) is not None:
        yield path, torch.from_numpy(array)
    elif isinstance(node, dict | list | tuple) and id(node) not in seen:
        seen.add(id(node))
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _flatten(child, f"{path}.{key}" if path else str(key), seen)


def _from_paddle(name: str) -> str:
    layer, dot, leaf = name.rpartition(".")
    return layer + dot + _PADDLE_NAMES.get(leaf, leaf)
