"""One interface to a model's convolutions and Linears, whichever ONNX operator computes them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import unshaped
from hvexport.graph.edit import (
    KEY,
    Emitter,
    attribute,
    attributes,
    constant,
    nodes,
    operand,
    operands,
    producer,
    prune,
    redirect,
    sole_consumer,
)
from hvexport.graph.shapes import dims, sample_size
from hvexport.runtime.tensor_spec import Array

# With fewer channels, as in an RGB input, gathering patches costs more than the convolution.
_MIN_PATCH_CHANNELS = 8


def is_layer(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "MatMul") and KEY in node.metadata_props


def is_activation_product(node: ir.Node) -> bool:
    """Whether `node` is a MatMul of two non-constant tensors, as in attention."""
    return node.op_type == "MatMul" and all(constant(value) is None for value in node.inputs)


def averages_rows(product: ir.Node) -> bool:
    """Whether a MatMul's left operand is a softmax, so that each of its rows sums to one."""
    weights = operands(product)[0]
    softmax = producer(unshaped(weights), "Softmax")
    sizes = dims(softmax.outputs[0]) if softmax else None
    if softmax is None or sizes is None or sizes[-1:] != (dims(weights) or ())[-1:]:
        return False
    return attribute(softmax, "axis", -1) in (-1, len(sizes) - 1)


@dataclass
class Layer:
    """A Conv, or a MatMul by a constant with the Add of its bias."""

    node: ir.Node

    @classmethod
    def at(cls, node: ir.Node | None) -> Layer | None:
        if node is None or not is_layer(node):
            return None
        weight, bias = constant(node.inputs[1]), operand(node, 2)
        if weight is None or weight.dtype != np.float32 or (bias and constant(bias) is None):
            return None
        return cls(node) if node.op_type == "Conv" or weight.ndim == 2 else None

    @classmethod
    def making(cls, value: ir.Value) -> Layer | None:
        """The layer whose output is `value`."""
        add = producer(value, "Add")
        layer = cls.at(operands(add)[0].producer() if add else value.producer())
        return layer if layer and layer.output is value else None

    @property
    def key(self) -> str:
        return self.node.metadata_props[KEY]

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def input(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def output(self) -> ir.Value:
        return (self._bias_add or self.node).outputs[0]

    @property
    def channel_axis(self) -> int:
        """The axis of channels in the input and output, counted from the end."""
        return 1 - self.weight.ndim if self.is_conv else -1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def is_padded(self) -> bool:
        automatic = attribute(self.node, "auto_pad", "NOTSET").startswith("SAME")
        return automatic or any(attribute(self.node, "pads", []))

    @property
    def is_strided(self) -> bool:
        return bool(prod(attribute(self.node, "strides", [])) > 1)

    @property
    def is_matrix_product(self) -> bool:
        """Whether its patches tile the input, so that it is one MatMul on channels-last data."""
        kernel = self.weight.shape[2:]
        return (
            self.groups == 1
            and not self.is_padded
            and tuple(attribute(self.node, "strides", [1] * len(kernel))) == kernel
            and prod(attribute(self.node, "dilations", [])) == 1
        )

    @property
    def can_be_matmul(self) -> bool:
        """Whether it is a MatMul already, or a target can turn it into one.

        A convolution's patches must be single pixels, or evenly divide a feature map of known size.
        """
        if not self.is_conv:
            return True
        sizes, (_, channels, *kernel) = dims(self.input), self.weight.shape
        if len(kernel) != 2 or not self.is_matrix_product:
            return False
        if sizes is None:
            return prod(kernel) == 1
        divides = all(size % step == 0 for size, step in zip(sizes[2:], kernel, strict=True))
        return divides and (prod(kernel) == 1 or channels >= _MIN_PATCH_CHANNELS)

    @property
    def weight(self) -> Array:
        """The weight as (outputs, inputs per group, *kernel). A MatMul's is transposed to match."""
        stored = constant(self.node.inputs[1])
        assert stored is not None
        return stored if self.is_conv else stored.T

    @property
    def bias(self) -> Array:
        add = self._bias_add
        stored = constant(add.inputs[1] if add else operand(self.node, 2))
        return np.zeros(len(self.weight), np.float32) if stored is None else stored.ravel()

    @property
    def macs(self) -> int:
        """MACs per sample. An output of unknown and unmeasured size counts as a single position."""
        return prod(self.weight.shape[1:]) * (sample_size(self.output) or len(self.weight))

    def per_weight(self, per_input: Array) -> Array:
        """Reshapes one value per input channel to broadcast against the weight."""
        shape = self.weight.shape
        grouped = per_input.reshape(self.groups, shape[1])
        if self.groups > 1:
            grouped = np.repeat(grouped, shape[0] // self.groups, axis=0)
        return grouped.reshape(*grouped.shape, *[1] * (len(shape) - 2))

    def per_output(self, per_output: Array) -> Array:
        return per_output.reshape(-1, *[1] * (self.weight.ndim - 1))

    def update(self, weight: Array | None = None, bias: Array | None = None) -> None:
        node = self.node
        if weight is not None:
            set_constant(node, 1, weight if self.is_conv else weight.T)
        if bias is None or (not bias.any() and not self.bias.any()):
            return
        if self.is_conv:
            node.resize_inputs(3)
            set_constant(node, 2, bias)
        elif add := self._bias_add:
            set_constant(add, 1, bias)
        else:
            emit, product = Emitter(node), node.outputs[0]
            add = emit.node("Add", [None, bias])
            emit.graph.insert_after(node, add)
            redirect(product, add.outputs[0])
            add.replace_input_with(0, product)

    def copy(
        self,
        emit: Emitter,
        source: ir.Value,
        weight: Array | ir.Value,
        bias: Array,
        key: str | None = None,
    ) -> ir.Value:
        """Emits a copy of this layer on `source` with new weights, and returns its output.

        `weight` is an array shaped like `self.weight`, or a value from `dequantized`.
        """
        if self.is_conv:
            attrs = attributes(self.node)
            node = emit.node("Conv", [source, weight, *[bias][: int(bias.any())]], **attrs)
        else:
            node = emit.node(
                "MatMul", [source, weight if isinstance(weight, ir.Value) else weight.T]
            )
        node.metadata_props[KEY] = key or self.key
        product = node.outputs[0]
        return emit("Add", product, bias) if bias.any() and not self.is_conv else product

    def dequantized(self, emit: Emitter, quantized: Array, steps: Array) -> ir.Value:
        """Emits a DequantizeLinear that gives the weights in the layout that the node reads.

        `quantized` is int8, shaped like `self.weight`. `steps` has one scale per output channel.
        """
        stored, axis = (quantized, 0) if self.is_conv else (quantized.T, 1)
        return emit("DequantizeLinear", stored, steps, np.zeros(len(steps), np.int8), axis=axis)

    @property
    def _bias_add(self) -> ir.Node | None:
        add = None if self.is_conv else sole_consumer(self.node.outputs[0], "Add")
        bias = constant(add.inputs[1]) if add else None
        return add if bias is not None and bias.shape == self.weight.shape[:1] else None


def layers(graph: ir.Graph) -> Iterator[Layer]:
    return filter(None, map(Layer.at, nodes(graph, "Conv", "MatMul")))


def set_constant(node: ir.Node, index: int, array: Array) -> None:
    """Sets an input of `node` to a new constant. Other consumers of the old one keep it."""
    old = node.inputs[index]
    node.replace_input_with(index, Emitter(node).const(array))
    if old is not None and not old.uses() and old.is_initializer() and old.name:
        assert node.graph is not None
        node.graph.initializers.pop(old.name)
    elif old is not None:
        prune(old.producer())


def name_layers(graph: ir.Graph) -> None:
    """Tags each convolution and product with the name of the parameter that it multiplies by."""
    taken: Counter[str] = Counter()
    for node in nodes(graph, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        name = node.metadata_props.get(KEY) or _parameter(operands(node)[1])
        if name is not None:
            taken[name] += 1
            node.metadata_props[KEY] = name if taken[name] == 1 else f"{name}#{taken[name]}"


def _parameter(value: ir.Value) -> str | None:
    """The name of the largest initializer that `value` is computed from.

    None if `value` depends on anything but constants.
    """
    stored, seen, pending = [], set[ir.Node](), [value]
    while pending:
        value = pending.pop()
        if value.is_initializer():
            stored.append(value)
        elif (node := value.producer()) is None:
            return None
        elif node not in seen and node.op_type != "Shape":
            if len(seen) > 64:
                return None
            seen.add(node)
            pending += operands(node)
    # Constants created by our own rewrites, such as resampling matrices, are not parameters.
    stored = [v for v in stored if not (v.name or "").startswith("const_")]
    return max(stored, key=lambda v: prod(dims(v) or ())).name if stored else None
