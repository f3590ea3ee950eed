"""Turns a product by an array that has an order into a product by its stored columns, which any kernel takes."""

import dataclasses

import jax

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.reordered import OrderError
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_m_grouped import MGroupedOperands
from jax_blockscale.problems.groups import expert_of_rows, group_bounds
from jax_blockscale.sharding.types import gathered, take_along


def in_stored_order(operands: MatmulOperands) -> MatmulOperands:
    """Returns operands that have the same product and no order: the plain one is gathered along K by the other's."""
    x, w = operands.x, operands.w
    if isinstance(w, QuantizedArray) and w.order is not None:
        assert not operands.is_dgrad
        order = _of_rows(operands, w.order) if isinstance(operands, MGroupedOperands) else w.order[..., None, :]
        return dataclasses.replace(operands, x=_gathered(x, order, -1), w=storage.without_order(w))
    if isinstance(x, QuantizedArray) and x.order is not None and not isinstance(operands, MGroupedOperands):
        return dataclasses.replace(operands, x=storage.without_order(x), w=_gathered(w, x.order[..., None], -2))
    return operands


def _of_rows(operands: MGroupedOperands, order: jax.Array) -> jax.Array:
    """Returns the order of each row's expert, as `[..., M, K]`."""
    experts, rows = order.shape[-2], operands.x.shape[-2]
    if not experts:
        return order.sum(axis=-2, keepdims=True)  # zeros, since no row is in a group
    bounds = group_bounds(operands.sizes, operands.offset, experts, rows)
    return take_along(gathered(order), gathered(expert_of_rows(bounds, rows))[..., None], -2)


def _gathered(operand: Operand, order: jax.Array, axis: int) -> jax.Array:
    if isinstance(operand, QuantizedArray):
        raise OrderError(
            "an array that has an order is multiplied only by a plain one, since the blocks of two would not line up; "
            "pass plain activations, and quantize them by input_format"
        )
    return take_along(operand, order, axis)
