"""Walks an ONNX graph, and hands each node to the function that matches it."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    attribute,
    attributes,
    constant,
    module_of,
    operand,
    operands,
    producer,
    sole_consumer,
)
from hvexport.graph.ops import ACTIVATIONS
from hvexport.graph.shapes import dims, infer_shapes, one_sample
from hvexport.kernels.match import movement, products, reductions
from hvexport.kernels.match.attention import AttentionPattern, attention, find_attention
from hvexport.kernels.match.builder import Builder, Ids, UnsupportedError, is_ids, run_width
from hvexport.kernels.match.elementwise import apply
from hvexport.kernels.match.formulas import formula
from hvexport.kernels.match.ports import (
    INDEX_TYPES,
    INPUT_TYPES,
    MOST_ELEMENTS,
    can_be_input,
    is_batched,
    is_index,
)
from hvexport.kernels.match.resampling import resampling_weights
from hvexport.kernels.program import Elementwise, Load, Port, Program, Rows
from hvexport.runtime.tensor_spec import Array

_EXACT_INDICES = 1 << 24  # a float holds every whole number up to this
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")


def match(model: ir.Model) -> Program:
    """A dynamic batch is matched for one sample. An `UnsupportedError` names the node."""
    infer_shapes(model)
    return _Matcher(model).run()


def uncovered_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """The nodes that have no kernel, each with the reason. A runtime must compute these."""
    infer_shapes(model)
    return _Matcher(model).find_uncovered()


class _Matcher:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.builder = model, Builder()
        self.values: dict[ir.Value, Array] = {}
        self.apply = partial(apply, self.builder)
        self.order = {node: position for position, node in enumerate(model.graph)}
        self.attentions: dict[ir.Node, AttentionPattern] = {}
        self.absorbed: set[ir.Node] = set()
        """The nodes inside an attention."""
        self.biases: set[ir.Node] = set()
        """The Adds that the product before them has taken."""

    def run(self) -> Program:
        graph, program = self.model.graph, self.builder.program
        program.inputs = list(map(self._input, graph.inputs))
        for node in graph:
            if reason := self._try_visit(node):
                raise UnsupportedError(reason)
        program.outputs = list(map(self._output, graph.outputs))
        return program

    def find_uncovered(self) -> dict[ir.Node, str]:
        """Goes on after a node that has no kernel, as though its results were inputs."""
        uncovered = {}
        for value in filter(can_be_input, self.model.graph.inputs):
            self._input(value)
        for node in self.model.graph:
            if reason := self._try_visit(node):
                uncovered[node] = reason
                for value in filter(can_be_input, node.outputs):
                    self._input(value)
        return uncovered

    def _input(self, value: ir.Value) -> Port:
        if value.dtype not in INPUT_TYPES:
            raise UnsupportedError(f"the input {value.name} is {value.dtype}")
        shape, program = self._shape(value), self.builder.program
        tensor = program.new_tensor(prod(shape[:-1]), prod(shape[-1:]), INPUT_TYPES[value.dtype])
        self.values[value] = tensor.ids.reshape(shape)
        return Port(value.name or "", tensor, shape, is_batched(value))

    def _try_visit(self, node: ir.Node) -> str | None:
        """Returns why the node is not covered, if it is not."""
        self.builder.module = module_of(node)
        try:
            self._visit(node)
        except UnsupportedError as error:
            place = f"in module {module_of(node)}" if module_of(node) else "at the top level"
            return f"{node.op_type} {place}: {error}"
        return None

    def _visit(self, node: ir.Node) -> None:
        if any(attr.type == ir.AttributeType.GRAPH for attr in node.attributes.values()):
            raise UnsupportedError("it is a branch or a loop")
        if node in self.absorbed or node.op_type in (
            "Constant",
            "Shape",
            "Size",
            "DequantizeLinear",
        ):
            return
        if node in self.biases:
            self.values[node.outputs[0]] = self._read(operands(node)[0])
            return
        if node.outputs[0].dtype == ir.DataType.INT64 and not any(
            v in self.values for v in operands(node)
        ):
            return  # arithmetic on a dynamic batch, whose result the shapes already hold
        if node.domain:
            raise UnsupportedError("it is not a standard operator")
        if (
            node.op_type == "MatMul"
            and node not in self.attentions
            and (found := self._find_attention(node))
        ):
            self.attentions[found.nodes[-1]] = found
            self.absorbed.update(found.nodes[1:-1])
            return
        results = self._results(node)
        self.values.update(zip(node.outputs, results, strict=False))
        if any(value.uses() for value in node.outputs[len(results) :]):
            raise UnsupportedError("its second output is read")
        self._forget_unused(node)

    def _forget_unused(self, node: ir.Node) -> None:
        """Ids take 8 bytes an element, so each value goes as soon as its last reader is matched."""
        for value in [value for value in self.values if not value.is_graph_output()]:
            if self._last_use(value) <= self.order[node]:
                del self.values[value]

    def _last_use(self, value: ir.Value) -> int:
        """A layer reads through Q/DQ, and an attention reads its queries and keys at its end."""
        last = 0
        for reader in value.consumers():
            late = (end for end, found in self.attentions.items() if found.nodes[0] is reader)
            through = reader.outputs[0].consumers() if reader.op_type == "DequantizeLinear" else ()
            last = max(last, *(self.order.get(node, 0) for node in (reader, *late, *through)))
        return last

    def _results(self, node: ir.Node) -> list[Array]:
        kind, settings, builder = node.op_type, attributes(node), self.builder
        if kind in movement.OPERATORS:
            data = operands(node) if kind == "Concat" else operands(node)[:1]
            return movement.move(
                builder, node, list(map(self._read, data)), self._shape(node.outputs[0])
            )
        if kind == "ConstantOfShape":
            fill = settings["value"].numpy().item() if "value" in settings else 0
            return [np.full(self._shape(node.outputs[0]), fill, np.float32)]
        if kind in ("MatMul", "Conv", "ConvTranspose"):
            return [self._product(node)]
        x = self._read(operands(node)[0])
        if kind == "QuantizeLinear":
            step, zero = (self._read(value) for value in operands(node)[1:])
            if node.outputs[0].dtype != ir.DataType.UINT8 or step.size > 1:
                raise UnsupportedError("it is not unsigned, with one scale")
            return [self.apply("quantize", builder.as_ids(x), 1 / step, zero)]
        if kind in ("ArgMax", "ArgMin"):
            return [self._index(node, builder.as_ids(x))]
        if kind == "Cast" and _keeps_index(node):
            return [x]
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            raise UnsupportedError(f"its result is {node.outputs[0].dtype}")
        if kind == "Cast":  # loading a byte converts it
            return [self.apply("multiply", x, 1)]
        if kind in (*_REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool"):
            return [self._reduction(node, builder.as_ids(x))]
        if kind in ("LayerNormalization", "InstanceNormalization", "BatchNormalization"):
            return [self._norm(node, builder.as_ids(x))]
        if kind == "Softmax":
            return [reductions.softmax(builder, builder.as_ids(x), settings.get("axis", -1))]
        if kind in ("AveragePool", "MaxPool", "Resize"):
            weights = resampling_weights(self.model, node, x.shape, self._shape(node.outputs[0]))
            grows = kind == "Resize" and x.ndim == 4 and len(weights[2]) > x.shape[2]
            if grows and _ends_model(node.outputs[0]):
                return [reductions.resample_to_planes(builder, builder.as_ids(x), weights)]
            return [reductions.resample(builder, builder.as_ids(x), weights, kind == "MaxPool")]
        inputs = [value and self._read(value) for value in node.inputs]
        if (result := formula(self.apply, kind, inputs, settings)) is None:
            raise UnsupportedError("there is no kernel for it")
        return [result]

    def _find_attention(self, node: ir.Node) -> AttentionPattern | None:
        is_layer = constant(node.inputs[1]) is not None or producer(
            node.inputs[1], "DequantizeLinear"
        )
        return None if is_layer else find_attention(node)

    def _product(self, node: ir.Node) -> Ids:
        builder, second = self.builder, operands(node)[1]
        if pattern := self.attentions.get(node):
            tensors = (*operands(pattern.nodes[0]), second)
            builder.module = module_of(pattern.nodes[0])
            return attention(builder, pattern, *(builder.as_ids(self._read(v)) for v in tensors))
        x, weights = self._layer(node)
        if weights is not None and node.op_type != "MatMul":
            convolve = (
                products.convolution if node.op_type == "Conv" else products.transposed_convolution
            )
            return convolve(builder, builder.as_ids(x), weights, attributes(node))
        if weights is not None and is_ids(x):
            across = x.ndim > 1 and x.shape[-1] > 1 and run_width(x.reshape(-1, x.shape[-1])) == 1
            if not (across and weights.scale is None and _is_sparse(weights.values)):
                return products.linear(builder, x, self._with_bias(node, weights))
            return reductions.resample(builder, x, {-1: weights.values})
        other = self._read(second)
        if node.op_type != "MatMul" or min(x.ndim, other.ndim) < 2:
            raise UnsupportedError("its weights are computed as the model runs, or are a vector")
        if x.ndim == 2 and not is_ids(x) and is_ids(other):
            return reductions.resample(builder, other, {-2: x})
        return products.batched_product(builder, builder.as_ids(x), builder.as_ids(other))

    def _layer(self, node: ir.Node) -> tuple[Array, products.Weights | None]:
        """The input, and the weights if they are constant. Q/DQ on both makes an INT8 layer."""
        first, second = operands(node)[:2]
        quantized = [producer(value, "DequantizeLinear") for value in (first, second)]
        scale, zero_point = None, 0
        if quantized[0] and quantized[1]:
            first, step, zero = operands(quantized[0])
            second, steps = operands(quantized[1])[:2]
            offsets = constant(operand(quantized[1], 2))
            if second.dtype != ir.DataType.INT8 or constant(second) is None or np.any(offsets):
                raise UnsupportedError("its weights are not symmetric")
            scale, zero_point = self._read(step) * self._read(steps), int(self._read(zero).item())
        values = self._read(second) if scale is None else np.asarray(constant(second))
        if is_ids(values) or (node.op_type == "MatMul" and values.ndim != 2):
            return self._read(first), None
        values = values.T if node.op_type == "MatMul" else values
        transposed = node.op_type == "ConvTranspose"
        count = values.shape[1] * attribute(node, "group", 1) if transposed else len(values)
        bias = self._read(given) if (given := operand(node, 2)) else np.zeros(count, np.float32)
        scale = None if scale is None else np.broadcast_to(scale, count)
        return self._read(first), None if is_ids(bias) else products.Weights(
            values, bias, scale, zero_point
        )

    def _with_bias(self, node: ir.Node, weights: products.Weights) -> products.Weights:
        add = sole_consumer(node.outputs[0], "Add")
        bias = constant(add.inputs[1]) if add else None
        if add is None or bias is None or bias.shape != weights.bias.shape:
            return weights
        self.biases.add(add)
        return replace(weights, bias=bias)

    def _reduction(self, node: ir.Node, x: Ids) -> Array:
        kind, listed = node.op_type, constant(operand(node, 1))
        axes = (
            list(range(2 if "Global" in kind else 0, x.ndim)) if listed is None else listed.tolist()
        )
        if kind in ("ReduceL2", "ReduceSumSquare"):
            x = self.apply("multiply", x, x)
        elif kind == "ReduceMin":
            x = self.apply("multiply", x, -1)
        y = reductions.reduce(
            self.builder, x, axes, "max" if "Max" in kind or "Min" in kind else "mean"
        )
        if kind in ("ReduceSum", "ReduceL2", "ReduceSumSquare", "ReduceMin"):
            y = self.apply("multiply", y, -1 if kind == "ReduceMin" else x.size / y.size)
        return (self.apply("sqrt", y) if kind == "ReduceL2" else y).reshape(
            self._shape(node.outputs[0])
        )

    def _index(self, node: ir.Node, x: Ids) -> Array:
        axis, takes_last = attribute(node, "axis", 0), attribute(node, "select_last_index")
        if x.shape[axis] > _EXACT_INDICES or self.builder.program.type_of(x) != "float":
            raise UnsupportedError(f"it searches bytes, or over {_EXACT_INDICES:,} values")
        if node.op_type == "ArgMin":
            x = self.apply("multiply", x, -1)
        index = reductions.argmax(self.builder, np.flip(x, axis) if takes_last else x, axis)
        if takes_last:
            index = self.apply("subtract", x.shape[axis] - 1, index)
        return index.reshape(self._shape(node.outputs[0]))

    def _norm(self, node: ir.Node, x: Ids) -> Array:
        terms, epsilon = list(map(self._read, operands(node)[1:])), attribute(node, "epsilon", 1e-5)
        if node.op_type == "LayerNormalization":
            axes = range(attribute(node, "axis", -1) % x.ndim, x.ndim)
        else:
            terms, axes = (
                [term.reshape(-1, *[1] * (x.ndim - 2)) for term in terms],
                range(2, x.ndim),
            )
        if node.op_type == "BatchNormalization":
            deviation = self.apply("sqrt", self.apply("add", terms[3], epsilon))
            x = self.apply("divide", self.apply("subtract", x, terms[2]), deviation)
        else:
            x = reductions.normalise(self.builder, x, axes, epsilon)
        for function, term, neutral in zip(("multiply", "add"), terms, (1, 0), strict=False):
            if is_ids(term) or (term != neutral).any():
                x = self.apply(function, x, term)
        return x

    def _output(self, value: ir.Value) -> Port:
        program = self.builder.program
        if value.dtype != ir.DataType.FLOAT and not is_index(value):
            raise UnsupportedError(f"the output {value.name} is {value.dtype}")
        if is_batched(value) != any(port.batched for port in program.inputs):
            raise UnsupportedError(f"the output {value.name} does not start with the batch axis")
        ids = self.builder.as_ids(self._read(value))
        tensor = program.owner(max(int(ids.flat[0]), 0))
        if not np.array_equal(ids.ravel(), tensor.ids.ravel()):
            tensor = program.owner(
                int(self.builder.copy(ids.reshape(-1, prod(ids.shape[-1:]))).flat[0])
            )
        if value.dtype in INDEX_TYPES:
            convert = Elementwise(rows=tensor.rows, width=tensor.width)
            whole = Load(Rows(tensor.row_starts, tensor.width))
            converted = self.builder.add(convert, INDEX_TYPES[value.dtype], whole)
            tensor = program.owner(int(converted.flat[0]))
        return Port(value.name or "", tensor, ids.shape, is_batched(value))

    def _read(self, value: ir.Value) -> Array:
        if (array := constant(value)) is not None:
            return array.astype(np.float32, copy=False)
        if value not in self.values:
            raise UnsupportedError("it reads a size, or a quantized tensor outside a layer")
        return self.values[value]

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        sizes = dims(value)
        if sizes is None:
            raise UnsupportedError(f"the dynamic size of {value.name}")
        if not 0 < prod(one_sample(sizes)) <= MOST_ELEMENTS:
            raise UnsupportedError(f"{value.name} is empty, or has over {MOST_ELEMENTS:,} values")
        return one_sample(sizes)


def _ends_model(value: ir.Value) -> bool:
    """Whether it is an output, or only an activation away from being one."""
    after = sole_consumer(value, *ACTIVATIONS)
    return (after.outputs[0] if after else value).is_graph_output()


def _keeps_index(cast: ir.Node) -> bool:
    """A cast to bytes wraps around as an output is stored, so it must come last."""
    result = cast.outputs[0]
    return is_index(result) and (result.dtype != ir.DataType.UINT8 or not result.uses())


def _is_sparse(matrix: Array) -> bool:
    """As the weights of a resize or a pool are."""
    return bool(np.count_nonzero(matrix) <= matrix.size / 2)
