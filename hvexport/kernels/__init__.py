"""A compiler from the portable graph to fused CPU kernels. docs/kernels.md follows one block."""
