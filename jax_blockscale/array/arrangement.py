"""An `Arrangement` lets a function of stored matrices serve any view of them: it takes the view off, and puts it back.

It counts in *parts*. Each axis of an array is one part, unless it is blocked and spans several stored axes, as the
first of an `[E * D, F]` array that is stored as `[E, F, D]` does. Such an axis has a part for each of its factors.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

from jax_blockscale.array import regroup, storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.array.view import View


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """An `Arrangement` says which parts of an array are stacked, which are rows, and which are blocked."""

    parts: list[list[int]]  # those of each axis, outermost first
    sizes: tuple[int, ...]  # that of each part
    stacked: list[int]  # this and the next two are in the order of storage, and may leave out parts of size one
    rows: list[int]
    blocked: list[int]

    @classmethod
    def of(cls, q: QuantizedArray) -> Arrangement:
        split, parts = _split(q)
        stacked, rows = regroup.stacked_axes(split), regroup.row_axes(split)
        blocked = [part for part in storage.view(split).along(regroup.LENGTH) if part not in rows]
        return cls(parts, split.shape, stacked, rows, blocked)

    @property
    def groups(self) -> list[list[int]]:
        """Returns the parts of each axis of the matrices."""
        return [*([part] for part in self.stacked), self.rows, self.blocked]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return View.merging(self.sizes, self.groups).shape

    def stored_axis(self, part: int) -> int:
        return next(axis for axis, group in enumerate(self.groups) if part in group)

    def has_blocks_of(self, other: Arrangement | None) -> bool:
        """Tells whether the arrays have the same parts, and blocks that run along the same ones in the same order."""
        if other is None or (self.parts, self.sizes) != (other.parts, other.sizes):
            return False
        own, others = ([part for part in each.blocked if self.sizes[part] != 1] for each in (self, other))
        return own == others

    def including(self, parts: Iterable[int]) -> Arrangement:
        """Adds to the rows those of `parts` that have size one and are left out, so that they may grow."""
        missing = [part for part in parts if not any(part in group for group in self.groups)]
        return dataclasses.replace(self, rows=missing + self.rows)

    def with_outermost(self, parts: Sequence[int]) -> Arrangement:
        """Stacks as few of the rows' parts as leave none of `parts` inside another."""
        first = max((self.rows.index(part) for part in parts if part in self.rows), default=0)
        return dataclasses.replace(self, stacked=self.stacked + self.rows[:first], rows=self.rows[first:])

    def with_innermost(self, part: int) -> Arrangement:
        """Makes a part that is not blocked the innermost of the rows."""
        stacked, rows = ([each for each in parts if each != part] for parts in (self.stacked, self.rows))
        return dataclasses.replace(self, stacked=stacked, rows=[*rows, part])

    def resized(self, shape: Sequence[int]) -> Arrangement | None:
        """Returns the arrangement of an array of `shape`, or None if growing to that would move values between blocks.

        Only the outermost part of an axis may change, and of the blocked parts only the outermost.
        """
        sizes = [*self.sizes]
        for (outermost, *inner), size in zip(self.parts, shape, strict=True):
            if step := math.prod(sizes[part] for part in inner):
                sizes[outermost] = size // step
        changed = [part for part in self.blocked if sizes[part] != self.sizes[part]]
        outer = self.blocked[: self.blocked.index(changed[-1])] if changed else []
        if View.merging(sizes, self.parts).shape != tuple(shape) or any(sizes[part] != 1 for part in outer):
            return None
        return dataclasses.replace(self, sizes=tuple(sizes))

    def matrices(self, q: QuantizedArray) -> QuantizedArray:
        """Returns the matrices of `q` in this arrangement. It must have these blocks, but may have any sizes."""
        return storage.without_view(regroup.regrouped(_split(q)[0], self.stacked, self.rows))

    def viewed(self, matrices: QuantizedArray) -> QuantizedArray:
        """Returns the array that has these matrices. No data moves."""
        split = View.merging(self.sizes, self.groups).inverse()
        return storage.with_view(matrices, split.then(View.merging(self.sizes, self.parts)))

    def apply(self, q: QuantizedArray) -> QuantizedArray:
        """Returns an array of these sizes and blocks, stored in this arrangement."""
        return self.viewed(self.matrices(q))


def stored_like(q: QuantizedArray, other: QuantizedArray) -> QuantizedArray | None:
    """Returns `q` as the same view of its matrices that `other` is, or None if it cannot be. They have one shape."""
    if storage.shape(q) == storage.shape(other) and storage.view(q) == storage.view(other):
        return q
    own, wanted = Arrangement.of(q), Arrangement.of(other)
    if not own.has_blocks_of(wanted):
        return None
    matrices = wanted.matrices(q)
    is_same = (matrices.shape, storage.view(wanted.viewed(matrices))) == (storage.shape(other), storage.view(other))
    return storage.viewed_as(matrices, other) if is_same else None


def with_outermost(q: QuantizedArray, axes: Sequence[int]) -> QuantizedArray:
    """Does what `regroup.with_outermost` does, also where a blocked axis has several parts."""
    split, parts = _split(q)
    regrouped = regroup.with_outermost(split, [parts[axis][0] for axis in axes])
    return q if regrouped is split else regroup.viewed(regrouped, View.merging(split.shape, parts))


def with_first_stacked(q: QuantizedArray, axis: int) -> QuantizedArray:
    """Returns `q` with `axis`, which is not blocked, as the first axis of its leaves."""
    split, parts = _split(q)
    return regroup.viewed(regroup.with_first_stacked(split, parts[axis]), View.merging(split.shape, parts))


def _split(q: QuantizedArray) -> tuple[QuantizedArray, list[list[int]]]:
    """Returns `q` with an axis for each part, and the parts of each of its own axes."""
    if regroup.can_regroup(q):
        return q, [[axis] for axis in range(q.ndim)]
    view, blocked, count = storage.view(q), regroup.blocked_axes(q), itertools.count()
    split = [
        [(factor,) for factor in factors] if axis in blocked else [factors] for axis, factors in enumerate(view.axes)
    ]
    parts = [[next(count) for _ in own] for own in split]
    return storage.with_view(q, View(tuple(itertools.chain(*split)), view.source_rank)), parts
