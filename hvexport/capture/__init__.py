"""From a PyTorch module, or from another tool's file, to an ONNX graph."""
