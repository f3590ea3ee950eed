"""This module runs an epilogue so that an M-grouped matmul's rows in no group reach no result or derivative.

`row_mask` is true for the rows that are *kept*, which are those in a group. rowwise.py defines `outer`.

Zeroing a result's other rows is not enough for its derivatives. Their cotangent is zero, but the function may not be
finite there, as a normalization is not, and zero times NaN would be summed into the gradient of whatever the rows
share. So each masked value is computed from guarded inputs, by the row-wise equations that lead to it.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_blockscale.fusion import graph, rowwise
from jax_blockscale.fusion.graph import Equation, Value
from jax_blockscale.fusion.rowwise import Outer

Use = tuple[Value, Outer]  # one array may be needed both by row and as a whole


class _Step(NamedTuple):
    equation: Equation
    inputs: list[Use]
    output: Use


class _Path(NamedTuple):
    """A `_Path` holds the row-wise steps that lead to a masked value, and the arrays that they start from."""

    steps: list[_Step]
    sources: list[Use]


def run(
    equations: Sequence[Equation],
    known: dict[Value, Any],
    targets: Iterable[Value],
    masked: Mapping[Value, int],
    row_mask: jax.Array,
) -> None:
    """Computes the targets into `known`. Each `masked` value, given with its `outer`, is zero in rows not kept."""
    needed, paths, plain = set(targets), {}, set()
    for equation in reversed(equations):
        for value in needed.intersection(equation.outputs, masked):
            paths[value] = path = _path_to(value, equations, masked, row_mask)
            needed = needed - {value} | {source for source, _ in path.sources}
        if equation.has_effects or not needed.isdisjoint(equation.outputs):
            plain.add(equation)
            needed.update(equation.inputs)

    for equation in equations:
        if equation in plain:
            graph.run([equation], known)
        for value in filter(paths.__contains__, equation.outputs):
            result = _follow(paths[value], known, row_mask)[value, masked[value]]
            known[value] = _where(row_mask, masked[value], result, jnp.zeros_like(result))


def _path_to(target: Value, equations: Sequence[Equation], masked: Mapping[Value, int], row_mask: jax.Array) -> _Path:
    """Follows `target` backward through row-wise equations, stopping at other masked values."""
    steps: list[_Step] = []
    needs: dict[Value, dict[Outer, None]] = {target: {masked[target]: None}}  # ordered, so that traces repeat
    for equation in reversed(equations):
        if equation.name == "pvary" and not _varies_as(equation.inputs[0].aval, row_mask):
            continue
        for index, value in enumerate(equation.outputs):
            for outer in [*filter(None, needs.get(value, ()))] if value is target or value not in masked else ():
                if (outers := rowwise.input_outers(equation.source, index, outer, len(row_mask))) is not None:
                    steps.append(_Step(equation, [*zip(equation.inputs, outers, strict=True)], (value, outer)))
                    del needs[value][outer]
                    for input, own in steps[-1].inputs:
                        needs.setdefault(input, {})[own] = None
    return _Path(steps[::-1], [(value, outer) for value, outers in needs.items() for outer in outers])


def _follow(path: _Path, known: Mapping[Value, Any], row_mask: jax.Array) -> dict[Use, Any]:
    """Runs a path, with guards on the sources that need them, and returns every array along it."""
    arrays = {use: known[use[0]] for use in path.sources}
    if path.steps and any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
        uses = [use for use, array in arrays.items() if _needs_guard(use, array, row_mask)]
        guarded = _guard(tuple(outer for _, outer in uses), row_mask, [arrays[use] for use in uses])
        arrays.update(zip(uses, guarded, strict=True))
    for equation, inputs, output in path.steps:
        arrays[output] = equation.bind([arrays[use] for use in inputs])[equation.outputs.index(output[0])]
    return arrays


def _needs_guard(use: Use, array: Any, row_mask: jax.Array) -> bool:
    value, outer = use
    if outer is None or len(row_mask) == 1:  # the guard would change only the array's tangent
        return isinstance(array, jax.core.Tracer) and _varies_as(value.aval, row_mask)
    return not jax.dtypes.issubdtype(value.aval.dtype, jax.dtypes.extended) and _varies_as(value.aval, row_mask)


def _varies_as(aval: Any, row_mask: jax.Array) -> bool:
    """Tells whether `aval` varies across every manual mesh axis that `row_mask` does.

    In `shard_map`, masking any other array would change its type.
    """
    return bool(jax.typeof(row_mask).manual_axis_type.varying <= aval.manual_axis_type.varying)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard(outers: tuple[Outer, ...], row_mask: jax.Array, arrays: list[Any]) -> list[Any]:
    """Returns `arrays` unchanged. Under differentiation, it zeroes their tangents in the rows that are not kept.

    Where the rows share an array that is differentiated, those rows also become copies of one that is kept. The
    function is then as finite in them as it is in that one.
    """
    return arrays


@functools.partial(_guard.defjvp, symbolic_zeros=True)
def _guard_jvp(outers: tuple[Outer, ...], primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    row_mask, arrays = primals[0], _guard(outers, *primals)
    perturbed = [not isinstance(t, SymbolicZero) and t.dtype != jax.float0 for t in tangents[1]]
    if any(is_perturbed and outer is None for is_perturbed, outer in zip(perturbed, outers, strict=True)):
        arrays = [x if outer is None else _filled(row_mask, outer, x) for x, outer in zip(arrays, outers, strict=True)]
    changes = zip(tangents[1], perturbed, outers, strict=True)
    return arrays, [
        _where(row_mask, outer, t, jnp.zeros_like(t)) if is_perturbed else t for t, is_perturbed, outer in changes
    ]


def _filled(row_mask: jax.Array, outer: int, x: jax.Array) -> jax.Array:
    """Returns `x` with each row that is not kept replaced by the first row that is.

    That row is picked by a masked sum, which unlike a slice works on rows that are sharded.
    """
    rows = len(row_mask)
    axes = rowwise.row_axes(x.shape, outer, rows)
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    by_rows = x.reshape(*before, outer // math.prod(before), rows, -1, *after)
    only = _where(jnp.arange(rows) == row_mask.argmax(), outer, lax.stop_gradient(by_rows), jnp.zeros_like(by_rows))
    row = only.sum(axis=axes.start + 1, keepdims=True).astype(x.dtype)
    return _where(row_mask, outer, by_rows, row).reshape(x.shape)


def _where(row_mask: jax.Array, outer: Outer, x: jax.Array, others: jax.Array) -> jax.Array:
    """Returns `x` in the kept rows and `others` elsewhere. An array that the rows share is kept if any row is."""
    if outer is None or len(row_mask) == 1:
        return jnp.where(row_mask.any(), x, others)
    axes = rowwise.row_axes(x.shape, outer, len(row_mask))
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    repeats = outer // math.prod(x.shape[: axes.start])
    mask = lax.broadcast_in_dim(row_mask, (repeats, len(row_mask), math.prod(shape) // repeats // len(row_mask)), [1])
    return jnp.where(mask.reshape(shape), x, others)
