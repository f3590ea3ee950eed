"""Defines `Fold`, which converts between a kernel in Flax's shape and the `[..., K, N]` form that a layer freezes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_blockscale.array import regroup, storage
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.array.view import View
from jax_blockscale.ops.core import arguments
from jax_blockscale.sharding.axes import as_spec
from jax_blockscale.sharding.types import mesh_axes_of, mesh_of


@dataclasses.dataclass(frozen=True)
class Fold:
    """A `Fold` says how a weight of `shape` becomes `[batch..., K, N]`.

    Axes before those of `shape`, as in a stack of layers, stay first.
    """

    shape: tuple[int, ...]
    contracted: tuple[int, ...]
    batch: tuple[int, ...] = ()

    @property
    def free(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in (*self.contracted, *self.batch))

    def matrix(self, weight: Operand) -> Operand:
        """Transposes and reshapes the weight to `[batch..., K, N]`."""
        if weight.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"a kernel has shape {weight.shape}; only axes before its {self.shape} can be stacked")
        view = self._view(weight.shape[: -len(self.shape)])
        if isinstance(weight, QuantizedArray):
            return regroup.viewed(weight, view)
        # The view would keep only the sharding of the first of the merged axes, and so differ from `names`.
        mesh_axes = self.names(mesh_axes_of(jax.typeof(weight)))
        sharding = NamedSharding(mesh_of([jax.typeof(weight)]), as_spec(mesh_axes)) if any(mesh_axes) else None
        order = [factor.axis + weight.ndim for factors in view.axes for factor in factors]
        return jax.lax.reshape(weight.transpose(order), view.shape, out_sharding=sharding)

    def matrix_on_host(self, weight: Any) -> Any:
        """Does what `matrix` does to a NumPy array, which stays on the host."""
        return self._view(weight.shape[: -len(self.shape)]).apply(weight)

    def weight(self, matrix: Operand) -> Operand:
        """Undoes `matrix`. A quantized one's bytes do not move."""
        view = self._view(matrix.shape[: -2 - len(self.batch)])
        if matrix.shape != view.shape:
            raise ValueError(f"a frozen kernel of shape {self.shape} must be held as {view.shape}, not {matrix.shape}")
        if not isinstance(matrix, QuantizedArray):
            return view.inverse().apply(matrix)
        blocked = arguments.operand(matrix, "kernel", contracted=-2)
        assert isinstance(blocked, QuantizedArray)
        return storage.with_view(blocked, view.inverse().of_transposed_source())

    def names(self, names: Sequence[Any]) -> tuple[Any, ...]:
        """Turns the weight's sharding annotation into the matrix's. Merged axes take the first name among them."""
        padded, stacked = (*names, *[None] * len(self.shape)), max(len(names) - len(self.shape), 0)
        merged = (next(filter(None, (padded[stacked + axis] for axis in group)), None) for group in self._groups)
        return (*names[:stacked], *merged)

    @property
    def _groups(self) -> tuple[tuple[int, ...], ...]:
        """Returns the weight's axes that each axis of the matrix merges."""
        return (*((axis,) for axis in self.batch), self.contracted, self.free)

    def _view(self, stack: tuple[int, ...]) -> View:
        """Returns the matrices as a view of a stack of weights."""
        own = ([len(stack) + axis for axis in group] for group in self._groups)
        return View.merging((*stack, *self.shape), [*([axis] for axis in range(len(stack))), *own])
