"""hvexport's own fused CPU kernels."""
