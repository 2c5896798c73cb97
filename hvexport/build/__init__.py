"""From a verified ONNX graph to a bundle."""
