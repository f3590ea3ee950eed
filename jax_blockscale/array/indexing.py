"""These functions split a NumPy-style index of a quantized array into indices for its leaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_WHOLE = slice(None)


def is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == _WHOLE


def is_scalar(index: Any) -> bool:
    return not isinstance(index, slice) and index is not None and np.ndim(index) == 0


def gathers(entry: Any) -> bool:
    """Tells whether an entry of an index is an integer or an array, which NumPy calls an advanced index."""
    return not (isinstance(entry, slice) or entry is None or entry is Ellipsis)


def gathers_in_place(index: Sequence[Any]) -> bool:
    """Tells whether the entries that gather are neighbours. Otherwise their axes come first in the result."""
    positions = [position for position, entry in enumerate(index) if gathers(entry)]
    return not positions or positions[-1] - positions[0] < len(positions)


def check_whole(entry: Any, shape: tuple[int, ...], axis: int) -> None:
    if not isinstance(entry, slice) or entry.indices(shape[axis]) != (0, shape[axis], 1):
        raise IndexError(f"axis {axis} of shape {shape} is blocked and cannot be indexed; dequantize it first")


def split(index: Any, shape: tuple[int, ...], axis: int) -> tuple[tuple[Any, ...], Any]:
    """Returns the index of the leading axes and the index of the rows. The blocked `axis` must be left whole.

    Where a new axis follows the rows, it is the rows' index, and their own is among the leading ones.
    """
    entries = one_per_axis(index if isinstance(index, tuple) else (index,), len(shape))
    check_whole(entries.pop(axis), shape, axis)
    if len(shape) == 1:
        return tuple(entries), _WHOLE

    *leading, row = entries
    if axis == -2 and row is None:
        raise IndexError("a new axis cannot go between the last two")
    if axis == -2 and not isinstance(row, slice):
        fancy = [entry for entry in entries if entry is not None and not isinstance(entry, slice)]
        if np.ndim(row) > 1 or (len(fancy) > 1 and not all(map(is_scalar, fancy))):
            raise IndexError("this index would move the blocked axis; index one axis at a time, or index q.mT")
    return tuple(leading), row


def block_index(row: Any, block_rows: int, rows: int) -> Any:
    """Returns the index of the scales that go with the index `row`, or None if `row` splits their blocks."""
    if block_rows == 1:
        return row
    if isinstance(row, slice):
        start, stop, step = row.indices(rows)
        if step == 1 and start % block_rows == 0 and (stop % block_rows == 0 or stop == rows):
            return slice(start // block_rows, -(-stop // block_rows))
    return None


def one_per_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    """Returns `index` with a full slice for each axis that it leaves out or covers by an ellipsis."""
    if any(np.ndim(entry) != 1 and getattr(entry, "dtype", type(entry)) == np.dtype(bool) for entry in index):
        raise IndexError("a boolean index must have one axis")
    ellipses = [i for i, entry in enumerate(index) if entry is Ellipsis]
    missing = ndim - sum(entry is not None and entry is not Ellipsis for entry in index)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of {ndim} axes")
    at = ellipses[0] if ellipses else len(index)
    return [*index[:at], *[_WHOLE] * missing, *index[at + 1 :]]
