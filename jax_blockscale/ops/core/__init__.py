"""This package holds what all operations share. Start with `primitive.py`, which turns one into a JAX primitive."""
