"""Writes each operator as an LLVM function, once for all instruction sets."""
