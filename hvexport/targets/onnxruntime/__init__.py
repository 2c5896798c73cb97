"""The ONNX Runtime target and its own lowering passes."""
