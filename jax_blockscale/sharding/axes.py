"""Names for the axes of an operation's operands and results, which say how it may be cut into shards."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray

Names = tuple[str | None, ...]  # of an array's axes; None for one that is never cut
MeshAxes = tuple[Hashable, ...]  # over which one axis is cut
MeshAxesByDim = Sequence[MeshAxes]  # of each of an array's axes


@dataclasses.dataclass(frozen=True)
class Axes:
    """Axes of one name are cut alike. Results are summed over the names that they lack."""

    operands: tuple[Names, ...]  # for each leaf
    results: tuple[Names, ...]
    # Each name that may be cut, with a number that its count of shards must divide. Where two ask for the same mesh
    # axis, the first gets it and the other is gathered.
    max_shards: tuple[tuple[str, int], ...]
    pinned_axis: str | None = None  # a name that keeps its cut, however the results are wanted
    post_reduce_operands: int = 0  # so many of the last operands meet the results after their sum
    may_reduce_scatter: bool = False  # whether the sum may leave each device just its shard
    out_sharding: tuple[tuple[str, MeshAxes], ...] = ()  # of the results
    tied_axes: tuple[tuple[str, str], ...] = ()  # the first is cut as the second is, or else not at all

    @classmethod
    def of(
        cls,
        operands: tuple[Any, Any],
        results: tuple[Any, Any],
        order: str,
        limits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Axes:
        """From pairs of a pytree and a like one of strings, such as "m k", that name each array's last axes.

        Any axes before those are batch axes. An axis of size one broadcasts, and a name not in `order` is never cut.
        """
        max_shards = dict.fromkeys(order.split(), 0) | dict(limits or {})
        sides: list[list[Names]] = [[], []]
        for side, (tree, names) in zip(sides, (operands, results), strict=True):
            for node, last in _pairs(tree, names):
                side += _names_by_leaf(node, last, max_shards)
        batch = sorted((name for name in max_shards if name.startswith(_BATCH)), reverse=True)
        used = {name for side in sides for names in side for name in names}
        ordered = tuple((name, max_shards[name]) for name in (*batch, *order.split()) if name in used)
        kept = {name for name, _ in ordered}
        of_operands, of_results = (tuple(_only(names, kept) for names in side) for side in sides)
        return cls(of_operands, of_results, ordered, **options)

    @classmethod
    def replicated(cls, operands: Any, results: Any) -> Axes:
        of_operands, of_results = (
            tuple((None,) * x.ndim for x in jax.tree.leaves(tree)) for tree in (operands, results)
        )
        return cls(of_operands, of_results, ())

    def with_out_sharding(self, names: Names, mesh_axes: MeshAxesByDim) -> Axes:
        """For a result with these names."""
        known = dict(self.max_shards)
        return dataclasses.replace(
            self, out_sharding=tuple(pair for pair in by_name([names], [mesh_axes]) if pair[0] in known)
        )


_BATCH = "batch"


def with_batch(last: str, rank: int) -> tuple[str, ...]:
    """Batch axes count from the innermost, so that `vmap` renames none."""
    names = last.split()
    return (*(f"{_BATCH}{axis}" for axis in reversed(range(rank - len(names)))), *names)[-rank:] if rank else ()


def max_shards_for_blocks(size: int, block: int) -> int:
    """The pieces of an axis that may be cut only between blocks."""
    return 1 if size % block else size // block


def mesh_axes_of_spec(spec: PartitionSpec, rank: int) -> tuple[MeshAxes, ...]:
    """Of each axis of an array."""
    entries = (*spec, *[None] * (rank - len(spec)))
    return tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries)


def as_spec(mesh_axes: Iterable[MeshAxes | None]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in mesh_axes))


def by_name(names: Sequence[Names], mesh_axes: Sequence[MeshAxesByDim]) -> list[tuple[str, MeshAxes]]:
    """The cuts that some arrays have."""
    pairs = (pair for each in zip(names, mesh_axes, strict=True) for pair in zip(*each, strict=True))
    return [(name, entry) for name, entry in pairs if name is not None and entry]


def _pairs(tree: Any, names: Any) -> Iterator[tuple[Any, str]]:
    def is_array(node: Any) -> bool:
        return node is None or isinstance(node, QuantizedArray | Packed)

    pairs = zip(jax.tree.leaves(tree, is_array), jax.tree.leaves(names, is_array), strict=True)
    return ((node, last) for node, last in pairs if node is not None)


def _names_by_leaf(node: Any, last: str, max_shards: dict[str, int]) -> list[Names]:
    """Also narrows `max_shards` to what this array allows."""
    if isinstance(node, Packed):
        return [names for leaf in jax.tree.leaves(node) for names in _names_by_leaf(leaf, last, max_shards)]
    names = tuple(
        None if size == 1 else name for name, size in zip(with_batch(last, node.ndim), node.shape, strict=True)
    )
    is_quantized = isinstance(node, QuantizedArray)
    for name, most in zip(names, storage.max_shards(node) if is_quantized else node.shape, strict=True):
        if name is not None:
            max_shards[name] = math.gcd(max_shards.get(name, 0), most or 1)
    return storage.labels_by_leaf(node, names) if is_quantized else [names]


def _only(names: Names, kept: set[str]) -> Names:
    return tuple(name if name in kept else None for name in names)
