"""Running a compiled model through its C interface."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvexport import __version__
from hvexport.runtime.backends.native.files import read_description
from hvexport.runtime.backends.session import Kernel, Session, SessionError
from hvexport.runtime.machine import usable_cores
from hvexport.runtime.tensor_spec import Array


class NativeSession(Session):
    def __init__(self, library: ctypes.CDLL, weights: Path, threads: int | None) -> None:
        self._library, self._model = library, ctypes.c_void_p()
        threads = threads or usable_cores()
        self._check(
            library.hvexport_create(os.fsencode(weights), threads, ctypes.byref(self._model))
        )
        # At exit, a daemon thread could still be running the model.
        weakref.finalize(self, library.hvexport_destroy, self._model).atexit = False
        description = read_description(weights)
        self._inputs, self._outputs = description["inputs"], description["outputs"]
        self._operators = description["operators"]
        self.input_names = [port["name"] for port in self._inputs]
        self.output_names = [port["name"] for port in self._outputs]
        device = f"CPU {library.hvexport_instruction_set().decode()}"
        self.facts = {"version": __version__, "device": device, "threads": threads}

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._call(self._library.hvexport_run, inputs)

    def profile(self, feeds: Mapping[str, Array], runs: int = 10) -> list[Kernel]:
        inputs, seconds = (
            [feeds[name] for name in self.input_names],
            np.zeros((runs, len(self._operators))),
        )
        for row in seconds:
            self._call(self._library.hvexport_profile, inputs, row.ctypes.data, len(row))
        return [
            Kernel(
                f"{op['module']}/{op['type']}_{n}", op["type"], op["precision"], 1e3 * float(time)
            )
            for n, (op, time) in enumerate(zip(self._operators, np.median(seconds, 0), strict=True))
        ]

    def _call(self, function: Any, inputs: Sequence[Array], *more: int) -> list[Array]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        samples = next(
            (len(x) // port["shape"][0] for port, x in pairs if port["batched"] and x.ndim), 1
        )
        for port, x in pairs:  # the library would read past a smaller array
            if x.shape != _shape(port, samples) or x.dtype != port["dtype"]:
                raise SessionError(
                    f"input {port['name']} must be {port['dtype']} {list(_shape(port, samples))}, "
                    f"not {x.dtype} {list(x.shape)}"
                )
        dense = list(map(np.ascontiguousarray, inputs))
        outputs = [np.empty(_shape(port, samples), port["dtype"]) for port in self._outputs]
        self._check(function(self._model, _pointers(dense), _pointers(outputs), samples, *more))
        return outputs

    def _check(self, status: int) -> None:
        if status:
            message = self._library.hvexport_message(status).decode()
            raise SessionError(f"the native model cannot run: {message}")


def _shape(port: Mapping[str, Any], samples: int) -> tuple[int, ...]:
    shape = port["shape"]
    return (shape[0] * samples, *shape[1:]) if port["batched"] else tuple(shape)


def _pointers(arrays: Sequence[Array]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
