"""Places a model's arrays on a mesh."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_blockscale as jbs


@dataclasses.dataclass(frozen=True)
class Placement:
    """A `Placement` shards arrays over the mesh's axis "model", or over all its axes if it has none of that name."""

    mesh: Mesh | None = None

    @property
    def axes(self) -> tuple[str, ...]:
        names = () if self.mesh is None else self.mesh.axis_names
        return ("model",) if "model" in names else names

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in self.axes)

    def sharding(self, axis: int | None = None) -> NamedSharding | None:
        """Returns the sharding that cuts `axis`, or that replicates an array."""
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self.axes)
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def can_shard(self, x: Any, axis: int, unit: int) -> bool:
        """Tells whether each shard of `axis` would hold whole blocks, and whole units such as heads."""
        try:
            if sharding := self.sharding(axis):
                jbs.partition_specs(x, sharding)
        except ValueError:  # a shard would cut a block
            return False
        return x.shape[axis] % (unit * self.shards) == 0

    def put(self, x: Any, axis: int | None = None) -> Any:
        """Shards an array or a cache along `axis`, or replicates it."""
        if self.mesh is None:
            return x
        return (jax.device_put if axis is None else jbs.device_put)(x, self.sharding(axis))
