"""From a model's name to an nn.Module to an ONNX graph."""
