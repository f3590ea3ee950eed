"""Defines `take`, which dequantizes chosen rows of a table and reads no others."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.array import prepared, regroup, storage
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray, check_quantized
from jax_blockscale.array.view import View
from jax_blockscale.formats import SPECS, Format
from jax_blockscale.ops.core.primitive import Operation, Site
from jax_blockscale.ops.core.report import describe
from jax_blockscale.ops.quantize.lowering import choose_converter, run_dequantize
from jax_blockscale.sharding.axes import Axes, as_spec
from jax_blockscale.sharding.types import mesh_axes_of, resharded, take_along


def take(table: ArrayLike | QuantizedArray, indices: ArrayLike) -> jax.Array:
    """Computes `jnp.take(dequantize(table), indices, axis=0)`, and reads only those rows, of a prepared table too.

    A negative index counts from the end, and one that is out of range gives NaN.

    Args:
        table: a `[V, D]` array that is blocked along D, or one with more axes that are all blocked but V. A plain
            array goes to `jnp.take`.
        indices: integers, in any shape. The result is `[*indices.shape, D]`, in the table's dtype.

    >>> import jax_blockscale as jbs
    >>> take(jbs.quantize(jnp.array([[1.0, 2.0], [3.0, 4.0]]), "mxfp4"), jnp.array([-1, 0, 2]))
    Array([[ 3.,  4.],
           [ 1.,  2.],
           [nan, nan]], dtype=float32)
    """
    rows = checks.index_array(indices, "indices")
    if not isinstance(table, QuantizedArray):
        return _take_plain(checks.array(table, "table"), rows)
    _check_table(table)
    return lookup(table, jnp.where(rows < 0, rows + len(table), rows), math.nan)


def _take_plain(table: jax.Array, rows: jax.Array) -> jax.Array:
    """Computes `jnp.take`, which on explicit mesh axes cannot tell how to shard the rows of sharded indices."""
    if not any(of_rows := mesh_axes_of(jax.typeof(rows))):
        return jnp.take(table, rows, axis=0)
    others = [
        tuple(axis for axis in own if axis not in sum(of_rows, ())) for own in mesh_axes_of(jax.typeof(table))[1:]
    ]
    sharding = NamedSharding(jax.typeof(rows).sharding.mesh, as_spec([*of_rows, *others]))
    return jnp.asarray(table).at[rows].get(mode="fill", out_sharding=sharding)


def lookup(table: QuantizedArray, indices: jax.Array, fill_value: float | None) -> jax.Array:
    """Returns rows as `take` does, but an index outside [0, V) gives `fill_value`, or is clipped if that is None."""
    _check_table(table)
    indices = checks.index_array(indices, "indices")
    if indices.size and not len(table):
        raise IndexError(f"a table of shape {table.shape} has no rows to take")
    if fill_value is None:
        indices, fill_value = indices.clip(0, len(table) - 1), 0
    # The bits are the static argument, since NaN equals nothing and so would never be found in a cache.
    return _bind(table, indices, int(np.array(fill_value, table.dtype).view(_bits_dtype(table))))


def is_table(q: QuantizedArray) -> bool:
    """Tells whether `lookup` takes `q`: whether its blocks run along all its axes but the first."""
    others = [axis for axis in range(1, q.ndim) if q.shape[axis] != 1]
    return q.ndim > 1 and sorted(regroup.blocked_axes(q)) == others and regroup.can_regroup(q)


def _check_table(table: QuantizedArray) -> None:
    if check_quantized(table, "table").ndim < 2:
        raise ValueError(f"table needs at least two axes, [V, D], but its shape is {table.shape}")
    if not is_table(table):
        wanted = 1 if table.ndim == 2 else tuple(range(1, table.ndim))
        raise ValueError(
            f"table of shape {table.shape} is blocked along axis {table.axis}, but take needs blocks along every axis "
            f"after the first; quantize it with axis={wanted}" + (", or pass table.T" if table.ndim == 2 else "")
        )
    checks.countable(len(table), "rows in a table")


@functools.partial(jax.jit, static_argnames="fill_bits")
def _bind(table: QuantizedArray, indices: jax.Array, fill_bits: int) -> jax.Array:
    table = regroup.regrouped(lax.stop_gradient(table), [], [0])
    matrix = storage.without_view(table)
    rows = _take(storage.without_order(matrix), indices, fill_bits=fill_bits)
    if matrix.order is not None:
        rows = take_along(rows, jnp.argsort(matrix.order), -1)
    # Where the indices and the table are sharded over one mesh axis, the indices were gathered. Undo that.
    of_indices, of_length = mesh_axes_of(jax.typeof(indices)), mesh_axes_of(jax.typeof(rows))[-1]
    rows = resharded(rows, [*of_indices, tuple(axis for axis in of_length if axis not in sum(of_indices, ()))])
    return View(View.identity(rows.shape).axes[:-1] + storage.view(table).axes[1:], rows.ndim).apply(rows)


def _rows_type(table: QuantizedArray, indices: jax.Array, fill_bits: int) -> jax.ShapeDtypeStruct:
    *batch, _, length = table.shape
    shape = *jnp.broadcast_shapes(tuple(batch), indices.shape[: len(batch)]), *indices.shape[len(batch) :], length
    return jax.ShapeDtypeStruct(shape, table.dtype)


def _axes(rows: jax.ShapeDtypeStruct, table: QuantizedArray, indices: jax.Array, fill_bits: int) -> Axes:
    names = " ".join(f"index{axis}" for axis in range(indices.ndim - (table.ndim - 2)))
    operands = (table, indices), ("rows length", names)
    return Axes.of(operands, (rows, f"{names} length"), f"rows length {names}", pinned_axis="rows")


def _implement(table: QuantizedArray, indices: jax.Array, fill_bits: int, site: Site) -> jax.Array:
    backend = choose_converter("take", table, table.format, None, site, indices=describe(indices))
    result, (*batch, count, length) = _rows_type(table, indices, fill_bits), table.shape
    if not result.size:
        return jnp.zeros(result.shape, result.dtype)

    shape, own = result.shape[:-1], indices - site.shards.index("rows") * count
    leading = (jnp.minimum(lax.broadcasted_iota(jnp.int32, shape, axis), size - 1) for axis, size in enumerate(batch))
    position = [each.ravel() for each in (*leading, jnp.broadcast_to(own.clip(0, count - 1), shape))]
    packed = jax.tree.map(lambda leaf: leaf[:, 0], jax.vmap(_packed_row, (None, 0))(table, position))
    format = table.format if SPECS[table.format].block_rows == 1 else Format.FP8_1X128
    rows = storage.wrap(packed, format, length=length, axis=-1, dtype=table.dtype)
    values = run_dequantize(backend, rows, table.dtype).reshape(result.shape)

    # The shards' rows are summed as integers, which keeps the sign of a zero.
    bits = jnp.where(((own >= 0) & (own < count))[..., None], lax.bitcast_convert_type(values, _bits_dtype(table)), 0)
    bits = site.shards.reduce(bits, (), site.shards.axes("rows"))
    is_inside = (indices >= 0) & (indices < count * site.shards.count("rows"))
    return lax.bitcast_convert_type(jnp.where(is_inside[..., None], bits, bits.dtype.type(fill_bits)), table.dtype)


def _packed_row(table: QuantizedArray, position: list[jax.Array]) -> Packed:
    """Returns the leaves of a matrix of one row, given an index for each of the table's axes but the last."""
    leaves, spec, layout = storage.leaves(table), storage.spec(table), storage.layout(table)
    if isinstance(leaves, prepared.Prepared):
        assert layout is not None
        *_, rows, length = table.shape
        return prepared.unprepare_row(leaves, position, spec, layout, (rows, length), storage.padded_shards(table))
    *leading, row = position
    return Packed.of(
        prepared.row_of(leaves.data, position),
        prepared.row_of(leaves.scales, (*leading, row // spec.block_rows)),
        prepared.row_of(leaves.tensor_scale, position),
        prepared.row_of(leaves.zero_points, position),
    )


def _bits_dtype(table: QuantizedArray) -> np.dtype:
    return np.dtype(f"uint{8 * table.dtype.itemsize}")


_take = Operation("take", _rows_type, _implement, _axes)
