"""These functions follow the accumulator's axes through the operations that only rearrange an array.

A value is a `View` of the accumulator, and the *label* of each of its axes lists that axis's factors. Labels are always
coalesced, so equal labels mean equal places. Once the even or the odd columns have been taken, factors of the columns
count pairs.
"""

from collections.abc import Iterable, Sequence

from jax_blockscale.array.view import Factor, Factors, View, coalesced

ROW, COLUMN = -2, -1

Label = Factors
Labels = tuple[Label, ...]


def whole(axis: int, size: int) -> Label:
    """Returns the label of all of an accumulator's axis."""
    return () if size == 1 else (Factor(axis, 1, size),)


def fitted(labels: Sequence[Label], shape: tuple[int, ...]) -> Labels:
    """Returns the labels of an array of `shape` that broadcasts against one with `labels`. A scalar has none."""
    return tuple(() if size == 1 else label for label, size in zip(labels, shape, strict=False))


def runs_along(labels: Iterable[Label], axis: int) -> bool:
    return any(factor.axis == axis for label in labels for factor in label)


def differ_only_in_ones(old: Sequence[int], new: Sequence[int]) -> bool:
    return [size for size in old if size != 1] == [size for size in new if size != 1]


def reshaped(labels: Labels, old: tuple[int, ...], new: tuple[int, ...]) -> Labels | None:
    """Returns the labels after a reshape from `old` to `new`, or None if some axis is then no product of factors."""
    if differ_only_in_ones(old, new):
        kept = filter(None, labels)
        return tuple(() if size == 1 else next(kept) for size in new)
    view = View(labels, source_rank=0).reshape(new)
    return None if view is None else view.axes


def adjacent_columns(label: Label) -> int:
    """Returns how many neighbouring columns an axis with `label` runs along before it jumps."""
    return label[-1].size if label and label[-1][:2] == (COLUMN, 1) else 1


def with_adjacent_columns(labels: Labels, axis: int, count: int) -> Labels:
    """Returns the labels once each run of neighbouring columns along `axis` has been replaced by `count` elements."""
    old = adjacent_columns(labels[axis])
    others = [*labels[:axis], labels[axis][:-1], *labels[axis + 1 :]]
    result = [tuple(f._replace(stride=f.stride // old * count) if f.axis == COLUMN else f for f in x) for x in others]
    result[axis] = coalesced([*result[axis], Factor(COLUMN, 1, count)])
    return tuple(result)


def interleaved(labels: Labels, axis: int) -> Labels:
    """Returns the labels of a value for each pair of columns, once `axis`, of size one, holds both of each pair."""
    doubled = [tuple(f._replace(stride=2 * f.stride) if f.axis == COLUMN else f for f in label) for label in labels]
    return (*doubled[:axis], whole(COLUMN, 2), *doubled[axis + 1 :])


def is_transposed(labels: Labels) -> bool:
    """Tells whether a value has both rows and columns, and all of its columns come first."""
    axes = [factor.axis for label in labels for factor in label if factor.axis >= ROW]
    return ROW in axes and COLUMN in axes and COLUMN not in axes[axes.index(ROW) :]
