"""Compiles small graphs to native code, for each instruction set that this CPU can stand in for."""

import os
import platform
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hvexport.graph.layers import layers
from hvexport.kernels.compiler import compile_model
from hvexport.kernels.emit.instruction_sets import INSTRUCTION_SETS
from hvexport.quantize.plan import Integers, RoundedLayer
from hvexport.quantize.ranges import Range
from hvexport.quantize.rounding import round_weights
from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.native.backend import _FLAGS, require_instruction_set
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.machine import this_machine
from hvexport.targets.passes.qdq import insert_qdq

linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="native needs Linux")
BY_NAME = {isa.name: isa for isa in INSTRUCTION_SETS}


def runnable(name):
    """The instruction set itself, or else its schedule with this CPU's plain instructions."""
    isa, here = BY_NAME[name], BY_NAME[require_instruction_set()]
    if name == here.name or _FLAGS[name] in this_machine().instruction_sets:
        return isa

    def dot(sums, steps):
        for activations, weights in steps:
            wide = activations.convert("sext" if isa.signed_activations else "zext", "i32")
            products = wide * weights.convert("sext", "i32")
            sums = sum((products.shuffle(range(n, products.lanes, 4)) for n in range(4)), sums)
        return sums

    return replace(
        isa, name=here.name, architecture=here.architecture, features=here.features, dot=dot
    )


def sessions(model, name=None, threads=(1,)):
    isa = runnable(name or require_instruction_set())
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_model(model.clone(), [isa], Path(folder, "model"))
        files = [ModelFile(role, path) for path, role in compiled.items()]
        with mock.patch.dict(os.environ, HVEXPORT_INSTRUCTION_SET=isa.name):
            return [open_session("native", files, threads=count) for count in threads]


def quantized(model):
    """A copy with Q/DQ around each layer but depthwise ones, for inputs from -3 to 4."""
    copy, integers = model.clone(), {}
    for layer in layers(copy.graph):
        if layer.groups == 1 or layer.weight.shape[1] > 1:
            values, steps = round_weights(
                layer.weight, layer.groups, None, 0, paired=True, in_fours=True
            )
            rounded = RoundedLayer(values.astype(np.int8), steps, layer.bias)
            layer.update(rounded.weight, layer.bias)
            integers[layer.key] = Integers(Range(-3.0, 4.0), None, rounded)
    insert_qdq(copy, integers, signed=False)
    return copy
