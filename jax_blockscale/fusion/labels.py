"""These functions follow the accumulator's axes through the operations that only rearrange an array.

A value has a *label* for each of its axes: the accumulator's axis that it runs along, counted from the end, or None
where its size is one.
"""

from collections.abc import Sequence

Labels = tuple[int | None, ...]

ROW, COLUMN = -2, -1
PARITY = 0  # the label of the last axis after a reshape to [..., N / 2, 2]


def fitted(labels: Sequence[int | None], shape: tuple[int, ...]) -> Labels:
    """Returns the labels of an array of `shape` that broadcasts against one with `labels`. A scalar has none."""
    return tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=False))


def reshaped(labels: Labels, old: tuple[int, ...], new: tuple[int, ...]) -> Labels | None:
    """Returns the labels after a reshape from `old` to `new`, or None unless only axes of size one differ."""
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    remaining = iter(_without_none(labels))
    return tuple(None if size == 1 else next(remaining) for size in new)


def is_transposed(labels: Labels) -> bool:
    return ROW in labels and COLUMN in labels and labels.index(COLUMN) < labels.index(ROW)


def storage_order(labels: Labels, rank: int) -> list[int]:
    """Returns the accumulator's axes in the order in which a kernel reads or writes a value with `labels`."""
    return [*range(-rank, ROW), *((COLUMN, ROW) if is_transposed(labels) else (ROW, COLUMN))]


def is_in_storage_order(labels: Labels, rank: int) -> bool:
    return _without_none(labels) == [axis for axis in storage_order(labels, rank) if axis in labels]


def _without_none(labels: Labels) -> list[int]:
    return [label for label in labels if label is not None]
