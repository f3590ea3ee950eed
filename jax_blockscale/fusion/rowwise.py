"""This module tells whether an equation computes each row of an output from that row of its inputs alone.

An array that has the accumulator's rows could be reshaped to `[outer, rows, anything]`, so the number `outer` says
where they lie. An `outer` of None stands for an array that all the rows share.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jax_blockscale.fusion.graph import CALLS
from jax_blockscale.fusion.operations import ELEMENTWISE, IDENTITIES

Outer = int | None

_ELEMENTWISE = (
    *ELEMENTWISE,
    *IDENTITIES,
    *("convert_element_type", "reduce_precision", "nextafter", "complex", "real", "imag", "conj"),
    *("erf_inv", "lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e"),
    *("pvary", "reshard", "sharding_constraint"),
)
_REDUCTIONS = ("argmax", "argmin", *(f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or", "xor")))
# These operations work along some axes and leave the others alone. Each maps to the parameter that names its axes.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"), "axis"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    "rev": "dimensions",
}


def row_axes(shape: Sequence[int], outer: int, rows: int) -> range:
    """Returns the axes of `shape` over which the rows are spread. There must be more than one row."""
    sizes = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    first = max(axis for axis, size in enumerate(sizes) if outer % size == 0)
    return range(first, min(axis for axis, size in enumerate(sizes) if size % (outer * rows) == 0))


def input_outers(equation: JaxprEqn, output: int, outer: int, rows: int) -> list[Outer] | None:
    """Returns each input's `outer`, given that of the output at index `output`, or None if rows may be mixed."""
    name, params = equation.primitive.name, equation.params
    inputs, shape = [_shape(var) for var in equation.invars], _shape(equation.outvars[output])
    if equation.effects or any(0 in each for each in (shape, *inputs)):
        return None
    if rows == 1:
        return [1] * len(inputs)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [outer]
    if name in CALLS:
        return _body_outers([params[CALLS[name]]], {output: outer}, rows)
    if name == "cond":
        outers = _body_outers(params["branches"], {output: outer}, rows)
        return outers if outers is None else [None, *outers]
    if name == "scan":
        return _scan_outers(equation, output, outer, rows)

    axes = row_axes(shape, outer, rows)
    by_axis = [each for axis in axes if (each := _input_axes(equation, axis, shape)) is not None]
    if len(by_axis) < len(axes):
        return None
    outers = []
    for input, own in zip(inputs, zip(*by_axis, strict=True), strict=True):
        if all(axis is None or input[axis] == 1 for axis in own):
            outers.append(None)
            continue
        start = own[0] or 0
        if own != (*range(start, start + len(axes)),) or input[start:][: len(axes)] != shape[axes.start : axes.stop]:
            return None
        outers.append(math.prod(input[:start]) * outer // math.prod(shape[: axes.start]))
    return outers


def _input_axes(equation: JaxprEqn, axis: int, shape: tuple[int, ...]) -> list[int | None] | None:
    """Returns each input's axis, if any, that runs along `axis` of the output, or None if that axis is mixed."""
    name, params, inputs = equation.primitive.name, equation.params, [_shape(var) for var in equation.invars]
    same: list[int | None] = [axis if input else None for input in inputs]
    if name in _ELEMENTWISE:
        return same if all(len(input) in (0, len(shape)) for input in inputs) else None
    if name in _REDUCTIONS:
        return [_without(inputs[0], params["axes"])[axis]]
    if name in _ALONG:
        along = params[_ALONG[name]]
        return None if axis in (along if isinstance(along, Sequence) else [along]) else same
    match name:
        case "slice" | "dynamic_slice" | "tile":
            return same if inputs[0][axis] == shape[axis] else None
        case "pad":
            return None if any(params["padding_config"][axis]) else same
        case "transpose":
            return [params["permutation"][axis]]
        case "broadcast_in_dim":
            return [dict(zip(params["broadcast_dimensions"], range(len(inputs[0])), strict=True)).get(axis)]
        case "stack":
            return None if axis == params["axis"] else [axis - (axis > params["axis"])] * len(inputs)
        case "unstack":
            return [_without(inputs[0], [params["axis"]])[axis]]
        case "dot_general":
            contracted, batch = params["dimension_numbers"]
            left, right = (_without(inputs[side], [*contracted[side], *batch[side]]) for side in range(2))
            pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
            return list(pairs[axis])
        case "gather":
            return _gathered_axes(params, inputs[0], axis, shape)
    return None


def _gathered_axes(
    params: Mapping[str, Any], operand: tuple[int, ...], axis: int, shape: tuple[int, ...]
) -> list[int | None] | None:
    """Returns `_input_axes` for a `gather`, whose inputs are the operand and the indices."""
    numbers = params["dimension_numbers"]
    if axis in numbers.offset_dims:
        sliced = _without(operand, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
        own = sliced[numbers.offset_dims.index(axis)]
        return [own, None] if operand[own] == shape[axis] and own not in numbers.start_index_map else None
    of_indices = _without(shape, numbers.offset_dims).index(axis)
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    return [batching.get(of_indices), of_indices]


def _body_outers(bodies: Sequence[Any], outputs: Mapping[int, Outer], rows: int) -> list[Outer] | None:
    """Returns `input_outers` for jaxprs that take the same inputs, or None if an input is needed with two `outer`s."""
    needs = [set().union(*each) for each in zip(*(_needs(body, outputs, rows) for body in bodies), strict=True)]
    return None if any(len(each) > 1 for each in needs) else [next(iter(each), None) for each in needs]


def _needs(body: Any, outputs: Mapping[int, Outer], rows: int) -> list[set[Outer]]:
    """Returns, for each input of a jaxpr, the `outer`s with which the given `outputs` need it."""
    jaxpr = getattr(body, "jaxpr", body)
    needs: dict[Any, set[Outer]] = {}

    def need(var: Any, outer: Outer) -> None:
        if not isinstance(var, Literal):
            needs.setdefault(var, set()).add(outer)

    for index, outer in outputs.items():
        need(jaxpr.outvars[index], outer)
    for equation in reversed(jaxpr.eqns):
        for index, output in enumerate(equation.outvars):
            for outer in needs.get(output, ()):
                outers = None if outer is None else input_outers(equation, index, outer, rows)
                for var, own in zip(equation.invars, outers or [None] * len(equation.invars), strict=True):
                    need(var, own)
    return [needs.get(var, set()) for var in jaxpr.invars]


def _scan_outers(equation: JaxprEqn, output: int, outer: int, rows: int) -> list[Outer] | None:
    """Returns `input_outers` for a scan, which keeps rows apart if it maps over them or if its carry does."""
    body = equation.params["jaxpr"]
    # JAX's versions name the numbers of constants and of carries differently. Only xs and ys gain an axis.
    xs = sum(len(_shape(var)) > aval.ndim for var, aval in zip(equation.invars, body.in_avals, strict=True))
    carries = sum(len(_shape(var)) == aval.ndim for var, aval in zip(equation.outvars, body.out_avals, strict=True))
    constants = len(equation.invars) - carries - xs
    if output >= carries:
        is_map = not carries and outer == 1 and equation.params["length"] == rows
        return [*[None] * constants, *[1] * xs] if is_map else None

    carry_outers: dict[int, Outer] = {output: outer}
    while True:
        needs = _needs(body, carry_outers, rows)[constants : constants + carries]
        if not (more := {i: next(iter(each)) for i, each in enumerate(needs) if each and i not in carry_outers}):
            break
        carry_outers |= more
    outers = _body_outers([body], carry_outers, rows)
    if outers is None or any(outers[constants + carries :]) or any(needs[i] - {own} for i, own in carry_outers.items()):
        return None
    return [carry_outers.get(index - constants, own) for index, own in enumerate(outers)]


def _without(shape: tuple[int, ...], axes: Sequence[int]) -> list[int]:
    """Returns the axes of `shape` that are not in `axes`."""
    return [axis for axis in range(len(shape)) if axis not in axes]


def _shape(var: Any) -> tuple[int, ...]:
    return tuple(var.aval.shape)
