"""A `View` describes a sequence of reshapes and transposes of a *source* array, without moving any data.

Each axis of the source is a product of *factors*, as an axis of 512 is of 8 heads and 64 channels. A view lists the
factors that each of its own axes merges, outermost first. So these are a `[512, D]` source's axes, and those of its
view as `[D, 8, 64]`:

    source    (rows, stride 1, size 512)   (columns, stride 1, size D)
    view      (columns, stride 1, size D)  (rows, stride 64, size 8)  (rows, stride 1, size 64)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

Label = TypeVar("Label")


class Factor(NamedTuple):
    """A `Factor` is `size` positions along one axis of the source, `stride` apart."""

    axis: int  # counted from the end, so that `vmap` changes no factor
    stride: int
    size: int


Factors = tuple[Factor, ...]


@dataclasses.dataclass(frozen=True)
class View:
    """A `View` has the factors of each of its axes. An axis of size one, here or in the source, may have none."""

    axes: tuple[Factors, ...]
    source_rank: int

    @classmethod
    def identity(cls, shape: Sequence[int]) -> View:
        return cls.merging(shape, [(axis,) for axis in range(len(shape))])

    @classmethod
    def merging(cls, shape: Sequence[int], groups: Iterable[Iterable[int]]) -> View:
        """Returns the view that has one axis for each group of the axes of a source of `shape`."""
        rank = len(shape)
        return cls(tuple(tuple(Factor(axis % rank - rank, 1, shape[axis]) for axis in group) for group in groups), rank)

    @classmethod
    def from_lists(cls, lists: Any, shape: Sequence[int]) -> View:
        """Reads what `to_lists` gave. It raises `ValueError` unless that has each value of a source of `shape` once."""
        if not isinstance(lists, list) or not all(isinstance(axis, list) for axis in lists):
            raise ValueError(f"the view {lists} is damaged: it must have a list for each axis")
        for factor in (factor for axis in lists for factor in axis):
            is_triple = isinstance(factor, list) and [*map(type, factor)] == [int] * 3
            if not is_triple or not -len(shape) <= factor[0] < 0 or min(factor[1:]) < 0:
                raise ValueError(f"the view {lists} is damaged: {factor} is not an axis, a stride and a size")
        view, covered = (
            cls(tuple(tuple(Factor(*each) for each in axis) for axis in lists), len(shape)),
            [1] * len(shape),
        )
        fits = True
        for axis, index in reversed(view._in_source_order()):
            factor = view.axes[axis][index]
            fits &= factor.stride == covered[factor.axis]
            covered[factor.axis] *= factor.size
        if not fits or covered != [*shape]:
            raise ValueError(f"the view {lists} is damaged: it does not fit matrices of shape {tuple(shape)}")
        return view

    def to_lists(self) -> list[list[list[int]]]:
        """Returns the factors of each axis as plain lists, which is how files and pickles hold them."""
        return [[[*factor] for factor in factors] for factors in self.axes]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    def along(self, source_axis: int) -> tuple[int, ...]:
        """Returns the axes that run along an axis of the source, from its outermost factor to its innermost."""
        return tuple(dict.fromkeys(factor.axis + len(self.axes) for factor in self.inverse().axes[source_axis]))

    def transpose(self, permutation: Iterable[int]) -> View:
        return View(tuple(self.axes[axis] for axis in permutation), self.source_rank)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """Returns this view in another shape, or None if a new axis would end inside a factor that it cannot divide."""
        if 0 in shape:
            return self if tuple(shape) == self.shape else None
        remaining = list(coalesced(factor for factors in self.axes for factor in factors))
        axes = []
        for size in shape:
            taken = []
            while size > 1:
                factor = remaining.pop(0)
                if size % factor.size:
                    if factor.size % size:
                        return None
                    inner = factor._replace(size=factor.size // size)
                    factor = Factor(factor.axis, inner.stride * inner.size, size)
                    remaining.insert(0, inner)
                taken.append(factor)
                size //= factor.size
            axes.append(tuple(taken))
        return View(tuple(axes), self.source_rank)

    def then(self, other: View) -> View:
        """Returns a view that only merges, transposes, adds and drops whole axes of this one, as one of the source."""
        axes = (tuple(own for factor in factors for own in self.axes[factor.axis]) for factors in other.axes)
        return View(tuple(axes), self.source_rank)

    def of_transposed_source(self) -> View:
        """Returns the same values as a view of the source's `mT`."""
        swapped = {-1: -2, -2: -1}
        axes = (tuple(each._replace(axis=swapped.get(each.axis, each.axis)) for each in axis) for axis in self.axes)
        return View(tuple(axes), self.source_rank)

    def inverse(self) -> View:
        """Returns the source as a view of this view."""
        axes: list[list[Factor]] = [[] for _ in range(self.source_rank)]
        for axis, index in self._in_source_order():
            factor, inner = self.axes[axis][index], self.axes[axis][index + 1 :]
            axes[factor.axis].append(Factor(axis - len(self.axes), size_of(inner), factor.size))
        return View(tuple(map(tuple, axes)), len(self.axes))

    def labels(self, of_source: Sequence[Label]) -> list[Label | None]:
        """Passes a label for each axis of the source, such as its mesh axes, on to the axes that can be sharded alike.

        Such an axis starts with the outermost factor of the source's axis, so that a shard of one is a shard of both.
        """
        outermost = self.outermost()
        return [
            of_source[factors[0].axis] if (axis, 0) in outermost else None for axis, factors in enumerate(self.axes)
        ]

    def outermost(self) -> set[tuple[int, int]]:
        """Returns where the outermost factor of each axis of the source is: its axis here, and its index in that."""
        return {*{self.axes[axis][index].axis: (axis, index) for axis, index in self._in_source_order()[::-1]}.values()}

    def order(self) -> list[int]:
        """Numbers the factors as this view lists them, and returns those numbers in the order of the source."""
        places = self._in_source_order()
        return [*map(sorted(places).index, places)]

    def apply(self, source: jax.Array) -> jax.Array:
        """Reshapes and transposes `source`. An explicit sharding is kept wherever the view's axes can express it.

        A NumPy array stays on the host.
        """
        places = self._in_source_order()
        split = View(tuple((self.axes[axis][index],) for axis, index in places), self.source_rank)
        if places == sorted(places) or source.size == 0:
            return self._reshaped(source, source)
        permutation = sorted(range(len(places)), key=places.__getitem__)
        return self._reshaped(split._reshaped(source, source).transpose(permutation), source)

    def _reshaped(self, x: jax.Array, source: jax.Array) -> jax.Array:
        """Gives `x` this view's shape and the sharding of `source`. JAX infers that of only the simplest reshapes."""
        if isinstance(x, np.ndarray):
            return x.reshape(self.shape)
        sharding = jax.typeof(source).sharding
        if not any(sharding.spec) or source.size == 0:
            return lax.reshape(x, self.shape)

        def dividing(entry: Any, factors: Factors) -> Any:
            names = entry if isinstance(entry, tuple) else (entry,)
            return entry and (None if factors[0].size % math.prod(map(sharding.mesh.shape.get, names)) else entry)

        view = View(tuple(map(coalesced, self.axes)), self.source_rank)
        spec = map(dividing, view.labels(tuple(sharding.spec)), view.axes)
        return lax.reshape(x, self.shape, out_sharding=sharding.update(spec=jax.P(*spec)))

    def _in_source_order(self) -> list[tuple[int, int]]:
        """Returns the axis and the index of each factor, in the row-major order of the source."""
        # A stride is zero outside a factor of size zero. Equal strides belong to factors of size one, and one other.
        keys = {
            (axis, index): (factor.axis, -factor.stride or -math.inf, factor.stride and factor.size == 1)
            for axis, factors in enumerate(self.axes)
            for index, factor in enumerate(factors)
        }
        return sorted(keys, key=keys.__getitem__)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def coalesced(factors: Iterable[Factor]) -> Factors:
    """Drops the factors of size one, and merges those that are neighbours in the source too."""
    merged: list[Factor] = []
    for factor in factors:
        if merged and (merged[-1].axis, merged[-1].stride) == (factor.axis, factor.stride * factor.size):
            merged[-1] = factor._replace(size=merged[-1].size * factor.size)
        elif factor.size != 1:
            merged.append(factor)
    return tuple(merged)
