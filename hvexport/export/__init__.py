"""From a model to one verified ONNX file, and finding the cause when it is wrong."""
