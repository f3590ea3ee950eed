"""This module is the package's internal interface to how a `QuantizedArray` is stored.

The class's public members describe the values that an array stands for. These functions tell and change how those
values are stored: the leaves, their layout and their padding. No other module touches the class's private members.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N, Layout
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.padding import ShardPadding
from jax_blockscale.array.prepared import (
    Prepared,
    RepackToPacked,
    RepackToPrepared,
    prepare_leaves,
    repack_to_packed,
    repack_to_prepared,
    unprepare_leaves,
)
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.reordered import NO_ORDER, OrderError, ReorderedArray
from jax_blockscale.array.view import View
from jax_blockscale.formats import Format, Spec

Label = TypeVar("Label")


def wrap(packed: Packed, format: Format, *, length: int, axis: int, dtype: np.dtype) -> QuantizedArray:
    """Builds an array around packed leaves, without checking them. `length` is the blocked axis's, before padding."""
    return QuantizedArray._wrap(packed, format, length=length, axis=axis, dtype=dtype)


def fields(q: QuantizedArray) -> dict[str, Any]:
    """Returns what `from_fields` needs beside the packed leaves, as plain values. Stored data holds these keys."""
    _refuse_order(q)
    return q._fields()


def from_fields(packed: Packed, fields: Mapping[str, Any]) -> QuantizedArray:
    return QuantizedArray._from_fields(packed, fields)


def leaves(q: QuantizedArray) -> Packed | Prepared:
    """Returns the leaves of `q` in the layout that it has. It refuses an array that has an order."""
    return q._storage


def _refuse_order(q: QuantizedArray) -> None:
    """Guards the functions whose callers go on to read `to_packed`, which says nothing of an order."""
    if q.order is not None:
        raise OrderError(NO_ORDER)


def codes(q: QuantizedArray) -> jax.Array:
    """Returns the leaf that holds the codes, whose sharding is that of the matrices."""
    return leaves(without_order(q))[0]


def with_leaves(q: QuantizedArray, leaves: Packed | Prepared) -> QuantizedArray:
    """Returns `q` with other leaves, which must have its layout and its padding."""
    return with_order(q._replace(leaves), q.order)


def without_order(q: QuantizedArray) -> QuantizedArray:
    """Returns the stored columns of `q` as an ordinary array. The caller must account for `q.order`."""
    return q._columns if isinstance(q, ReorderedArray) else q


def with_order(columns: QuantizedArray, order: jax.Array | None) -> QuantizedArray:
    """Undoes `without_order`. It does not check the order."""
    return columns if order is None else columns._with_order(order)


def with_dtype(q: QuantizedArray, dtype: np.dtype) -> QuantizedArray:
    """Returns `q` with another default dtype for `dequantize`. The leaves do not change."""
    return q._with_metadata(dtype=dtype)


def spec(q: QuantizedArray) -> Spec:
    """Returns the spec of the format of `q`, with the type of its own scales."""
    return q._metadata.spec


def layout(q: QuantizedArray) -> Layout | None:
    """Returns the layout that `q` is prepared in, or None if it is packed."""
    return q._layout


def is_prepared(q: QuantizedArray) -> bool:
    return q._is_prepared


def shape(q: QuantizedArray) -> tuple[int, ...]:
    """Returns the shape of `q` with the blocked axis last, `[..., rows, length]`, without padding."""
    return q._stored_shape


def view(q: QuantizedArray) -> View:
    """Returns `q` as a view of `matrices(q)`."""
    own = q._view
    return View(own.axes, max(own.source_rank, 2))


def has_view(q: QuantizedArray) -> bool:
    """Tells whether `q` is any other view of its matrices than themselves or their `mT`. No kernel takes such a one."""
    return q._metadata.view is not None


def shared_axes(q: QuantizedArray) -> int:
    """Returns the number of first axes of `q` that are also the first axes of its leaves, before their rows."""
    own = q._metadata.view
    return max(len(shape(q)) - max(2, 0 if own is None else own.source_rank), 0)


def matrices(q: QuantizedArray) -> QuantizedArray:
    """Returns the matrices that `q` stores, `[..., rows, length]`. A vector has one row. It refuses an order."""
    _refuse_order(q)
    return without_view(q)


def without_view(q: QuantizedArray) -> QuantizedArray:
    """Returns `matrices(q)`, also if `q` has an order, which they keep."""
    stored = q._with_metadata(axis=-1, view=None)
    if len(shape(q)) > 1:
        return stored
    return with_order(jax.tree.map(lambda leaf: leaf[None], without_order(stored)), q.order)


def with_view(q: QuantizedArray, view: View) -> QuantizedArray:
    """Returns another view of `matrices(q)`. No data moves."""
    return without_view(q)._with_view(view)


def viewed_as(stored: QuantizedArray, q: QuantizedArray) -> QuantizedArray:
    """Views an array of the stored shape of `q` as `q` views its own matrices."""
    return stored._with_metadata(axis=q._metadata.axis, view=q._metadata.view)


def on_matrices(function: Callable[[QuantizedArray], QuantizedArray], q: QuantizedArray) -> QuantizedArray:
    """Applies a function that keeps the shape and takes no view or order, such as a repack, to any array."""
    return with_order(viewed_as(function(without_order(q)._with_metadata(view=None)), q), q.order)


def row_padding(q: QuantizedArray) -> ShardPadding:
    return q._metadata.row_padding


def padded_shards(q: QuantizedArray) -> tuple[int, int]:
    """Returns the number of separately padded shards along the rows and along the blocked axis."""
    *_, rows, length = (1, *shape(q))
    return q._metadata.row_padding.num_shards(rows), q._metadata.length_padding.num_shards(length)


def max_shards(q: QuantizedArray) -> tuple[int, ...]:
    """Returns, for each axis of `q`, a number that its count of shards must divide unless it is repacked first."""
    *leading, rows, length = (1, *shape(q))
    last = q._metadata.row_padding.max_shards(rows), q._metadata.length_padding.max_shards(length)
    if not has_view(q):
        return (*leading, *(last if q.axis == -1 else last[::-1]))[1:]
    own = view(q)
    by_axis = zip(own.labels((*leading, *last)), own.axes, strict=True)
    return tuple(1 if most is None else math.gcd(most, factors[0].size) for most, factors in by_axis)


def stored_labels(q: QuantizedArray, labels: Sequence[Label | None]) -> Sequence[Label | None]:
    """Turns a label for each axis of `q` into one for each axis of its matrices, as `View.labels` does."""
    if has_view(q):
        return q._view.inverse().labels(labels)
    return labels if q.axis == -1 else (*labels[:-2], labels[-1], labels[-2])


def labels_by_leaf(q: QuantizedArray, labels: Sequence[Label | None]) -> list[tuple[Label | None, ...]]:
    """Turns a label for each axis of `q`, such as its mesh axes, into a label for each axis of each leaf."""
    *rows, length = stored_labels(q, labels)
    if q.order is not None:
        return [*labels_by_leaf(without_order(q), labels), (*rows[:-1], None)]
    own, whole = spec(q), (*rows, length)
    scales, tensor_scale = whole if own.block else (*rows, None), [tuple(rows)] * own.has_tensor_scale
    if not is_prepared(q):
        return [whole, scales, *tensor_scale, *[scales] * own.has_zero_points]
    return [(*whole, None), tuple(rows), *tensor_scale, *[scales] * own.has_float_scales]


def in_layout(q: QuantizedArray, layout: Layout | None) -> QuantizedArray:
    """Returns `q` in `layout`, or packed for None. The repack runs in plain JAX, on each shard where it lies."""
    return q._in_layout(layout)


def prepare_local(
    q: QuantizedArray,
    layout: Layout,
    num_shards: tuple[int, int] = (1, 1),
    repack: RepackToPrepared = repack_to_prepared,
    length_mesh_axes: tuple[Hashable, ...] = (),
) -> QuantizedArray:
    """Prepares a packed array that lies on one device, or one shard of one. `prepare_leaves` explains the arguments."""
    assert isinstance(q._storage, Packed)
    own, (*_, rows, length) = spec(q), shape(q)
    return q._replace(
        prepare_leaves(q._storage, own, layout, num_shards, repack, length_mesh_axes),
        row_padding=ShardPadding.of(rows, math.lcm(own.block_rows, TILE_N), num_shards[0]),
        length_padding=ShardPadding.of(length, math.lcm(own.block or 1, TILE_K), num_shards[1]),
        layout=layout,
    )


def unprepare_local(q: QuantizedArray, repack: RepackToPacked = repack_to_packed) -> QuantizedArray:
    """Returns the packed form of an array that lies on one device, or of one shard of one."""
    if isinstance(leaves(q), Packed):
        return q
    *_, rows, length = shape(q)
    packed = unprepare_leaves(q._storage, spec(q), layout(q), (rows, length), padded_shards(q), repack)
    return viewed_as(wrap(packed, q.format, length=length, axis=-1, dtype=q.dtype), q)
