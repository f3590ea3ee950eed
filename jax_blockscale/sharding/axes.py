"""Defines `Axes`: logical names for the axes of an operation's arrays, which say how the operation may be sharded."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_blockscale.array import storage
from jax_blockscale.array.packed import Packed
from jax_blockscale.array.quantized import QuantizedArray

Names = tuple[str | None, ...]  # the name of each axis of an array; None for an axis that is never sharded
MeshAxes = tuple[Hashable, ...]  # the mesh axes that shard one axis of an array, major first
MeshAxesByDim = Sequence[MeshAxes]  # the mesh axes of each axis of an array: a `PartitionSpec` in full


@dataclasses.dataclass(frozen=True)
class Axes:
    """`Axes` is an operation's sharding rule. Axes of one name are sharded alike.

    Each result is summed over the shards of the names that it lacks, as a matmul's is over those of K.

    Attributes:
        operands: the axis names of each leaf of the operands.
        results: the axis names of each leaf of the results.
        max_shards: each name that may be sharded, with a number that its count of shards must divide. Where two names
            ask for the same mesh axis, the first gets it and the other is gathered.
        pinned_axis: a name that keeps the mesh axes that the operands give it, whatever `out_sharding` asks.
        post_reduce_operands: how many of the last operands are used only after the sum, and are sharded as it is.
        may_reduce_scatter: whether the sum may leave each device just its shard of the results.
        out_sharding: the mesh axes that are asked for, for some of the results' names.
        tied_axes: pairs of names, of which the first is sharded as the second is, or else not at all.
    """

    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    max_shards: tuple[tuple[str, int], ...]
    pinned_axis: str | None = None
    post_reduce_operands: int = 0
    may_reduce_scatter: bool = False
    out_sharding: tuple[tuple[str, MeshAxes], ...] = ()
    tied_axes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(
        cls,
        operands: tuple[Any, Any],
        results: tuple[Any, Any],
        order: str,
        limits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Axes:
        """Builds the rule from arrays and their axis names.

        `operands` and `results` each pair a pytree with a like one of strings, such as "m k", that name each array's
        last axes. Any axes before those are batch axes, and an axis of size one broadcasts. `order` lists the names
        that may be sharded, by priority. `limits` lowers `max_shards` below what the arrays themselves allow.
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
        """Builds the rule that shards nothing, so every operand is gathered."""
        of_operands, of_results = (
            tuple((None,) * x.ndim for x in jax.tree.leaves(tree)) for tree in (operands, results)
        )
        return cls(of_operands, of_results, ())

    def with_operands(self, operands: Sequence[Any]) -> Axes:
        """Returns the rule for operands that may be quantized, in the place of the plain arrays that it names."""
        max_shards = dict(self.max_shards)
        by_leaf = [_labelled(*each, max_shards) for each in zip(operands, self.operands, strict=True)]
        return dataclasses.replace(self, operands=tuple(itertools.chain(*by_leaf)), max_shards=(*max_shards.items(),))

    def with_out_sharding(self, names: Names, mesh_axes: MeshAxesByDim) -> Axes:
        """Returns the rule with `mesh_axes` asked for, for a result whose axes have these `names`."""
        known = dict(self.max_shards)
        return dataclasses.replace(
            self, out_sharding=tuple(pair for pair in by_name([names], [mesh_axes]) if pair[0] in known)
        )


_BATCH = "batch"


def with_batch(last: str, rank: int) -> tuple[str, ...]:
    """Names `rank` axes, ending with `last`. Batch axes count from the innermost, so that `vmap` renames none."""
    names = last.split()
    return (*(f"{_BATCH}{axis}" for axis in reversed(range(rank - len(names)))), *names)[-rank:] if rank else ()


def max_shards_for_blocks(size: int, block: int) -> int:
    """Returns `max_shards` for an axis of `size` whose shards must hold whole blocks."""
    return 1 if size % block else size // block


def mesh_axes_of_spec(spec: PartitionSpec, rank: int) -> tuple[MeshAxes, ...]:
    """Returns the mesh axes that `spec` gives each of an array's `rank` axes."""
    entries = (*spec, *[None] * (rank - len(spec)))
    return tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries)


def as_spec(mesh_axes: Iterable[MeshAxes | None]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in mesh_axes))


def by_name(names: Sequence[Names], mesh_axes: Sequence[MeshAxesByDim]) -> list[tuple[str, MeshAxes]]:
    """Pairs the name of each sharded axis of some arrays with its mesh axes."""
    pairs = (pair for each in zip(names, mesh_axes, strict=True) for pair in zip(*each, strict=True))
    return [(name, entry) for name, entry in pairs if name is not None and entry]


def _pairs(tree: Any, names: Any) -> Iterator[tuple[Any, str]]:
    def is_array(node: Any) -> bool:
        return node is None or isinstance(node, QuantizedArray | Packed)

    pairs = zip(jax.tree.leaves(tree, is_array), jax.tree.leaves(names, is_array), strict=True)
    return ((node, last) for node, last in pairs if node is not None)


def _names_by_leaf(node: Any, last: str, max_shards: dict[str, int]) -> list[Names]:
    """Returns the axis names of each leaf of an array, and lowers `max_shards` in place to what that array allows."""
    if isinstance(node, Packed):
        return [names for leaf in jax.tree.leaves(node) for names in _names_by_leaf(leaf, last, max_shards)]
    names = tuple(
        None if size == 1 else name for name, size in zip(with_batch(last, node.ndim), node.shape, strict=True)
    )
    return _labelled(node, names, max_shards)


def _labelled(node: Any, names: Names, max_shards: dict[str, int]) -> list[Names]:
    """Does the work of `_names_by_leaf`, given a name for each of the array's axes."""
    is_quantized = isinstance(node, QuantizedArray)
    for name, most in zip(names, storage.max_shards(node) if is_quantized else node.shape, strict=True):
        if name is not None:
            max_shards[name] = math.gcd(max_shards.get(name, 0), most or 1)
    if is_quantized and node.order is not None and (blocked := storage.stored_labels(node, names)[-1]) is not None:
        max_shards[blocked] = 1  # the blocks of one shard would need the activations of all
    return storage.labels_by_leaf(node, names) if is_quantized else [names]


def _only(names: Names, kept: set[str]) -> Names:
    return tuple(name if name in kept else None for name in names)
