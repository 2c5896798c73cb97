"""Small graphs from ONNX text, and checks that a rewrite keeps what they compute."""

import zlib

import numpy as np
import onnx
import onnx_ir as ir

from hvexport.graph.files import file_bytes
from hvexport.graph.layers import name_layers
from hvexport.graph.shapes import infer_shapes
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error


def random(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def graph(text, **constants):
    """A tuple stands for random weights of that shape, and a list for int64 values."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    for name, value in constants.items():
        array = random(name, value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(proto.graph.node):
        node.name = f"block{index}/{node.op_type}_{index}"
    model = ir.from_proto(proto)
    infer_shapes(model)
    name_layers(model.graph)
    return model


def inputs(model, batch=3):
    return {
        value.name: random(value.name, [n if isinstance(n, int) else batch for n in value.shape])
        for value in model.graph.inputs
    }


def run(model, feeds, target="onnxruntime", settings=None):
    if settings is None and target == "onnxruntime":
        settings = {"graph_optimization_level": "ORT_DISABLE_ALL"}
    return open_session(target, file_bytes(model), threads=1, settings=settings).run(feeds)


def ops(model, reshapes=False):
    return [node.op_type for node in model.graph if reshapes or node.op_type != "Reshape"]


def assert_same(before, after, target="onnxruntime", settings=None, batch=3):
    feeds = inputs(before, batch)
    expected, got = run(before, feeds), run(after, feeds, target, settings)
    assert list(got) == list(expected)
    for name in expected:
        assert relative_error(got[name], expected[name]) < 2e-5


def rewritten(model, *rewrites):
    """A copy after `rewrites`, which has been checked to compute the same."""
    copy = model.clone()
    for rewrite in rewrites:
        rewrite(copy)
        infer_shapes(copy)
    assert_same(model, copy)
    return copy


def assert_left_alone(model, rewrite):
    assert rewrite(model.clone()) == 0


def outputs_of(model):
    return [value.name for value in model.graph.outputs]
