"""These functions change which of a quantized array's axes its leaves have, and cut it along one, without requantizing.

An axis of the array is *stacked* if the leaves have it as a leading axis. Otherwise it is part of the rows, or of the
blocked axis. Splitting or merging whole tiles of rows moves no data. Anything finer goes through the packed form.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from jax_blockscale.array import orders, storage
from jax_blockscale.array.packed import scales_by_row
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.reordered import OrderError
from jax_blockscale.array.view import Factor, Factors, View, coalesced, size_of
from jax_blockscale.formats import SPECS, Format

LENGTH, ROWS = -1, -2  # the last axes of the stored matrices


def viewed(q: QuantizedArray, view: View) -> QuantizedArray:
    """Applies a view that keeps each axis of `q` whole. No data moves."""
    return storage.with_view(q, storage.view(q).then(view))


def blocked_axes(q: QuantizedArray) -> tuple[int, ...]:
    """Returns the axes of `q` that its blocks run along, outermost first. None of them has size one."""
    return tuple(axis for axis in storage.view(q).along(LENGTH) if q.shape[axis] != 1)


def stacked_axes(q: QuantizedArray) -> list[int]:
    """Returns the axes of `q` that are stacked, in the order of the leaves."""
    view = storage.view(q)
    stacked = (axis for source_axis in range(view.source_rank - 2) for axis in view.along(source_axis))
    return [axis for axis in dict.fromkeys(stacked) if all(factor.axis < ROWS for factor in view.axes[axis])]


def can_regroup(q: QuantizedArray) -> bool:
    """Tells whether the blocked axis of the matrices is made of whole axes of `q`, as `regrouped` needs it to be."""
    view, blocked = storage.view(q), blocked_axes(q)
    factors = coalesced(factor for axis in blocked for factor in view.axes[axis])
    return [factor.axis for factor in factors] in ([], [LENGTH])


def blocks_described(q: QuantizedArray) -> str:
    """Says how `q` is blocked, for an error."""
    if can_regroup(q):
        return f"blocked along axis {q.axis}"
    return f"a reshape of matrices of shape {storage.shape(q)}, and so blocked along only a part of axis {q.axis}"


def regrouped(q: QuantizedArray, stacked: Sequence[int], rows: Sequence[int]) -> QuantizedArray:
    """Returns `q` with a leading axis of its leaves for each of the `stacked` axes, and the `rows` axes as its rows.

    Its other axes must be the blocked ones, or have size one.
    """
    view, matrices = storage.view(q), storage.without_view(q)
    others = [axis for axis in range(q.ndim) if axis not in (*stacked, *rows)]
    blocked = [axis for axis in view.along(LENGTH) if axis in others] or others
    groups = [*([axis] for axis in stacked), rows]
    move = [coalesced(factor for axis in group for factor in view.axes[axis]) for group in groups]
    if [*map(coalesced, View.identity(matrices.shape).axes[:-1])] != move:
        matrices = _moved(matrices if _keeps_tiles(matrices, move[-1]) else _row_by_row(matrices), move)
    return storage.with_view(matrices, View.merging(q.shape, [*groups, blocked]).inverse())


def as_matrices(q: QuantizedArray, axis: int) -> QuantizedArray | None:
    """Returns `q` as kernels take it, with no view but `mT`, or None unless its blocks run along `axis`: -1 or -2."""
    if not storage.has_view(q):
        return q if q.axis == axis else None
    if q.ndim < 2 or not can_regroup(q) or blocked_axes(q) not in ((), (q.ndim + axis,)):
        return None
    if storage.shape(q)[LENGTH] != q.shape[axis]:
        return None
    matrices = storage.without_view(regrouped(q, range(q.ndim - 2), [q.ndim - 3 - axis]))
    return matrices if axis == LENGTH else matrices.mT


def as_vector(q: QuantizedArray) -> QuantizedArray | None:
    """Returns an array of one axis with no view, or None unless it is stored as one row."""
    if not storage.has_view(q):
        return q
    row = as_matrices(viewed(q, View.merging(q.shape, [[], [0]])), LENGTH)
    return None if row is None else row[0]


def with_first_stacked(q: QuantizedArray, axes: Sequence[int]) -> QuantizedArray:
    """Returns `q` with `axes`, which are not blocked, as the first axes of its leaves."""
    stacked = [*axes, *(axis for axis in stacked_axes(q) if axis not in axes)]
    return regrouped(q, stacked, [axis for axis in row_axes(q) if axis not in axes])


def row_axes(q: QuantizedArray) -> list[int]:
    """Returns the axes of `q` that are neither stacked nor blocked, in the order of the rows."""
    others = (*stacked_axes(q), *blocked_axes(q))
    view = storage.view(q)
    spanning = (axis for axis, factors in enumerate(view.axes) if size_of(factors) != 1)
    return [axis for axis in dict.fromkeys((*view.along(ROWS), *spanning)) if axis not in others]


def with_outermost(q: QuantizedArray, axes: Sequence[int]) -> QuantizedArray:
    """Returns `q` with each of `axes` that is not blocked as a stacked axis or as the outermost of the rows.

    The leaves can then be cut along those axes.
    """
    view, blocked = storage.view(q), blocked_axes(q)
    leading = view.labels([True] * view.source_rank)
    if not can_regroup(q) or all(axis in blocked or (leading[axis] and len(view.axes[axis]) == 1) for axis in axes):
        return q
    rows = row_axes(q)
    first = max((rows.index(axis) for axis in axes if axis in rows), default=0)
    stacked = [*stacked_axes(q), *rows[:first]]
    return regrouped(q, [*stacked, *(axis for axis in axes if axis not in (*stacked, *rows, *blocked))], rows[first:])


def mapped_along(
    q: QuantizedArray, axis: int, size: int, function: Callable[[jax.Array, int, Callable[[int], int]], jax.Array]
) -> QuantizedArray:
    """Returns `q` with `size` positions along `axis`, which must be outermost and be resized by whole tiles or blocks.

    `function(leaf, leaf_axis, scaled)` resizes one leaf. `scaled` turns a count of positions into the leaf's.
    """
    if q.order is not None and axis in blocked_axes(q):
        raise OrderError("it has an order, so no range of its blocked axis is a range of its blocks")
    view = storage.view(q)
    (factor,), (leaves, tree) = view.axes[axis], jax.tree.flatten(q)

    def resized(leaf: jax.Array, labels: tuple[bool | None, ...]) -> jax.Array:
        if True not in labels:
            return leaf
        return function(leaf, own := labels.index(True), lambda count: count * leaf.shape[own] // factor.size)

    labels = storage.labels_by_leaf(q, [each == axis for each in range(q.ndim)])
    result: QuantizedArray = jax.tree.unflatten(tree, map(resized, leaves, labels))
    assert result.shape[axis] == size
    return result


def sliced(q: QuantizedArray, axis: int, start: int, stop: int) -> QuantizedArray | None:
    """Returns a range of `q` along `axis`, or None if that would cut a block."""
    if (start, stop) == (0, q.shape[axis]):
        return q

    def is_aligned(q: QuantizedArray) -> bool:
        step = q.shape[axis] // (storage.max_shards(q)[axis] or 1)
        return len(storage.view(q).axes[axis]) == 1 and start % step == stop % step == 0

    def cut(leaf: jax.Array, leaf_axis: int, scaled: Callable[[int], int]) -> jax.Array:
        return lax.slice_in_dim(leaf, scaled(start), scaled(stop), axis=leaf_axis)

    def row_by_row(q: QuantizedArray) -> QuantizedArray:
        return storage.with_view(_row_by_row(storage.without_view(q)), storage.view(q))

    # Types alone decide, so that a slice that cannot be taken leaves nothing in the trace.
    for stored in (lambda q: with_outermost(q, [axis]), lambda q: row_by_row(with_outermost(q, [axis]))):
        if is_aligned(q) or is_aligned(jax.eval_shape(stored, q)):
            return mapped_along(stored(q), axis, stop - start, cut)
    return None


def _keeps_tiles(matrices: QuantizedArray, rows: Factors) -> bool:
    """Tells whether new `rows` are the old ones, or consist of whole tiles or square blocks of those."""
    count, padding = matrices.shape[ROWS], storage.row_padding(matrices)
    if rows == coalesced([Factor(ROWS, 1, count)]) or padding.multiple == 1:
        return True
    is_innermost = bool(rows) and (rows[-1].axis, rows[-1].stride) == (ROWS, 1)
    return is_innermost and padding.shard_size is None and rows[-1].size % padding.multiple == 0


def _row_by_row(matrices: QuantizedArray) -> QuantizedArray:
    """Returns the matrices packed, with scales of its own for each row."""
    packed, block_rows = matrices.to_packed(), SPECS[matrices.format].block_rows
    packed = packed._replace(scales=scales_by_row(packed.scales, block_rows, matrices.shape[ROWS]))
    format = matrices.format if block_rows == 1 else Format.FP8_1X128
    columns = storage.wrap(packed, format, length=matrices.shape[LENGTH], axis=LENGTH, dtype=matrices.dtype)
    return storage.with_order(columns, matrices.order)


def _moved(matrices: QuantizedArray, move: Sequence[Factors]) -> QuantizedArray:
    """Returns matrices whose axes before the blocked one have the factors in `move`."""
    rows, rank = matrices.shape[ROWS], matrices.ndim

    def of_leaf(leaf: jax.Array) -> jax.Array:
        # A leaf may count its rows in tiles or blocks, and has axes of its own after them.
        count = leaf.shape[rank + ROWS]

        def own(factor: Factor) -> Factor:
            axis, stride, size = factor
            if axis == ROWS and count != rows:
                stride, size = (1, size * count // rows) if stride == 1 else (stride * count // rows, size)
            return Factor(axis + rank - leaf.ndim, stride, size)

        axes = [tuple(map(own, factors)) for factors in move]
        if rows == 1 and count != 1:
            axes[-1] = (Factor(ROWS + rank - leaf.ndim, 1, count),)
        return View((*axes, *View.identity(leaf.shape).axes[rank - 1 :]), leaf.ndim).apply(leaf)

    order = None if matrices.order is None else orders.moved(matrices.order, move[:-1], move[-1])
    return storage.with_order(jax.tree.map(of_leaf, storage.without_order(matrices)), order)
