"""The TensorRT target, and its simulation on a CPU."""
