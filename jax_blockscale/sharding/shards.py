"""Chooses the mesh axes that shard each of an operation's named axes, and tells a shard where it lies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_blockscale.sharding.axes import Axes, MeshAxes, MeshAxesByDim, Names, as_spec, by_name

Requests = Sequence[tuple[str, MeshAxes]]  # axis names, each with the mesh axes that are asked for it


@dataclasses.dataclass(frozen=True)
class Shards:
    """`Shards` says how one call of an operation is divided among devices. The default is one shard, the whole."""

    sizes: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)  # the size of each mesh axis
    mesh_axes: Mapping[str | None, MeshAxes] = dataclasses.field(default_factory=dict)  # those that shard each name
    # The further mesh axes over which a reduce-scatter shards each name of the results.
    scattered: Mapping[str | None, MeshAxes] = dataclasses.field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        axes: Axes,
        sizes: Mapping[Hashable, int],
        operands: Sequence[MeshAxesByDim],
        results: Sequence[MeshAxesByDim] = (),
    ) -> Shards:
        """Chooses the shards that move the least data, given the operands' shardings and those asked of the results."""
        pre_reduce = len(operands) - axes.post_reduce_operands
        present = by_name(axes.operands[:pre_reduce], operands[:pre_reduce])
        out_sharding = [*axes.out_sharding, *by_name(axes.results[: len(results)], results)]
        settled = [
            (name, entry) for name, entry in present if (name, entry) in out_sharding or name == axes.pinned_axis
        ]
        mesh_axes = _assign_mesh_axes(
            axes, sizes, [settled, present, out_sharding, by_name(axes.operands[pre_reduce:], operands[pre_reduce:])]
        )
        return cls(
            sizes,
            mesh_axes,
            _assign_scattered_axes(axes, sizes, mesh_axes, out_sharding) if axes.may_reduce_scatter else {},
        )

    @property
    def after_reduce(self) -> Shards:
        """Returns the shards of the results, once any reduce-scatter has divided them further."""
        mesh_axes = {
            name: self.axes(name) + self.scattered.get(name, ()) for name in (*self.mesh_axes, *self.scattered)
        }
        return Shards(self.sizes, mesh_axes)

    @property
    def used(self) -> MeshAxes:
        """Returns every mesh axis that shards some name."""
        return tuple(dict.fromkeys(self.axes(*self.mesh_axes)))

    def axes(self, *names: str | None) -> MeshAxes:
        return tuple(axis for name in names for axis in self.mesh_axes.get(name, ()))

    def count(self, name: str | None) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes(name))

    def shape(self, whole: tuple[int, ...], names: Names) -> tuple[int, ...]:
        """Returns one shard's shape, for an array of shape `whole` whose axes have these `names`."""
        return tuple(size // self.count(name) for size, name in zip(whole, names, strict=True))

    def index(self, *names: str) -> jax.Array | int:
        """Returns this shard's index along the named axes."""
        return lax.axis_index(self.axes(*names)) if self.axes(*names) else 0

    def unique_index(self) -> jax.Array | int:
        """Returns a number that no other shard has."""
        return lax.axis_index(self.used) if self.used else 0

    def reduce(self, partial: jax.Array, names: Names, over: MeshAxes) -> jax.Array:
        """Sums `partial` over the mesh axes `over`. The result is sharded as `after_reduce` says."""
        remaining = over
        for axis, name in enumerate(names):
            if scattered := self.scattered.get(name):
                partial = lax.psum_scatter(partial, scattered, scatter_dimension=axis, tiled=True)
                remaining = tuple(each for each in remaining if each not in scattered)
        return lax.psum(partial, remaining) if remaining else partial

    def operand_specs(self, axes: Axes) -> tuple[PartitionSpec, ...]:
        pre_reduce = len(axes.operands) - axes.post_reduce_operands
        return (*map(self._spec, axes.operands[:pre_reduce]), *map(self.after_reduce._spec, axes.operands[pre_reduce:]))

    def result_specs(self, axes: Axes) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.after_reduce._spec, axes.results))

    def _spec(self, names: Names) -> PartitionSpec:
        return as_spec(map(self.axes, names))


def _assign_mesh_axes(
    axes: Axes, sizes: Mapping[Hashable, int], rounds: Iterable[Requests]
) -> dict[str | None, MeshAxes]:
    """Gives each name the mesh axes that are still free of the first request that it can use. Earlier rounds win."""
    max_shards, leaders, free = dict(axes.max_shards), dict(axes.tied_axes), set(sizes)
    mesh_axes: dict[str | None, MeshAxes] = {}
    for requests in rounds:
        for name in max_shards:
            for asked in (entry for asker, entry in requests if leaders.get(asker, asker) == name):
                mesh_axes[name] = mesh_axes.get(name) or _usable_axes(asked, free, max_shards[name], sizes)
                free -= {*mesh_axes[name]}
    for name, leader in axes.tied_axes:
        entry = mesh_axes.get(leader, ())
        if name in max_shards and entry == _usable_axes(entry, sizes, max_shards[name], sizes):
            mesh_axes[name] = entry
    return mesh_axes


def _assign_scattered_axes(
    axes: Axes, sizes: Mapping[Hashable, int], mesh_axes: Mapping[str | None, MeshAxes], out_sharding: Requests
) -> dict[str | None, MeshAxes]:
    """Shares out the mesh axes that are summed over, among the results' axes that `out_sharding` asks them for."""
    kept = {name for names in axes.results for name in names}
    in_sum = (
        {name for names in axes.operands[: -axes.post_reduce_operands] for name in names}
        if axes.post_reduce_operands
        else kept
    )
    free = {axis for name, entry in mesh_axes.items() if name not in kept for axis in entry}
    scattered: dict[str | None, MeshAxes] = {}
    for name, asked in out_sharding:
        own = mesh_axes.get(name, ())
        if name in in_sum and name not in scattered and asked[: len(own)] == own:
            max_shards = dict(axes.max_shards)[name] // math.prod(sizes[axis] for axis in own)
            scattered[name] = _usable_axes(asked[len(own) :], free, max_shards, sizes)
            free -= {*scattered[name]}
    return scattered


def _usable_axes(
    asked: MeshAxes, free: Container[Hashable], max_shards: int, sizes: Mapping[Hashable, int]
) -> MeshAxes:
    """Returns the free ones of the `asked` mesh axes, dropping the last until their shards divide `max_shards`."""
    taken = tuple(axis for axis in asked if axis in free)
    while max_shards % math.prod(sizes[axis] for axis in taken):
        taken = taken[:-1]
    return taken
