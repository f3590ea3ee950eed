"""This module finds where to zero an M-grouped matmul's rows that are in no group, in an epilogue's unfused part.

It follows the rows forward through the equations. rowwise.py defines `outer`, which says where a value has them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from jax_blockscale.fusion import rowwise
from jax_blockscale.fusion.graph import Equation, Value


def values_to_mask(
    equations: Sequence[Equation], results: Iterable[Value], given: Mapping[Value, int], rows: int
) -> dict[Value, int]:
    """Returns the values to zero, each with its `outer`. The `given` values are zeroed already.

    A result is zeroed where it was last computed, if it still had the rows there. So are the inputs of the first
    operation that mixes rows, so that a sum over the rows counts zeros.
    """
    outers, unmixed, mixed = dict(given), dict(given), set[Value]()
    last_computed, masked = set(map(_before_moves, results)), dict[Value, int]()
    for equation in equations:
        inputs = [value for value in equation.inputs if value in outers]
        for index, output in enumerate(equation.outputs):
            if 0 in output.shape or (not inputs and mixed.isdisjoint(equation.inputs)):
                continue
            outer = next(filter(None, (_follow(equation, x, outers[x], rows, output) for x in inputs)), None)
            if mixed.isdisjoint(equation.inputs) and (own := _unmixed_outer(equation, index, outer, unmixed, rows)):
                unmixed[output] = outer = own
            else:
                mixed.add(output)
                masked |= {x: unmixed[x] for x in inputs if x in unmixed and x not in given}
            if outer:
                outers[output] = outer
                masked |= {output: outer} if output in last_computed else {}
    return masked


def _unmixed_outer(
    equation: Equation, index: int, likely: int | None, unmixed: Mapping[Value, int], rows: int
) -> int | None:
    """Returns an output's `outer` if each of its rows is certain to come from that accumulator row alone, or None."""
    shape = equation.outputs[index].shape
    for outer in filter(None, (likely, *(math.prod(shape[:axis]) for axis in range(len(shape))))):
        needs = None if math.prod(shape) % (outer * rows) else rowwise.input_outers(equation.source, index, outer, rows)
        if needs and all(unmixed.get(value, own) == own for value, own in zip(equation.inputs, needs, strict=True)):
            return outer
    return None


def _before_moves(value: Value) -> Value:
    """Returns the value from which `value` was made by operations that only move elements."""
    while value.producer is not None and value.producer.only_moves:
        value = value.producer.inputs[0]
    return value


def _follow(equation: Equation, input: Value, outer: int, rows: int, output: Value) -> int | None:
    """Returns the `outer` of `output`, or None if it has lost the rows.

    The rows' axis may survive an operation that mixes them.
    """
    if equation.name in ("reshape", "squeeze") or rows == 1:
        return outer
    axes = rowwise.row_axes(input.shape, outer, rows)
    start = _moved(equation, input, axes.start)
    if start is None or output.shape[start:][: len(axes)] != input.shape[axes.start : axes.stop]:
        return None
    are_in_order = all(_moved(equation, input, axis) == start + axis - axes.start for axis in axes)
    return math.prod(output.shape[:start]) * outer // math.prod(input.shape[: axes.start]) if are_in_order else None


def _moved(equation: Equation, input: Value, axis: int) -> int | None:
    """Returns where an axis of `input` lies in the output, or None if it is gone. By default an axis stays put."""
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
