"""This package holds `matmul`, `ragged_dot`, their derivatives, and the functions that are built on them.

A call goes from `api.py` or `ragged_dot.py` to the primitive in `primitive.py`. When JAX lowers that, `lowering.py`
hands each shard to a back end. `autodiff.py` has the derivative rules, and `wgrad.py` the primitive for a weight's
gradient. `reordered.py` gathers the activations for a weight that has an order.

There are three kinds of matmul, and each has a class of operands:

- A dense one is `[M, K] @ [K, N]`, with any batch axes.
- An M-grouped (ragged) one gives each group of rows of x a weight of its own. `ragged_dot` runs one.
- A K-grouped (segmented) one gives a result for each range of K. It is the wgrad of an M-grouped one.
"""
