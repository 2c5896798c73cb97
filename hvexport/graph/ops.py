"""Kinds of ONNX operator."""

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
