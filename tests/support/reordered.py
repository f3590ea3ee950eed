"""Makes arrays that have an order, and gives their values in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.array import storage
from support.oracles import oracle


def with_order(q, order, dtype=jnp.float32):
    """Returns the matrices that have the stored columns of `q`, in `order`."""
    packed, length = q.to_packed(), q.shape[q.axis]
    options = {"zero_points": packed.zero_points, "order": order, "length": length, "dtype": dtype}
    return jbs.from_packed(packed.data, packed.scales, q.format, **options)


def random(rng, *shape, format="uint4_g32", order=None):
    """Returns random `[..., N, K]` matrices, each in a random order unless one is given."""
    if order is None:
        order = np.argsort(rng.random((*shape[:-2], shape[-1])))
    return with_order(oracle.random_quantized(rng, format, shape, scale_dtype=jnp.float16), order)


def values(q):
    """Returns `oracle.values(q)`, with each stored column at the place that the order gives it."""
    if getattr(q, "order", None) is None:
        return oracle.values(q)
    stored = oracle.values(storage.without_order(q if q.axis == -1 else q.mT))
    order, placed = np.asarray(q.order), np.empty_like(stored)
    np.put_along_axis(placed, order[..., None, :] if q.ndim > 1 else order, stored, axis=-1)
    return placed if q.axis == -1 else placed.mT


def expanded(tree):
    """Returns a tree with float32 values in the place of its integer arrays. That is exact."""

    def is_quantized(node):
        return isinstance(node, jbs.QuantizedArray)

    return jax.tree.map(lambda x: values(x).astype(np.float32) if is_quantized(x) else x, tree, is_leaf=is_quantized)
