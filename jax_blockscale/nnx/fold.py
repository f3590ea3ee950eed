"""Expresses a `dot_general` as a `matmul`, by merging the contracted axes into K and the weight's free axes into N."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_blockscale.array.quantized import Operand
from jax_blockscale.ops.core import arguments
from jax_blockscale.sharding.axes import as_spec
from jax_blockscale.sharding.types import mesh_axes_of, mesh_of, resharded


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

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def matrix(self, weight: jax.Array) -> jax.Array:
        """Transposes and reshapes the weight to `[batch..., K, N]`."""
        stacked = weight.ndim - len(self.shape)
        order = (stacked + axis for axis in (*self.batch, *self.contracted, *self.free))
        k, n = (math.prod(self.sizes(axes)) for axes in (self.contracted, self.free))
        folded = (*weight.shape[:stacked], *self.sizes(self.batch), k, n)
        mesh_axes = self.names(mesh_axes_of(jax.typeof(weight)))
        return _reshaped(weight.transpose(*range(stacked), *order), folded, mesh_axes)

    def weight(self, matrix: jax.Array) -> jax.Array:
        """Undoes `matrix`. It splits one axis at a time, so that JAX can infer explicit shardings."""
        stacked, order = matrix.ndim - 2 - len(self.batch), (*self.batch, *self.contracted, *self.free)
        weight = matrix.reshape(*matrix.shape[:-1], *self.sizes(self.free))
        weight = weight.reshape(*matrix.shape[:stacked], *self.sizes(order))
        return weight.transpose(*range(stacked), *(stacked + order.index(axis) for axis in range(len(order))))

    def names(self, names: Sequence[Any]) -> tuple[Any, ...]:
        """Turns the weight's sharding annotation into the matrix's. Merged axes take the first name among them."""
        padded, stacked = (*names, *[None] * len(self.shape)), max(len(names) - len(self.shape), 0)
        groups = (*((axis,) for axis in self.batch), self.contracted, self.free)
        merged = (next(filter(None, (padded[stacked + axis] for axis in group)), None) for group in groups)
        return (*names[:stacked], *merged)

    def contract(
        self,
        multiply: Callable[..., jax.Array],
        x: jax.Array,
        matrix: Operand,
        contracted: Sequence[int],
        batch: Sequence[int] = (),
        bias: jax.Array | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        """Returns `[batch..., the free axes of x..., those of the weight...]`, by calling `multiply` as `matmul`.

        `contracted` and `batch` are axes of `x`, and `bias` has the weight's batch and free axes.
        """
        found = tuple(x.shape[axis] for axis in (*batch, *contracted))
        if found != (expected := self.sizes((*self.batch, *self.contracted))):
            raise ValueError(f"axes {(*batch, *contracted)} of an input of shape {x.shape} must have sizes {expected}")
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        leading, m_shape = self.sizes(self.batch), [x.shape[axis] for axis in free]
        shape, kept = (*leading, *m_shape, *self.sizes(self.free)), len(batch) + len(free)

        # The free axes of x are not merged, as they may be sharded.
        x = x.transpose(*batch, *free, *contracted).reshape(*leading, *(m_shape or [1]), matrix.shape[-2])
        ones = (1,) * (x.ndim - 2 - len(batch))
        w = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, range(len(batch), x.ndim - 2)), matrix)
        bias = None if bias is None else bias.reshape(*leading, *ones, 1, matrix.shape[-1])

        if (mesh_axes := arguments.checked_out_sharding(out_sharding, len(shape), (x, matrix))) is None:
            return multiply(x, w, bias=bias).reshape(shape)
        # Of the weight's free axes, only the first can stay sharded while they are merged.
        merged = (*mesh_axes[:kept], *[()] * (x.ndim - 1 - kept), *(mesh_axes[kept : kept + 1] or [()]))
        return resharded(multiply(x, w, bias=bias, out_sharding=as_spec(merged)).reshape(shape), mesh_axes)


def _reshaped(x: jax.Array, shape: tuple[int, ...], mesh_axes: Sequence[Any]) -> jax.Array:
    """Reshapes `x` to a given explicit sharding, since JAX infers that of only the simplest reshapes."""
    sharding = NamedSharding(mesh_of([jax.typeof(x)]), as_spec(mesh_axes)) if any(mesh_axes) else None
    return jax.lax.reshape(x, shape, out_sharding=sharding)
