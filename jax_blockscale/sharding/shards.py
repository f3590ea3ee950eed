"""Which mesh axes cut which of an operation's axes, and what one shard knows of the others."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_blockscale.sharding.axes import Axes, Cuts, MeshAxes, Names, by_name


@dataclasses.dataclass(frozen=True)
class Shards:
    """By default there is one, and it is the whole."""

    sizes: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)  # of the mesh's axes
    cuts: Mapping[str | None, MeshAxes] = dataclasses.field(default_factory=dict)
    scattered: Mapping[str | None, MeshAxes] = dataclasses.field(default_factory=dict)  # by the sum, in addition

    @classmethod
    def choose(
        cls, axes: Axes, sizes: Mapping[Hashable, int], operands: Sequence[Cuts], results: Sequence[Cuts] = ()
    ) -> Shards:
        """The cuts that move the least, given how the operands lie and how the results should."""
        early = len(operands) - axes.late
        present = by_name(axes.operands[:early], operands[:early])
        wanted = [*axes.wanted, *by_name(axes.results[: len(results)], results)]
        late = by_name(axes.operands[early:], operands[early:])
        pieces, followers = dict(axes.pieces), dict(axes.follows)
        cuts: dict[str | None, MeshAxes] = {}

        def fitting(name: str, asked: MeshAxes, free: Iterable[Hashable], count: int = 1) -> MeshAxes:
            taken = tuple(axis for axis in asked if axis in free)
            while pieces[name] % (count * math.prod(sizes[axis] for axis in taken)):
                taken = taken[:-1]
            return taken

        for proposals in ([each for each in present if each in wanted or each[0] == axes.stays], present, wanted, late):
            for name, asked in sorted(proposals, key=lambda each: list(pieces).index(followers.get(each[0], each[0]))):
                if not cuts.get(name := followers.get(name, name)):
                    cuts[name] = fitting(name, asked, sizes.keys() - {axis for cut in cuts.values() for axis in cut})
        for name, leader in followers.items():
            if name in pieces and fitting(name, cuts.get(leader, ()), sizes) == cuts.get(leader):
                cuts[name] = cuts[leader]

        kept = {name for names in axes.results for name in names}
        summed = {axis for name, cut in cuts.items() if name not in kept for axis in cut}
        scattered: dict[str | None, MeshAxes] = {}
        for name, asked in wanted if axes.scatters else ():
            own = cuts.get(name, ())
            is_in_sum = not axes.late or any(name in names for names in axes.operands[:early])
            if is_in_sum and name not in scattered and asked[: len(own)] == own:
                scattered[name] = fitting(name, asked[len(own) :], summed, math.prod(sizes[axis] for axis in own))
                summed -= {*scattered[name]}
        return cls(sizes, cuts, scattered)

    @property
    def after_sum(self) -> Shards:
        cuts = {name: self.axes(name) + self.scattered.get(name, ()) for name in (*self.cuts, *self.scattered)}
        return Shards(self.sizes, cuts)

    @property
    def used(self) -> MeshAxes:
        return tuple(dict.fromkeys(self.axes(*self.cuts)))

    def axes(self, *names: str | None) -> MeshAxes:
        return tuple(axis for name in names for axis in self.cuts.get(name, ()))

    def count(self, name: str | None) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes(name))

    def shape(self, whole: tuple[int, ...], names: Names) -> tuple[int, ...]:
        return tuple(size // self.count(name) for size, name in zip(whole, names, strict=True))

    def index(self, *names: str) -> jax.Array | int:
        return lax.axis_index(self.axes(*names)) if self.axes(*names) else 0

    def place(self) -> jax.Array | int:
        """A number that no other shard has."""
        return lax.axis_index(self.used) if self.used else 0

    def sum(self, partial: jax.Array, names: Names, over: MeshAxes) -> jax.Array:
        """Of the shards that differ `over` these mesh axes. The result lies as `after_sum` says."""
        remaining = over
        for axis, name in enumerate(names):
            if scattered := self.scattered.get(name):
                partial = lax.psum_scatter(partial, scattered, scatter_dimension=axis, tiled=True)
                remaining = tuple(each for each in remaining if each not in scattered)
        return lax.psum(partial, remaining) if remaining else partial

    def operand_specs(self, axes: Axes) -> tuple[PartitionSpec, ...]:
        early = len(axes.operands) - axes.late
        return (*map(self._spec, axes.operands[:early]), *map(self.after_sum._spec, axes.operands[early:]))

    def result_specs(self, axes: Axes) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.after_sum._spec, axes.results))

    def _spec(self, names: Names) -> PartitionSpec:
        return PartitionSpec(*(self.axes(name) or None for name in names))
