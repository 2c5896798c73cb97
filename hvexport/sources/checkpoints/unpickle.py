"""A pickle reader that imports and runs nothing that the file names.

Tensors, arrays and plain containers are rebuilt. Any other object (an `argparse.Namespace`, a
configuration class, a scheduler) becomes an inert record, so the weights beside it still load.
The module has the `Unpickler` and `load` that `torch.load` asks of a `pickle_module`.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

# Nothing is ever run, but a file that names these is an attack, and the user should be told.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "shutil", "runpy", "socket"}
_HOSTILE_BUILTINS = {"eval", "exec", "open", "__import__"}

_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *args: _view(*args[:4]),
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _, args, __: rebuild(*args),
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
}


class HostilePickle(pickle.UnpicklingError):
    """The file asks to call something that no checkpoint needs."""


class Record(dict[Any, Any]):
    """A placeholder for an object of class `origin`, which keeps its arguments and state."""

    origin = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any, **_: Any) -> None:
        self.args = args

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> Record:
        return Record(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, _: Any) -> None:
        """The items of a list-like object are dropped."""

    def as_array(self) -> np.ndarray | None:
        """The numeric NumPy array that this record describes, if it is one."""
        if self.origin.endswith("core.multiarray._reconstruct"):
            _, shape, dtype, fortran, data = self.state
            order = "F" if fortran else "C"
        elif self.origin.endswith("core.numeric._frombuffer"):
            data, dtype, shape, order = self.args
        else:
            return None
        code, byte_order = dtype.args[0], dtype.state[1]
        if code[0] not in "fiub":
            return None
        flat = np.frombuffer(data, byte_order + code).astype(code)
        return flat.reshape(shape, order="F" if order == "F" else "C")


def _view(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        builtin = module in ("builtins", "__builtin__", "io", "_io")
        if module in _HOSTILE_MODULES or (builtin and name in _HOSTILE_BUILTINS):
            raise HostilePickle(f"{module}.{name}")
        if rebuild := _REBUILDERS.get((module, name)):
            # A fresh function each time, because a pickle can set attributes on what it gets.
            return lambda *args: rebuild(*args)
        return type("Record", (Record,), {"origin": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
