"""Follows a ragged product's rows through the unfused part of an epilogue, to zero those that are in no group."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.fusion.graph import Equation, Graph, Value


def run_masked(
    graph: Graph, equations: Sequence[Equation], row_axes: Mapping[Value, int], kept_rows: Callable[[], jax.Array]
) -> None:
    """Runs the equations. Each result is masked where it was last computed, if it still had the rows there."""
    axes, keeps = dict(row_axes), functools.cache(kept_rows)
    last_computed = set(map(_before_moves, graph.results))
    for equation in equations:
        graph.run([equation])
        for output in equation.outputs:
            found = (_row_axis(equation, value, axes[value], output) for value in equation.inputs if value in axes)
            if (axis := next((axis for axis in found if axis is not None), None)) is None:
                continue
            axes[output] = axis
            if output in last_computed:
                value = graph.known[output]
                mask = lax.broadcast_in_dim(keeps(), output.shape, (axis,))
                graph.known[output] = jnp.where(mask, value, jnp.zeros_like(value))


def _before_moves(value: Value) -> Value:
    while value.producer is not None and value.producer.only_moves:
        value = value.producer.inputs[0]
    return value


def _row_axis(equation: Equation, input: Value, axis: int, output: Value) -> int | None:
    """Where `input`'s rows, along `axis`, lie in `output`. Unless an operation says otherwise, they stay put."""
    rows, params = input.shape[axis], equation.params
    gone = params["dimensions"] if equation.name == "squeeze" else params.get("axes", ())
    if equation.name == "dot_general":
        (gone, _), _ = params["dimension_numbers"]
        if input is not equation.inputs[0]:
            return None
    if axis in gone:
        return None
    if equation.name == "transpose":
        axis = params["permutation"].index(axis)
    elif equation.name == "broadcast_in_dim":
        axis = params["broadcast_dimensions"][axis]
    elif equation.name == "stack":
        axis += params["axis"] <= axis
    else:
        axis -= sum(isinstance(other, int) and other < axis for other in gone)
    return axis if output.shape[axis : axis + 1] == (rows,) else None
