"""Calibration and reduced precision."""
