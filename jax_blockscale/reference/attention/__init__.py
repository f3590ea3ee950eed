"""This package defines attention in plain JAX, which every back end must match.

Start at `attend.py`. `key_ranges.py` lets it skip hidden keys. `fp8.py` defines the quantization of `compute="fp8"`,
and `outliers.py` the tiles that do without it.
"""
