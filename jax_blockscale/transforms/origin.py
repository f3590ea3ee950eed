"""Defines `Origin`, which relates a value to the parameter that it is a part of."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from jax_blockscale.array.view import Factor, Factors, View, coalesced, size_of
from jax_blockscale.ops.matmul.contraction import Contraction

_POSITIONS = 0  # the `axis` of factors that count a gather's positions, which no parameter has


@dataclasses.dataclass(frozen=True)
class Origin:
    """An `Origin` describes a value as a `view` of a parameter, from which factors may have been indexed or cut."""

    leaf: int
    shape: tuple[int, ...]  # the parameter's
    view: View
    stacked: Factors = ()  # the factors that have been indexed, in that order
    cut: Factors = ()  # the whole factors of which a slice or a shard has left a part

    @classmethod
    def of(cls, leaf: int, shape: tuple[int, ...]) -> Origin:
        return cls(leaf, shape, View.identity(shape))

    def viewed(self, view: View | None) -> Origin | None:
        return None if view is None else dataclasses.replace(self, view=view)

    def indexed(self, axis: int) -> Origin:
        """Returns one position along `axis`, without that axis."""
        view = self.view.transpose(each for each in range(len(self.view.axes)) if each != axis)
        return dataclasses.replace(self, view=view, stacked=(*self.stacked, *self.view.axes[axis]))

    def taken(self, axis: int, output: View) -> Origin:
        """Returns what an `Indexing` gives."""
        rest, sizes = self.indexed(axis), output.inverse().shape
        positions = tuple((Factor(_POSITIONS, 1, size),) for size in sizes[: len(sizes) - len(rest.view.axes)])
        return dataclasses.replace(rest, view=View(positions + rest.view.axes, self.view.source_rank).then(output))

    def sliced(self, ranges: Sequence[range]) -> Origin | None:
        if any(len(taken) > 1 and taken.step != 1 for taken in ranges):
            return None
        axes, stacked = list(self.view.axes), self.stacked
        for axis, taken in enumerate(ranges):
            if len(taken) == 1 < size_of(axes[axis]):
                stacked, axes[axis] = (*stacked, *axes[axis]), ()
        view = View(tuple(axes), self.view.source_rank)
        return dataclasses.replace(self, view=view, stacked=stacked).resized([*map(len, ranges)])

    def resized(self, shape: Sequence[int]) -> Origin | None:
        """Returns a range or a shard of each axis, or what gathers such shards. Only outermost factors can change."""
        axes, cut = list(self.view.axes), self.cut
        for axis, size in enumerate(shape):
            if size != size_of(axes[axis]):
                if not axes[axis] or size % (inner := size_of(axes[axis][1:])):
                    return None
                cut, axes[axis] = (*cut, axes[axis][0]), (axes[axis][0]._replace(size=size // inner), *axes[axis][1:])
        return dataclasses.replace(self, view=View(tuple(axes), self.view.source_rank), cut=cut)

    def matrices(self, labels: Contraction) -> View | None:
        """Returns the parameter as the `[..., N, K]` matrices that this value's product reads in place, if any do."""

        def factors(is_in_x: bool, is_in_result: bool) -> list[Factor]:
            kinds = ((label in labels.x, label in labels.result) for label in labels.w)
            axes = (axis for axis, kind in zip(self.view.axes, kinds, strict=True) if kind == (is_in_x, is_in_result))
            return [*itertools.chain(*axes)]

        batch, n, k = factors(True, True), factors(False, True), factors(True, False)
        if 0 in self.shape or any(factor.axis == _POSITIONS for factor in k):
            return None
        groups = [*([factor] for factor in (*self.stacked, *batch)), n, k]
        *stacked, rows, length = map(self._merged, self._whole(groups))
        if (missing := self._missing([*itertools.chain(*stacked, rows, length)])) is None or size_of(length) == 1:
            return None
        return View((*filter(None, stacked), *((factor,) for factor in missing), rows, length), len(self.shape))

    def _merged(self, factors: Sequence[Factor]) -> Factors:
        """Coalesces factors, but keeps one that is a whole axis of size one, so that a plain matrix stays one."""
        own = [factor for factor in factors if factor.axis != _POSITIONS]
        return coalesced(own) or tuple(factor for factor in own if self.shape[factor.axis] == 1)[:1]

    def _whole(self, groups: list[list[Factor]]) -> list[list[Factor]]:
        """Grows the outermost of the factors that lie in each one that was cut, to that one's end."""
        for whole in reversed(self.cut):
            end = whole.stride * whole.size
            inside = [x for group in groups for x in group if x.axis == whole.axis and x.stride < end]
            if outer := max(inside, key=lambda factor: (factor.stride, factor.size), default=None):
                grown = outer._replace(size=max(outer.size, end // outer.stride))
                groups = [[grown if factor == outer else factor for factor in group] for group in groups]
        return groups

    def _missing(self, factors: Sequence[Factor]) -> list[Factor] | None:
        """Returns the parameter's other factors, or None if these do not divide its axes."""
        missing = []
        for axis, size in enumerate(self.shape, -len(self.shape)):
            reached, own = 1, sorted(factor for factor in factors if factor.axis == axis)
            for _, stride, count in (*own, Factor(axis, size, 1)):
                if stride % reached:
                    return None
                missing += [Factor(axis, reached, stride // reached)] * (stride > reached)
                reached = stride * count
        return missing
