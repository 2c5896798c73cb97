"""Kinds of ONNX operator."""

ACTIVATIONS = frozenset(
    ["Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"]
)
UNARY = ACTIVATIONS | frozenset(
    ["Abs", "Cast", "Ceil", "Cos", "DequantizeLinear", "Erf", "Exp", "Floor", "Log", "Neg", "Not", "QuantizeLinear", "Reciprocal", "Round", "Sign", "Sin", "Sqrt"]
)
BROADCASTING = frozenset(
    ["Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where"]
)
