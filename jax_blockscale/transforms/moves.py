"""These rules keep a weight packed through the equations that only cast it, move it or take parts of it.

Each takes an equation and its inputs, and returns its outputs or raises `MustExpand`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jax_blockscale.array import arrangement, regroup, storage
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.formats import SPECS
from jax_blockscale.fusion.graph import Equation, ranges_taken
from jax_blockscale.ops.placement import partition_specs
from jax_blockscale.ops.quantize.take import lookup
from jax_blockscale.sharding.types import varying_over
from jax_blockscale.transforms import equations
from jax_blockscale.transforms.weight import MustExpand, Weight, is_packed, typed_as


def move(equation: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs one of `equations.MOVES` on inputs among which there is a weight."""
    if equation.name == "optimization_barrier":
        return lax.optimization_barrier(list(inputs))
    if equation.name == "device_put":
        return [
            _placed(x, device, jax.device_put) for x, device in zip(inputs, equation.params["devices"], strict=True)
        ]
    weight, *others = inputs
    if is_packed(weight) and equation.name in _SHARDINGS:
        parameter, put = _SHARDINGS[equation.name]
        return [_placed(weight, equation.params[parameter], put)]
    if equation.name == equations.CAST and not equations.is_float_cast(equation.source):
        raise MustExpand(f"it is cast to {equation.params['new_dtype']}")
    if not is_packed(weight):
        return _move_plain(equation, weight, others)
    results = _RULES[equation.name](equation, weight.array, *others)
    return [
        Weight(result, output.aval.dtype, weight.name)
        if isinstance(result, QuantizedArray)
        else typed_as(result, output.aval)
        for result, output in zip(results, equation.outputs, strict=True)
    ]


def _move_plain(equation: Equation, weight: Weight, others: Sequence[Any]) -> Sequence[Any]:
    results = equation.bind([weight.array, *others])
    if equation.name in equations.INDEXINGS and equations.is_lookup(equation.source):
        return results
    return [Weight(result, result.dtype, weight.name) for result in results]


def _cast(equation: Equation, q: QuantizedArray) -> list[QuantizedArray]:
    """Leaves the array with the narrowest dtype that it has had, which is what expanding it must round to."""
    dtype = equation.params["new_dtype"]
    return [storage.with_dtype(q, dtype) if dtype.itemsize < q.dtype.itemsize else q]


def _reshape(equation: Equation, q: QuantizedArray) -> list[QuantizedArray]:
    if (view := equations.view_after(equation.source, storage.view(q))) is None:
        raise MustExpand("it is repeated, or reshaped across its blocks")
    return [storage.with_view(q, view)]


def _slice(equation: Equation, q: QuantizedArray) -> list[QuantizedArray]:
    def part(ranges: Sequence[range]) -> QuantizedArray:
        result: QuantizedArray | None = q
        for axis, taken in enumerate(ranges):
            if result is not None and len(taken) != q.shape[axis]:
                is_range = len(taken) == 1 or (len(taken) > 1 and taken.step == 1)
                result = regroup.sliced(result, axis, taken[0], taken[-1] + 1) if is_range else None
        if result is None:
            raise MustExpand("it is sliced with a stride, or inside its blocks")
        return result

    parts = [*map(part, ranges_taken(equation.source))]
    if equation.name != "unstack":
        return parts
    others = [[axis] for axis in range(q.ndim) if axis != equation.params["axis"]]
    return [regroup.viewed(each, View.merging(each.shape, others)) for each in parts]


def _index(equation: Equation, q: QuantizedArray, *indices: jax.Array) -> list[Any]:
    """Looks rows up in a table, or takes matrices from a stack."""
    indexing = equations.indexing_of(equation.source)
    if indexing is None or indexing.axis in regroup.blocked_axes(q):
        raise MustExpand("it is indexed by other than single positions along one axis that is not blocked")
    axis, output = indexing
    positions, fill_value = positions_of(equation, axis, indices)
    others = [each for each in range(q.ndim) if each != axis]

    table = View.merging(q.shape, [[axis], others])
    if (rows := regroup.as_matrices(regroup.viewed(q, table), -1)) is not None:
        values = lookup(rows, positions, fill_value)
        return [output.apply(values.reshape(*values.shape[:-1], *(q.shape[each] for each in others)))]

    # Where it fills, `jnp.take` gives all ones or NaN, which every scale reads as NaN but one layout's.
    if fill_value is not None and (not math.isnan(fill_value) or storage.layout(q) is Layout.FP8):
        raise MustExpand('it is indexed with a fill value; use mode="clip"')
    q = arrangement.with_first_stacked(q, axis)
    q = regroup.viewed(q, View.merging(q.shape, [[each] for each in (axis, *others)]))
    return [regroup.viewed(jax.tree.map(lambda leaf: _take(leaf, positions, fill_value is not None), q), output)]


def _take(leaf: jax.Array, positions: jax.Array, fills: bool) -> jax.Array:
    if positions.ndim == 0 and not fills:  # unlike a gather, XLA hands this to a kernel in place
        return lax.dynamic_index_in_dim(leaf, positions, keepdims=False, allow_negative_indices=False)
    own, of_positions = jax.typeof(leaf).sharding, jax.typeof(positions).sharding
    is_sharded = any((*own.spec, *of_positions.spec))
    sharding = own.update(spec=jax.P(*of_positions.spec, *own.spec[1:])) if is_sharded else None
    return leaf.at[positions].get(mode="fill" if fills else "clip", wrap_negative_indices=False, out_sharding=sharding)


def positions_of(equation: Equation, axis: int, indices: Sequence[jax.Array]) -> tuple[jax.Array, float | None]:
    """Returns the positions along `axis`, and what one that is out of range gives: a fill value, or None to clip."""
    if equation.name == "dynamic_slice":
        return jnp.asarray(indices[axis]), None
    columns = list(jnp.unstack(indices[0], axis=-1))
    positions = columns.pop(equation.params["dimension_numbers"].start_index_map.index(axis))
    if equation.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
        return positions, None
    for start in columns:  # a whole axis fits only from its start
        positions = jnp.where(start == 0, positions, equation.inputs[0].shape[axis])
    return positions, float(equation.params["fill_value"])


def _all_gather(equation: Equation, q: QuantizedArray) -> list[QuantizedArray]:
    """Gathers the shards of a weight, as FSDP does inside `shard_map`."""
    axis, params = equation.params["all_gather_dimension"], equation.params
    q = arrangement.with_outermost(q, [axis])
    view, spec = storage.view(q), SPECS[q.format]
    block = view.labels([*[1] * view.source_rank, spec.block_rows, spec.block or 1])[axis]
    if (
        not params["tiled"]
        or not block
        or len(view.axes[axis]) > 1
        or storage.shape(q)[view.axes[axis][0].axis] % block
    ):
        raise MustExpand("it is gathered along a new axis, or from shards that end inside a block")

    def gather(leaf: jax.Array, leaf_axis: int, _: Any) -> jax.Array:
        leaf = varying_over(leaf, params["axis_name"])
        return equation.source.primitive.bind(leaf, **params | {"all_gather_dimension": leaf_axis})

    return [regroup.mapped_along(q, axis, equation.outputs[0].shape[axis], gather)]


def _placed(x: Any, sharding: Any, put: Callable[[Any, Any], Any]) -> Any:
    """Applies a sharding to a weight's leaves. It changes no value, so one that they cannot take is left out."""
    if not is_packed(x) or not isinstance(sharding, NamedSharding):
        return put(x, sharding)
    try:
        shardings = partition_specs(x.array, sharding)
    except ValueError:
        return x
    return x.with_array(put(x.array, shardings))


_SHARDINGS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "sharding_constraint": ("sharding", lax.with_sharding_constraint),
    "reshard": ("dst_sharding", jax.sharding.reshard),
}
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    equations.CAST: _cast,
    **dict.fromkeys(equations.IDENTITIES, lambda equation, q: [q]),
    **dict.fromkeys(equations.RESHAPES, _reshape),
    **dict.fromkeys(equations.SLICES, _slice),
    **dict.fromkeys(equations.INDEXINGS, _index),
    **dict.fromkeys(equations.ALL_GATHERS, _all_gather),
}
