"""The whole jobs behind the commands and the Python API."""
