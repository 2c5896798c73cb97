"""Graph rewrites, each exact in FP32, and their order."""
