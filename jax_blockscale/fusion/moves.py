"""These functions move an array between the shape that an epilogue sees and the one that a kernel reads or writes.

A kernel's arrays are in *storage order*: they have the accumulator's axes, with the last two swapped if `transposed`.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.fusion.labels import (
    COLUMN,
    ROW,
    Factor,
    Label,
    Labels,
    differ_only_in_ones,
    flattened,
    runs_along,
    shape_of,
)


def is_in_storage_order(labels: Labels, transposed: bool) -> bool:
    """Tells whether a value's elements lie as a kernel stores them, so that only a reshape separates the two."""
    factors = flattened(labels)
    return factors == _sorted(factors, transposed)


def to_storage(array: Any, labels: Labels, shape: Sequence[int], transposed: bool = False) -> Any:
    """Returns an operand with `labels` in storage order, to broadcast against an accumulator of `shape`.

    It is repeated only along an axis of which it has some factors and lacks others. Leading axes of size one are not
    added, since an eager reshape would copy the array.
    """
    factors = flattened(labels)
    stored = _sorted(factors, transposed)
    axes = sorted(range(-len(shape), 0), key=lambda axis: _position(axis, transposed))
    sizes = [shape[axis] if runs_along(labels, axis) else 1 for axis in axes]
    while len(sizes) > array.ndim and sizes[0] == 1:
        del sizes[0]
    array = _reordered(array, factors, stored)
    if array.size != math.prod(sizes):
        complete = _completed(stored, shape)
        array = _reshape(array, [factor.size for factor in stored])
        array = lax.broadcast_in_dim(array, [factor.size for factor in complete], [*map(complete.index, stored)])
    return _reshape(array, sizes)


def from_storage(array: jax.Array, labels: Labels, transposed: bool = False) -> jax.Array:
    """Returns a kernel's result as the value with `labels`."""
    factors = flattened(labels)
    return _reshape(_reordered(array, _sorted(factors, transposed), factors), shape_of(labels))


def _position(axis: int, transposed: bool) -> int:
    return ROW + COLUMN - axis if transposed and axis >= ROW else axis


def _sorted(factors: Label, transposed: bool) -> Label:
    return tuple(sorted(factors, key=lambda factor: (_position(factor.axis, transposed), -factor.stride)))


def _completed(factors: Label, shape: Sequence[int]) -> list[Factor]:
    """Returns `factors`, which are in storage order, with those that their axes lack filled in."""
    complete = []
    for axis, own in itertools.groupby(factors, lambda factor: factor.axis):
        bounds = {1, shape[axis], *(bound for _, stride, size in own for bound in (stride, stride * size))}
        complete += [Factor(axis, low, high // low) for high, low in itertools.pairwise(sorted(bounds, reverse=True))]
    return complete


def _reordered(array: Any, old: Label, new: Label) -> Any:
    """Returns an array whose elements are in the order of the factors `new`, given one in the order of `old`."""
    if old == new:
        return array
    return jnp.transpose(_reshape(array, [factor.size for factor in old]), [*map(old.index, new)])


def _reshape(array: Any, shape: Sequence[int]) -> Any:
    """Reshapes an array. An explicit mesh axis is kept if it still shards one axis, and is otherwise gathered."""
    if differ_only_in_ones(array.shape, shape) or not any((sharding := jax.typeof(array).sharding).spec):
        return array.reshape(shape)
    # A mesh axis keeps its place if the array is cut into as many parts before it, in both shapes.
    parts = [math.prod(shape[:axis]) for axis in range(len(shape))]
    spec: list[tuple[Hashable, ...]] = [()] * len(shape)
    for old, entry in enumerate(sharding.spec):
        before = math.prod(array.shape[:old])
        for name in entry if isinstance(entry, tuple) else filter(None, [entry]):
            new = max(axis for axis in range(len(shape)) if math.prod(shape[:axis]) <= before)
            after = before * sharding.mesh.shape[name]
            if parts[new] == before and math.prod(shape[: new + 1]) % after == 0:
                spec[new], parts[new] = (*spec[new], name), after
            before = after
    return lax.reshape(array, shape, out_sharding=sharding.update(spec=jax.P(*(entry or None for entry in spec))))
