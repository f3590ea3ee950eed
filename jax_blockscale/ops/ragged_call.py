"""A ragged product's operands, and how they become a kernel's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulProblem, Raggedness
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.call import Call, Operand
from jax_blockscale.reference import groups as grouping
from jax_blockscale.reference import matmul as reference
from jax_blockscale.reference.groups import Groups


@dataclasses.dataclass(frozen=True)
class RaggedCall(Call):
    """`[..., M, K]` by `[..., E, K, N]`, plus `[..., E or 1, N or 1]`. The leading axes come from `vmap`."""

    op: ClassVar[str] = "ragged_dot"

    sizes: jax.Array  # [..., groups]
    offset: jax.Array  # [...]

    @property
    def refusal(self) -> str | None:
        return None if isinstance(self.w, QuantizedArray) else "w is not quantized"

    @property
    def shape(self) -> tuple[int, ...]:
        batch = jnp.broadcast_shapes(self.x.shape[:-2], self.w.shape[:-3], self.sizes.shape[:-1], self.offset.shape)
        return (*batch, self.x.shape[-2], self.w.shape[-1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape[:-2]) if size != 1)

    def bias_by_element(self) -> jax.Array:
        assert self.bias is not None
        if self.bias.shape[-2] <= 1:
            return self.bias.sum(axis=-2, keepdims=True)  # zeros, if there are no experts
        experts = grouping.expert_of_rows(self._bounds(), self.x.shape[-2])
        return jnp.take_along_axis(self.bias, experts[..., None], axis=-2)

    def kept_rows(self) -> jax.Array:
        """`[..., M]`: which are in a local group."""
        return grouping.is_in_a_group(self._bounds(), self.x.shape[-2])

    def outside_kernel(self, program: Program, operands: Sequence[jax.Array]) -> tuple[Program, Sequence[jax.Array]]:
        keeps = self.kept_rows()[..., None]
        return program.masked(), (*operands, keeps, jnp.zeros((1,) * keeps.ndim, bool))

    def reference(self) -> jax.Array:
        leading, groups, experts, rows = self.offset.ndim, self._groups(), self.w.shape[-3], self.x.shape[-2]
        if 0 in self.shape:
            return jnp.zeros(self.shape, jnp.float32)

        def pick(operand: Operand, index: jax.Array) -> Operand:
            def of(leaf: jax.Array) -> jax.Array:
                return leaf.reshape(math.prod(leaf.shape[:leading]), *leaf.shape[leading:])[index]

            return jax.tree.map(of, operand)

        def product(each: tuple[jax.Array, ...]) -> jax.Array:
            x_index, stack, bounds = each
            return reference.ragged_dot(pick(self.x, x_index), pick(self.w, stack), bounds)

        bounds = grouping.bounds(groups.sizes, groups.offsets, experts, rows)
        products: jax.Array = lax.map(product, (self._indices(self.x.shape[:-2]), groups.stacks, bounds))
        return products.reshape(self.shape)

    def problem(self, program: Program, operands: Sequence[jax.Array]) -> MatmulProblem:
        ragged = Raggedness(self.sizes.shape[-1], self.w.shape[-3], math.prod(self.w.shape[:-3]))
        return dataclasses.replace(super().problem(program, operands), ragged=ragged)

    def _groups(self) -> Groups:
        batch, count = self.shape[:-2], self.sizes.shape[-1]
        sizes = jnp.broadcast_to(self.sizes, (*batch, count)).reshape(math.prod(batch), count)
        return Groups(sizes, jnp.broadcast_to(self.offset, batch).ravel(), self._indices(self.w.shape[:-3]))

    @property
    def _bias_shape(self) -> tuple[int, ...]:
        return (*self.w.shape[:-2], self.w.shape[-1])

    def _bounds(self) -> jax.Array:
        return grouping.bounds(self.sizes, self.offset, self.w.shape[-3], self.x.shape[-2])

    def _indices(self, leading: tuple[int, ...]) -> jax.Array:
        """For each of the batch, its place in an operand with these leading axes."""
        places = np.arange(math.prod(leading), dtype=np.int32).reshape(leading)
        return jnp.asarray(np.broadcast_to(places, self.shape[:-2]).ravel())
