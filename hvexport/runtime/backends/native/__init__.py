"""Models that hvexport compiled to machine code."""
