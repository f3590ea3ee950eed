"""This package has the attention operation.

Start at `api.py`, which checks the arguments of `dot_product_attention`. `primitive.py` shards, differentiates and
lowers it, for `KVCache.attend` too. `flax_fn.py` adapts it to Flax's layers.
"""
