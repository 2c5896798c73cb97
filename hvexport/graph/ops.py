"""Kinds of ONNX operator."""

import onnx_ir as ir

from hvexport.graph.edit import sole_consumer

ACTIVATIONS = {
    *("Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
}
UNARY = {
    *ACTIVATIONS,
    *("Abs", "Cast", "Ceil", "Cos", "DequantizeLinear", "Erf", "Exp", "Floor", "Log", "Neg"),
    *("Not", "QuantizeLinear", "Reciprocal", "Round", "Sign", "Sin", "Sqrt"),
}
BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where"),
}


def silu_of(value: ir.Value) -> ir.Node | None:
    """The Mul node of x * Sigmoid(x), if that SiLU is the only consumer of `value`."""
    readers = {node.op_type: node for node in value.consumers()}
    if len(value.uses()) != 2 or set(readers) != {"Mul", "Sigmoid"} or value.is_graph_output():
        return None
    return (
        readers["Mul"] if sole_consumer(readers["Sigmoid"].outputs[0]) is readers["Mul"] else None
    )
