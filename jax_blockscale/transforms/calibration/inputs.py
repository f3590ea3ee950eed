"""This module tells which inputs a product gives to which rows of its weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_blockscale.backends.interface import MatmulKind
from jax_blockscale.fusion.graph import Equation
from jax_blockscale.ops.matmul.contraction import merging
from jax_blockscale.ops.quantize.api import dequantize
from jax_blockscale.problems.groups import group_bounds
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.calibration.parts import Part, compact
from jax_blockscale.transforms.calibration.rows import Rows
from jax_blockscale.transforms.calibration.runs import Pair

NOT_ALONG_ROWS = "has a product that does not contract its whole blocked axis"


class Inputs(NamedTuple):
    """`Inputs` holds the `[tokens, columns]` values on the host that some rows of a weight multiply."""

    weight: Rows
    rows: np.ndarray  # sorted
    columns: np.ndarray  # sorted too; all of them, but in a shard of K
    values: Pair


class _Grouped(NamedTuple):
    """A `_Grouped` is any product in the most general form. Its leading axes broadcast."""

    x: list[Any]  # [..., M, K], of both models
    w: Part  # [..., E, K, N]
    bounds: np.ndarray | None  # [..., E + 1]: where each expert's rows of x begin; None if one matrix takes all


def inputs_of(equation: Equation, operands: Sequence[Pair | Part], index: int) -> list[Inputs] | None:
    """Returns the inputs of the weight that is operand `index`, or None unless the product contracts along its rows."""
    rule = {"dot_general": _dot_general, "ragged_dot_general": _ragged_dot}.get(equation.name, _own_product)
    if (grouped := rule(equation, operands, index)) is None:
        return None
    x, w, bounds = grouped
    if not w.rows.size:
        return []
    rows, columns = w.rows[..., 0, :], w.columns[(0,) * (w.columns.ndim - 2)][:, 0]
    distinct, order = np.unique(columns, return_index=True)
    is_along_rows = not np.ptp(compact(w.rows), axis=-2).any() and (compact(w.columns) == columns[:, None]).all()
    if not is_along_rows or len(distinct) < len(columns):
        return None

    bounds = np.array([0, x[0].shape[-2]]) if bounds is None else bounds
    batch = np.broadcast_shapes(x[0].shape[:-2], rows.shape[:-2], bounds.shape[:-1])
    x = x if np.array_equal(columns, distinct) else [each[..., order] for each in x]
    x = [np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in x]
    rows, bounds = (
        np.broadcast_to(rows, (*batch, *rows.shape[-2:])),
        np.broadcast_to(bounds, (*batch, bounds.shape[-1])),
    )
    return [
        Inputs(w.weight, np.unique(own), distinct, Pair(*(each[at][start:stop] for each in x)))
        for at in np.ndindex(batch)
        for own, start, stop in zip(rows[at], bounds[at], bounds[at][1:], strict=False)
        if start < stop
    ]


def _dot_general(equation: Equation, operands: Sequence[Any], index: int) -> _Grouped:
    labels = equations.contraction_of(equation.source)
    labels, x, w = labels if index else labels.swapped(), operands[1 - index], operands[index]
    batch, k = [label for label in labels.w if label in labels.x and label in labels.result], labels.contracted
    m, n = ([label for label in own if label not in (*batch, *k)] for own in (labels.x, labels.w))

    as_matrices = merging(x.quantized.shape, labels.x, [batch, m, k]).apply
    on_host: list[Any] = [*map(np.asarray, x)]
    return _Grouped([*map(as_matrices, on_host)], w.map(merging(w.rows.shape, labels.w, [batch, [], k, n]).apply), None)


def _ragged_dot(equation: Equation, operands: Sequence[Any], index: int) -> _Grouped | None:
    x, w, sizes = operands
    if index != 1 or (axes := equations.ragged_axes(equation.source)) is None:
        return None
    bounds = group_bounds(jnp.asarray(sizes.quantized), jnp.int32(0), len(sizes.quantized), len(x.quantized))
    return _Grouped([*map(np.asarray, x)], w.map(lambda each: each.transpose(axes)), np.asarray(bounds))


def _own_product(equation: Equation, operands: Sequence[Any], index: int) -> _Grouped | None:
    """Reads a call of `matmul` or `ragged_dot`."""
    sides = ([each if isinstance(each, Part) else each[side] for each in operands] for side in (0, 1))
    quantized, original = (equation.params["tree"].unflatten(side)[0] for side in sides)
    if (w := operands[index]) is not quantized.w:
        return None
    x = [*map(np.asarray, dequantize([quantized.x, original.x]))]
    if quantized.kind is MatmulKind.DENSE:
        return _Grouped(x, w.map(lambda each: each[..., None, :, :]), None)
    bounds = group_bounds(quantized.sizes, quantized.offset, w.rows.shape[-3], x[0].shape[-2])
    return _Grouped(x, w, np.asarray(bounds))
