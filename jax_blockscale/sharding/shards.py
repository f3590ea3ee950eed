"""Which mesh axes cut which of an operation's axes, and what one shard knows of the others."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_blockscale.sharding.axes import Axes, Cuts, MeshAxes, Names, as_spec, by_name

Requests = Sequence[tuple[str, MeshAxes]]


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
        settled = [(name, cut) for name, cut in present if (name, cut) in wanted or name == axes.stays]
        cuts = _granted(axes, sizes, [settled, present, wanted, by_name(axes.operands[early:], operands[early:])])
        return cls(sizes, cuts, _scattered(axes, sizes, cuts, wanted) if axes.scatters else {})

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
        return as_spec(map(self.axes, names))


def _granted(axes: Axes, sizes: Mapping[Hashable, int], rounds: Iterable[Requests]) -> dict[str | None, MeshAxes]:
    """Each name gets what is still free of the first cut that it can have."""
    pieces, leaders, free = dict(axes.pieces), dict(axes.follows), set(sizes)
    cuts: dict[str | None, MeshAxes] = {}
    for requests in rounds:
        for name in pieces:
            for asked in (cut for asker, cut in requests if leaders.get(asker, asker) == name):
                cuts[name] = cuts.get(name) or _fitting(asked, free, pieces[name], sizes)
                free -= {*cuts[name]}
    for name, leader in axes.follows:
        if name in pieces and (cut := cuts.get(leader, ())) == _fitting(cut, sizes, pieces[name], sizes):
            cuts[name] = cut
    return cuts


def _scattered(
    axes: Axes, sizes: Mapping[Hashable, int], cuts: Mapping[str | None, MeshAxes], wanted: Requests
) -> dict[str | None, MeshAxes]:
    """The mesh axes of a sum, shared out among the results' axes that want them."""
    kept = {name for names in axes.results for name in names}
    in_sum = {name for names in axes.operands[: -axes.late] for name in names} if axes.late else kept
    free = {axis for name, cut in cuts.items() if name not in kept for axis in cut}
    scattered: dict[str | None, MeshAxes] = {}
    for name, asked in wanted:
        own = cuts.get(name, ())
        if name in in_sum and name not in scattered and asked[: len(own)] == own:
            pieces = dict(axes.pieces)[name] // math.prod(sizes[axis] for axis in own)
            scattered[name] = _fitting(asked[len(own) :], free, pieces, sizes)
            free -= {*scattered[name]}
    return scattered


def _fitting(asked: MeshAxes, free: Container[Hashable], pieces: int, sizes: Mapping[Hashable, int]) -> MeshAxes:
    taken = tuple(axis for axis in asked if axis in free)
    while pieces % math.prod(sizes[axis] for axis in taken):
        taken = taken[:-1]
    return taken
