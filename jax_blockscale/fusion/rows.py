"""Follows a ragged product's rows through the unfused part of an epilogue, to zero those that are in no group.

A value that has the rows could be reshaped to `[outer, rows, anything]`, so `outer` says where they lie.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.fusion.graph import Equation, Graph, Value


def run_masked(graph: Graph, equations: Sequence[Equation], outers: Mapping[Value, int], keeps: jax.Array) -> None:
    """Runs the equations. Each result is masked where it was last computed, if it still had the rows there."""
    outers, rows = dict(outers), len(keeps)
    last_computed = set(map(_before_moves, graph.results))
    for equation in equations:
        graph.run([equation])
        inputs = [value for value in equation.inputs if value in outers]
        for output in (value for value in equation.outputs if 0 not in value.shape):
            if not (outer := next(filter(None, (_follow(equation, x, outers[x], rows, output) for x in inputs)), None)):
                continue
            outers[output] = outer
            if output in last_computed:
                by_rows = graph.known[output].reshape(outer, rows, -1)
                masked = jnp.where(keeps[None, :, None], by_rows, jnp.zeros_like(by_rows))
                graph.known[output] = masked.reshape(output.shape)


def _before_moves(value: Value) -> Value:
    while value.producer is not None and value.producer.only_moves:
        value = value.producer.inputs[0]
    return value


def _follow(equation: Equation, input: Value, outer: int, rows: int, output: Value) -> int | None:
    """`output`'s `outer`, or None if it has lost the rows."""
    if equation.name in ("reshape", "squeeze") or rows == 1:
        return outer
    # The axes that the rows have a part in.
    sizes = [math.prod(input.shape[:axis]) for axis in range(len(input.shape) + 1)]
    first = max(axis for axis, size in enumerate(sizes) if outer % size == 0)
    end = min(axis for axis, size in enumerate(sizes) if size % (outer * rows) == 0)
    if (start := _moved(equation, input, first)) is None or output.shape[start:][: end - first] != input.shape[
        first:end
    ]:
        return None
    are_in_order = all(_moved(equation, input, axis) == start + axis - first for axis in range(first, end))
    return math.prod(output.shape[:start]) * outer // sizes[first] if are_in_order else None


def _moved(equation: Equation, input: Value, axis: int) -> int | None:
    """Where an axis of `input` lies in the output. Unless the operation says otherwise, it stays put."""
    params, gone = equation.params, equation.params.get("axes", ())
    match equation.name:
        case "transpose":
            return int(params["permutation"].index(axis))
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "stack":
            return int(axis + (params["axis"] <= axis))
        case "dot_general" if input is not equation.inputs[0]:
            return None
        case "dot_general":
            (gone, _), _ = params["dimension_numbers"]
    return None if axis in gone else axis - sum(isinstance(other, int) and other < axis for other in gone)
