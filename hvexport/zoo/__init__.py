"""The reference models and checkpoint reading."""
