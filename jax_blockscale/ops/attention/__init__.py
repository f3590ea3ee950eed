"""This package has the attention operation.

Start at `api.py`, which checks the arguments of `dot_product_attention`. `attend.py` shards it, for `KVCache.attend`
too, `primitive.py` lowers it, and `derivatives.py` has its tangent and its gradients. `flax_fn.py` adapts it to Flax's
layers.
"""
