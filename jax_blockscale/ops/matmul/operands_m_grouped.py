"""Defines the operands of an M-grouped (ragged) matmul, and how they become a kernel's arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.interface import GroupCounts, MatmulKind
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.problems.groups import Groups, expert_of_rows, group_bounds, is_in_a_group
from jax_blockscale.reference import matmul
from jax_blockscale.sharding.shards import Shards


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["x", "w", "bias", "sizes", "offset"],
    meta_fields=["options"],
)
@dataclasses.dataclass(frozen=True)
class MGroupedOperands(MatmulOperands):
    """`MGroupedOperands` multiply each group of rows of `[..., M, K]` by its own expert of `[..., E, K, N]`.

    The bias is `[..., E or 1, N or 1]`. The leading axes come from `vmap`.
    """

    kind: ClassVar[MatmulKind] = MatmulKind.M_GROUPED
    _axis_names: ClassVar[dict[str, Any]] = {"x": "m k", "w": "e k n", "bias": "e n", "sizes": "_", "offset": ""}

    sizes: jax.Array  # [..., groups]: the number of rows in each group
    offset: jax.Array  # [...]: the group that the first expert belongs to

    @property
    def shape(self) -> tuple[int, ...]:
        batch = jnp.broadcast_shapes(self.x.shape[:-2], self.w.shape[:-3], self.sizes.shape[:-1], self.offset.shape)
        return (*batch, self.x.shape[-2], self.w.shape[-1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape[:-2]) if size != 1)

    def with_input_format(self, format: Format | None) -> Self:
        # Square blocks would span groups, and rows that are in none.
        return super().with_input_format(Format.FP8_1X128 if format is Format.FP8_128X128 else format)

    def on_shard(self, shards: Shards) -> Self:
        if not shards.axes("e", "m"):
            return self
        bounds = self.shard_bounds(shards, self.w.shape[-3])
        # The rows before the first local expert's are a group of their own.
        return dataclasses.replace(self, sizes=jnp.diff(bounds, prepend=0), offset=jnp.ones_like(self.offset))

    def shard_bounds(self, shards: Shards, experts: int) -> jax.Array:
        """Returns the row bounds of this shard's `experts`, clipped to the shard's own rows."""
        rows, first = self.x.shape[-2], shards.index("e") * experts
        if not shards.axes("e", "m"):  # a dgrad finds them likewise, which `shares_cotangent` relies on
            return group_bounds(self.sizes, self.offset, experts, rows)
        whole = self._bounds_from_shard(shards, experts * shards.count("e"), rows)
        return jnp.clip(lax.dynamic_slice_in_dim(whole, first, experts + 1, -1), 0, rows)

    def after_reduce(
        self, program: Program, epilogue_operands: Sequence[jax.Array], shards: Shards, rows: int
    ) -> tuple[Program, tuple[jax.Array, ...]]:
        if program.only_casts:  # rows in no group are zero in every partial result
            return program, tuple(epilogue_operands)
        bounds = self._bounds_from_shard(shards.after_reduce, self.w.shape[-3] * shards.count("e"), rows)
        return masked(program, epilogue_operands, is_in_a_group(bounds, rows))

    def bias_by_element(self) -> jax.Array:
        assert self.bias is not None
        if self.bias.shape[-2] <= 1:
            return self.bias.sum(axis=-2, keepdims=True)  # zeros, if there are no experts
        experts = expert_of_rows(self._bounds(), self.x.shape[-2])
        return jnp.take_along_axis(self.bias, experts[..., None], axis=-2)

    def row_mask(self) -> jax.Array:
        """Returns a mask, `[..., M]`, of the rows that are in a local expert's group."""
        return is_in_a_group(self._bounds(), self.x.shape[-2])

    def outside_kernel(
        self, program: Program, epilogue_operands: Sequence[jax.Array]
    ) -> tuple[Program, Sequence[jax.Array]]:
        return masked(program, epilogue_operands, self.row_mask())

    def reference(self) -> jax.Array:
        return self._map_batch(
            lambda x, stack, bounds: matmul.ragged_dot(x, _pick(self.w, self.offset.ndim, stack), bounds)
        )

    def reference_dgrad(self, expand: Callable[[QuantizedArray], jax.Array]) -> jax.Array:
        return self._by_expert(self.w, expand)

    def reference_by_expert(self) -> jax.Array:
        if self.w.shape[-2] <= 1:  # as for a bias's tangent; loops would cost more than they save
            return self.reference()
        return (
            self._by_expert(self.w.mT, jnp.transpose)
            if self.options.w_is_transposed
            else self._by_expert(self.w, jnp.asarray)
        )

    def _by_expert(self, stored: Operand, as_matrix: Callable[[Any], jax.Array]) -> jax.Array:
        """Multiplies one expert at a time. `as_matrix` turns an expert of `stored` into its plain `[K, N]` matrix."""
        *_, experts, _, n = self.w.shape

        def multiply(x: jax.Array, stack: jax.Array, bounds: jax.Array) -> jax.Array:
            def weight(expert: jax.Array) -> jax.Array:
                return as_matrix(_pick(stored, self.offset.ndim + 1, stack * experts + expert))

            return matmul.ragged_dot_by_expert(x, weight, bounds, n)

        return self._map_batch(multiply)

    def _map_batch(self, multiply: Callable[[Any, jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """Returns `multiply(x, index of the stack of experts, row bounds)` for each matmul of the batch."""
        if 0 in self.shape:
            return jnp.zeros(self.shape, jnp.float32)
        groups = self._groups()
        bounds = group_bounds(groups.sizes, groups.offsets, self.w.shape[-3], self.x.shape[-2])
        results: jax.Array = lax.map(
            lambda each: multiply(_pick(self.x, self.offset.ndim, each[0]), *each[1:]),
            (self._indices(self.x.shape[:-2]), groups.stacks, bounds),
        )
        return results.reshape(self.shape)

    @property
    def _group_counts(self) -> GroupCounts:
        return GroupCounts(self.sizes.shape[-1], self.w.shape[-3], math.prod(self.w.shape[:-3]))

    def _groups(self) -> Groups:
        batch, count = self.shape[:-2], self.sizes.shape[-1]
        sizes = jnp.broadcast_to(self.sizes, (*batch, count)).reshape(math.prod(batch), count)
        return Groups(sizes, jnp.broadcast_to(self.offset, batch).ravel(), self._indices(self.w.shape[:-3]))

    @property
    def _bias_shape(self) -> tuple[int, ...]:
        return (*self.w.shape[:-2], self.w.shape[-1])

    def _bounds(self) -> jax.Array:
        return group_bounds(self.sizes, self.offset, self.w.shape[-3], self.x.shape[-2])

    def _bounds_from_shard(self, shards: Shards, all_experts: int, own_rows: int) -> jax.Array:
        """Returns the row bounds of all the shards' experts, counted from this shard's first row."""
        whole = group_bounds(self.sizes, self.offset, all_experts, own_rows * shards.count("m"))
        return whole - shards.index("m") * own_rows

    def _indices(self, leading: tuple[int, ...]) -> jax.Array:
        """Returns, for each matmul of the batch, its flat index in an operand that has these leading axes."""
        places = np.arange(math.prod(leading), dtype=np.int32).reshape(leading)
        return jnp.asarray(np.broadcast_to(places, self.shape[:-2]).ravel())


def _pick(operand: Operand, leading: int, index: jax.Array) -> Any:
    """Returns what an operand has at a flat `index` into its first `leading` axes."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(math.prod(leaf.shape[:leading]), *leaf.shape[leading:])[index], operand
    )


def masked(
    program: Program, epilogue_operands: Sequence[jax.Array], row_mask: jax.Array
) -> tuple[Program, tuple[jax.Array, ...]]:
    """Extends a program and its operands, so that its results are zero in the rows where `row_mask` is False."""
    return program.masked(), (*epilogue_operands, row_mask[..., None], jnp.zeros((1,) * (row_mask.ndim + 1), bool))
