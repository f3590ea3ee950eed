"""This package holds `moe`, a mixture-of-experts layer: dispatch, M-grouped matmuls, and combine.

`api.py` checks the arguments, `layer.py` runs the layer, and `routing.py` has the primitives that move tokens.
"""
