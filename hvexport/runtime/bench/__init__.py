"""Timing a bundle's candidates on a device."""
