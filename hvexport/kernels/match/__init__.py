"""From ONNX nodes to row operators. A value of the graph becomes an array of element ids."""
