"""These functions move an array between the shape that an epilogue sees and the one that a kernel reads or writes.

A kernel's arrays are in *storage order*: they have the accumulator's axes, with the last two swapped if `transposed`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_blockscale.array.view import Factor, View
from jax_blockscale.fusion.labels import Labels, differ_only_in_ones


def is_in_storage_order(labels: Labels, transposed: bool) -> bool:
    """Tells whether a value's elements lie as a kernel stores them, so that only a reshape separates the two."""
    return _keeps_order(_view(labels, 0, transposed))


def to_storage(array: Any, labels: Labels, shape: Sequence[int], transposed: bool = False) -> Any:
    """Returns an operand with `labels` in storage order, to broadcast against an accumulator of `shape`.

    It is repeated only along an axis of which it has some factors and lacks others. Leading axes of size one are not
    added, since an eager reshape would copy the array.
    """
    rank = max([min(array.ndim, len(shape)), *(-factor.axis for factor in itertools.chain(*labels))])
    if missing := _missing_factors(labels, shape):
        array = lax.broadcast(array, [factor.size for factor in missing])
        labels = (*((factor,) for factor in missing), *labels)
    return _apply(_view(labels, rank, transposed).inverse(), array)


def from_storage(array: jax.Array, labels: Labels, transposed: bool = False) -> jax.Array:
    """Returns a kernel's result as the value with `labels`."""
    return _apply(_view(labels, array.ndim, transposed), array)


def _view(labels: Labels, rank: int, transposed: bool) -> View:
    """Returns a value as a view of the kernel's array, which has `rank` axes."""
    view = View(labels, rank)
    return view.of_transposed_source() if transposed else view


def _keeps_order(view: View) -> bool:
    places = [(factor.axis, -factor.stride) for factor in itertools.chain(*view.axes)]
    return places == sorted(places)


def _apply(view: View, array: Any) -> Any:
    """Applies a view. A NumPy array, such as a Python number's, stays one where no element moves."""
    is_trivial = differ_only_in_ones(array.shape, view.shape) and _keeps_order(view)
    return array.reshape(view.shape) if is_trivial else view.apply(array)


def _missing_factors(labels: Labels, shape: Sequence[int]) -> list[Factor]:
    """Returns the factors that a value lacks of the accumulator's axes that it runs along."""
    factors, missing = sorted(itertools.chain(*labels)), []
    for axis, own in itertools.groupby(factors, lambda factor: factor.axis):
        edges = [1, *(edge for _, stride, size in own for edge in (stride, stride * size)), shape[axis]]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        missing += [Factor(axis, start, stop // start) for start, stop in gaps if start < stop]
    return missing
