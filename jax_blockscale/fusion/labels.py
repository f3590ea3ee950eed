"""These functions follow the accumulator's axes through the operations that only rearrange an array.

A value has a *label* for each of its axes: the factors of the accumulator's axes that it runs along, major first. An
axis of size one has none. Factors that could be one are always merged, so equal labels mean equal places. Once the even
or the odd columns have been taken, factors of the columns count pairs.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ROW, COLUMN = -2, -1


class Factor(NamedTuple):
    """A `Factor` is the index `i // stride % size`, where i runs along one of the accumulator's axes."""

    axis: int  # counted from the end
    stride: int
    size: int


Label = tuple[Factor, ...]
Labels = tuple[Label, ...]


def whole(axis: int, size: int) -> Label:
    """Returns the label of all of an accumulator's axis."""
    return () if size == 1 else (Factor(axis, 1, size),)


def shape_of(labels: Labels) -> tuple[int, ...]:
    return tuple(math.prod(factor.size for factor in label) for label in labels)


def fitted(labels: Sequence[Label], shape: tuple[int, ...]) -> Labels:
    """Returns the labels of an array of `shape` that broadcasts against one with `labels`. A scalar has none."""
    return tuple(() if size == 1 else label for label, size in zip(labels, shape, strict=False))


def runs_along(labels: Iterable[Label], axis: int) -> bool:
    return any(factor.axis == axis for label in labels for factor in label)


def flattened(labels: Labels) -> Label:
    """Returns the label after a reshape to one axis."""
    merged: list[Factor] = []
    for factor in itertools.chain(*labels):
        if merged and merged[-1][:2] == (factor.axis, factor.stride * factor.size):
            factor = factor._replace(size=merged.pop().size * factor.size)
        merged.append(factor)
    return tuple(merged)


def differ_only_in_ones(old: Sequence[int], new: Sequence[int]) -> bool:
    return [size for size in old if size != 1] == [size for size in new if size != 1]


def reshaped(labels: Labels, old: tuple[int, ...], new: tuple[int, ...]) -> Labels | None:
    """Returns the labels after a reshape from `old` to `new`, or None if some axis is then no product of factors."""
    if differ_only_in_ones(old, new):
        kept = filter(None, labels)
        return tuple(() if size == 1 else next(kept) for size in new)
    if 0 in old:
        return None
    remaining, result = list(flattened(labels)), []
    for size in new:
        label = []
        while size > 1:
            factor = remaining.pop(0)
            if factor.size > size and factor.size % size == 0:
                remaining.insert(0, minor := factor._replace(size=factor.size // size))
                factor = Factor(factor.axis, minor.stride * minor.size, size)
            elif size % factor.size:
                return None
            label.append(factor)
            size //= factor.size
        result.append(tuple(label))
    return tuple(result)


def adjacent_columns(label: Label) -> int:
    """Returns how many neighbouring columns an axis with `label` runs along before it jumps."""
    return label[-1].size if label and label[-1][:2] == (COLUMN, 1) else 1


def with_adjacent_columns(labels: Labels, axis: int, count: int) -> Labels:
    """Returns the labels once each run of neighbouring columns along `axis` has been replaced by `count` elements."""
    old = adjacent_columns(labels[axis])
    others = [*labels[:axis], labels[axis][:-1], *labels[axis + 1 :]]
    result = [tuple(f._replace(stride=f.stride // old * count) if f.axis == COLUMN else f for f in x) for x in others]
    result[axis] = flattened((result[axis], whole(COLUMN, count)))
    return tuple(result)


def is_transposed(labels: Labels) -> bool:
    """Tells whether a value has both rows and columns, and all of its columns come first."""
    axes = [factor.axis for label in labels for factor in label if factor.axis >= ROW]
    return ROW in axes and COLUMN in axes and COLUMN not in axes[axes.index(ROW) :]
