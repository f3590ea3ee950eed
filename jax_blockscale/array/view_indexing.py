"""`index_view` indexes an array that is a view: it indexes the stored matrices, and finds the view of the result."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jax_blockscale.array import indexing, quantized, storage
from jax_blockscale.array.arrangement import Arrangement
from jax_blockscale.array.quantized import QuantizedArray

# Each axis of a result has a name: that of the part which it keeps, ("new", position) or ("gathered", axis).
Name = Hashable
Named = list[tuple[tuple[Name, ...], Any]]  # an index, each of whose entries has the names of what it applies to


def index_view(q: QuantizedArray, index: Any) -> QuantizedArray:
    index = index if isinstance(index, tuple) else (index,)
    entries, own = indexing.one_per_axis(index, q.ndim), Arrangement.of(q)
    named = _named(entries, q, own)
    if (leading := _leading(entries, q)) is not None:
        return jax.tree.map(lambda leaf: leaf[leading], q)

    by_part: dict[Any, Any] = {part: entry for parts, entry in named if entry is not None for part in parts}
    indexed = [part for part, entry in by_part.items() if not indexing.is_whole(entry)]
    own = own.including(indexed)
    cut_rows = [position for position, part in enumerate(own.rows) if part in indexed]
    # An indexed part needs an axis of the matrices to itself.
    opened = own.with_outermost(own.rows[: cut_rows[-1] + 2]) if cut_rows else own
    stored: Named = [(tuple(group), by_part[group[0]] if group else slice(None)) for group in opened.groups]
    matrices = opened.matrices(q)[tuple(entry for _, entry in stored)]

    axes = _result_axes(named, indexing.gathers_in_place(index))
    groups = _result_axes(stored, indexing.gathers_in_place([entry for _, entry in stored]))
    if matrices.ndim == 1 and axes == groups and len(axes[0]) == 1:
        return matrices
    names = [name for axis in axes for name in axis]
    sizes: dict[Name, int] = {**dict(enumerate(own.sizes))}
    sizes |= {group[0]: size for group, size in zip(groups, matrices.shape, strict=True) if len(group) == 1}

    def arranged(stacked: Sequence[Name], rows: Sequence[Name]) -> Arrangement:
        parts = [[*map(names.index, axis)] for axis in axes]
        numbered = ([*map(names.index, group)] for group in (stacked, rows, groups[-1]))
        return Arrangement(parts, tuple(sizes.get(name, 1) for name in names), *numbered)

    outer, rows = [name for (name,) in groups[:-2]], groups[-2] if len(groups) > 1 else ()
    result = arranged(outer, rows).viewed(matrices)
    if not cut_rows:
        return result
    still_stacked = [name for name in outer if name in own.stacked]
    return arranged(still_stacked, [*(name for name in outer if name not in still_stacked), *rows]).apply(result)


def _named(entries: Sequence[Any], q: QuantizedArray, own: Arrangement) -> Named:
    """Names the entries of an index of `q`, after checking that they leave the blocked axes whole."""
    named: Named = []
    axes = iter(range(-q.ndim, 0))
    for position, entry in enumerate(entries):
        if entry is None:
            named.append(((("new", position),), None))
            continue
        parts = own.parts[axis := next(axes)]
        if any(part in own.blocked for part in parts):
            indexing.check_whole(entry, q.shape, axis)
            entry = slice(None)
        named.append((tuple(parts), entry))
    return named


def _leading(entries: Sequence[Any], q: QuantizedArray) -> tuple[Any, ...] | None:
    """Returns the index of the leaves, if `entries` touch only the first axes of `q`, which its leaves have too."""
    end = len(entries) - q.ndim + storage.shared_axes(q)
    is_leading = all(map(indexing.is_whole, entries[end:]))
    return tuple(entries[:end]) if is_leading else None


def _result_axes(index: Named, in_place: bool) -> list[tuple[Name, ...]]:
    """Returns the names in each axis of the result. The axes of index arrays come first, unless `in_place`."""
    gathers = [position for position, (_, entry) in enumerate(index) if indexing.gathers(entry)]
    axes = [names for names, entry in index if not indexing.gathers(entry)]
    rank = max((np.ndim(index[position][1]) for position in gathers), default=0)
    at = gathers[0] if gathers and in_place else 0
    return [*axes[:at], *((("gathered", axis),) for axis in range(rank)), *axes[at:]]


quantized.Operations.index_view = index_view
