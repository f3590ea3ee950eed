"""These functions find the order of an array that is joined, padded or regrouped from arrays that have one."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.reordered import ONE_ORDER, OrderError
from jax_blockscale.array.view import Factor, Factors, View


def of_each(qs: Sequence[QuantizedArray]) -> list[jax.Array]:
    """Returns each array's order, which is the identity if it has none. The list is empty if none has one."""
    if all(q.order is None for q in qs):
        return []
    return [_identity(storage.shape(q)) if q.order is None else q.order for q in qs]


def agree(orders: Sequence[jax.Array]) -> jax.Array:
    """Tells for each matrix whether all the arrays have one order. If they do not, it raises unless they are traced."""
    is_same = (jnp.stack(orders) == orders[0][None]).all(axis=(0, -1))
    if not isinstance(is_same, jax.core.Tracer) and not np.all(is_same):
        raise OrderError("to be joined along their rows, the arrays must have one order; multiply by each on its own")
    return is_same


def end_to_end(orders: Sequence[jax.Array]) -> jax.Array:
    """Returns the order of arrays that are concatenated along their blocked axis."""
    starts = np.cumsum([0, *(order.shape[-1] for order in orders[:-1])]).tolist()
    return jnp.concatenate([order + start for order, start in zip(orders, starts, strict=True)], axis=-1)


def padded(order: jax.Array, stored_shape: tuple[int, ...]) -> jax.Array:
    """Returns the order of matrices that have grown to `stored_shape`. The new columns stay where they are."""
    return lax.dynamic_update_slice(_identity(stored_shape), order, [0] * order.ndim)


def moved(order: jax.Array, stacked: Sequence[Factors], rows: Factors) -> jax.Array:
    """Returns the order of matrices whose leading axes and rows are made of these factors of the old ones'."""
    if any(factor.axis != _ROWS for factor in rows):
        raise OrderError(ONE_ORDER)
    # Matrices that were cut from the rows of one all get its order.
    sizes: list[int] = []

    def of_copies(factor: Factor) -> Factor:
        if factor.axis != _ROWS:
            return factor
        sizes.append(factor.size)
        return factor._replace(stride=math.prod(sizes[:-1]))

    axes = [tuple(map(of_copies, factors)) for factors in stacked]
    copies = jnp.repeat(order[..., None, :], math.prod(sizes), axis=_ROWS)
    return View((*axes, View.identity(copies.shape).axes[-1]), copies.ndim).apply(copies)


_ROWS = -2


def _identity(stored_shape: tuple[int, ...]) -> jax.Array:
    shape = (*stored_shape[:-2], stored_shape[-1])
    return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
