"""Defines the operands of a dense matmul, and how they become a kernel's arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import Operand, QuantizedArray
from jax_blockscale.backends.interface import (
    EpilogueProblem,
    GroupCounts,
    MatmulArrays,
    MatmulKernel,
    MatmulKind,
    MatmulOptions,
    MatmulProblem,
)
from jax_blockscale.formats import Format, Scale
from jax_blockscale.fusion.operations import HALVES
from jax_blockscale.fusion.program import Program
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.ops.core.arguments import as_constant
from jax_blockscale.precision import Precision
from jax_blockscale.problems.groups import Groups, Segments
from jax_blockscale.reference.matmul import matmul
from jax_blockscale.sharding.shards import Shards


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x", "w", "bias"], meta_fields=["options"])
@dataclasses.dataclass(frozen=True)
class MatmulOperands:
    """`MatmulOperands` holds the arrays of `x @ w + bias`. The primitive takes them all with one rank.

    Batch axes that share a weight become more rows of `x`, so the weight is neither copied nor moved. The grouped kinds
    of matmul are subclasses, which override what differs. Other code tells them apart by `kind`.
    """

    kind: ClassVar[MatmulKind] = MatmulKind.DENSE
    _axis_names: ClassVar[dict[str, Any]] = {"x": "m k", "w": "k n", "bias": "m n"}

    x: Operand
    w: Operand
    bias: jax.Array | None
    options: MatmulOptions

    @property
    def op(self) -> str:
        """Returns the operation's name, as `explain` and errors give it."""
        return self.kind.value

    @property
    def x_format(self) -> Format | None:
        """Returns the format that x has, or that `input_format` will give it."""
        return self.x.format if isinstance(self.x, QuantizedArray) else self.options.input_format

    @property
    def w_format(self) -> Format | None:
        """Returns the format that w has, or that `weight_format` will give it."""
        return self.w.format if isinstance(self.w, QuantizedArray) else self.options.weight_format

    @property
    def is_dgrad(self) -> bool:
        """Returns whether w is quantized in blocks along N, as the transpose of a frozen weight is."""
        return isinstance(self.w, QuantizedArray) and self.w.axis == -1

    @property
    def is_plain(self) -> bool:
        """Returns whether this is a grouped matmul whose w is not quantized."""
        return self.kind is not MatmulKind.DENSE and self.w_format is None

    @property
    def unsupported_reason(self) -> str | None:
        """Returns why no back end has a kernel for these operands, or None."""
        if self.w_format:
            return None
        if self.kind is MatmulKind.DENSE:
            return None if self.x_format else "neither operand is quantized"
        if self.x_format:
            return "w is not quantized, but x is"
        wider = [each.dtype for each in (self.w, self.x) if each.dtype != jnp.bfloat16]
        if wider and self.options.precision is not Precision.BFLOAT16:
            return f"w is not quantized, and the kernel for plain experts would round {wider[0]} to bfloat16"
        return None

    @property
    def is_dense_and_plain(self) -> bool:
        return self.kind is MatmulKind.DENSE and not self.x_format and not self.w_format

    @property
    def rounds_x(self) -> bool:
        """Returns whether the precision asks for x in bfloat16, which it is not yet."""
        return self.options.precision is Precision.BFLOAT16 and self.x.dtype != jnp.bfloat16

    @property
    def takes_x_as_it_is(self) -> bool:
        """Returns whether x is plain, and nothing rounds or quantizes an operand on its way to the kernel."""
        return not (self.rounds_x or self.x_format or self.options.weight_format)

    def suits_plain_kernel(self, max_rows: int) -> bool:
        """Returns whether this is a dense matmul of few rows, whose plain 16-bit weight TMA can read as it lies."""
        if not self.is_dense_and_plain or self.batch_axes:
            return False
        *_, k, n = self.w.shape
        is_aligned = k % 8 == 0 and (self.options.w_is_transposed or n % 8 == 0)
        has_types = self.x.dtype == self.w.dtype and self.x.dtype in HALVES
        return is_aligned and has_types and not self.rounds_x and 0 < math.prod(self.shape[:-1]) <= max_rows

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the result's shape, `[..., M, N]`."""
        return (*jnp.broadcast_shapes(self.x.shape[:-2], self.w.shape[:-2]), self.x.shape[-2], self.w.shape[-1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        """Returns the result's axes that a kernel sees as its batch. The other leading axes are merged into M."""
        return tuple(axis for axis, size in enumerate(self.w.shape[:-2]) if size != 1)

    @property
    def bias_is_per_column(self) -> bool:
        """Returns whether the bias varies only by matrix and by column."""
        assert self.bias is not None
        return all(n in (1, m) for n, m in zip(self.bias.shape, self._bias_shape, strict=True))

    @property
    def axis_names(self) -> Any:
        """Returns a tree like this one with each array's axis names, for `Axes.of`."""
        return dataclasses.replace(self, **self._axis_names)

    def with_quantized_as_constant(self) -> Self:
        """Returns the operands with no gradient flowing into a quantized one, not even into its float scales."""
        return dataclasses.replace(self, x=as_constant(self.x), w=as_constant(self.w))

    def with_options(self, **changes: Any) -> Self:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_input_format(self, format: Format | None) -> Self:
        return self.with_options(input_format=format)

    def with_transposed_w(self) -> Self:
        """Returns the operands with `w.mT` as their weight, as a dgrad has."""
        return dataclasses.replace(self, w=self.w.mT).with_options(w_is_transposed=not self.options.w_is_transposed)

    def on_shard(self, shards: Shards) -> Self:
        """Adapts any groups to one shard. The arrays are that shard's already."""
        return self

    def bias_by_element(self) -> jax.Array:
        """Returns the bias in a shape that broadcasts with the result."""
        assert self.bias is not None
        return self.bias

    def outside_kernel(
        self, program: Program, epilogue_operands: Sequence[jax.Array]
    ) -> tuple[Program, Sequence[jax.Array]]:
        """Returns the epilogue to run on the float32 result as a separate pass, to get what a kernel would give."""
        return program, epilogue_operands

    def after_reduce(
        self, program: Program, epilogue_operands: Sequence[jax.Array], shards: Shards, rows: int
    ) -> tuple[Program, tuple[jax.Array, ...]]:
        """Returns the epilogue to run on this shard's `rows` of the result, once partial results have been summed."""
        return program, tuple(epilogue_operands)

    def reference(self) -> jax.Array:
        """Returns `x @ w` in float32, computed in plain JAX and without the bias."""
        return matmul(self.x, self.w)

    def reference_dgrad(self, expand: Callable[[QuantizedArray], jax.Array]) -> jax.Array:
        """Returns what `reference` does for a dgrad, whose weight `expand` dequantizes."""
        assert isinstance(self.w, QuantizedArray)
        return matmul(self.x, expand(self.w))

    def reference_by_expert(self) -> jax.Array:
        """Returns what `reference` does for a plain grouped matmul, without multiplying every row by every expert."""
        raise NotImplementedError

    def problem(self, program: Program, epilogue_operands: Sequence[jax.Array]) -> MatmulProblem:
        """Describes this matmul, with its epilogue, to a back end."""
        epilogue = EpilogueProblem.of(program, self.shape, self.batch_axes, epilogue_operands)
        bias_dtype = None if self.bias is None else self.bias.dtype
        x_type, k = self.x_format or self.x.dtype, self.w.shape[-2]
        return MatmulProblem(
            x_type,
            self.w_format or self.w.dtype,
            k,
            self._x_is_batched,
            bias_dtype,
            epilogue,
            self.options,
            self.kind,
            self._group_counts,
            is_dgrad=self.is_dgrad,
            has_float16_scales=isinstance(self.w, QuantizedArray) and storage.spec(self.w).scale is Scale.FLOAT16,
        )

    def run(self, kernel: MatmulKernel, epilogue_operands: Sequence[jax.Array], prologue: Prologue | None) -> Any:
        """Calls `kernel` with the arrays' leading axes merged as its `MatmulProblem` describes them."""
        *leading, _, n = self.w.shape
        matrices, x = math.prod(leading), jax.tree.map(self._as_rows, self.x)
        reads_transposed = self.options.w_is_transposed and not isinstance(self.w, QuantizedArray)
        w = self.w.mT if reads_transposed else self.w  # XLA cancels the two transposes
        w = jax.tree.map(lambda leaf: leaf.reshape(matrices, *leaf.shape[len(leading) :]), w)
        weight = storage.leaves(w) if isinstance(w, QuantizedArray) else w
        bias = None if self.bias is None else jnp.broadcast_to(self.bias, self._bias_shape).reshape(matrices, n)
        return kernel(MatmulArrays(x, weight, bias, self._groups(), epilogue_operands, prologue))

    @property
    def _group_counts(self) -> GroupCounts:
        return GroupCounts()

    def _groups(self) -> Groups | Segments | None:
        return None

    @property
    def _bias_shape(self) -> tuple[int, ...]:
        return (*self.w.shape[:-2], 1, self.w.shape[-1])

    @property
    def _x_is_batched(self) -> bool:
        return any(self.x.shape[axis] != 1 for axis in self.batch_axes)

    def _as_rows(self, leaf: jax.Array) -> jax.Array:
        """Reshapes x, or any leaf of it, to `[batch or 1, M, last]`. A tensor scale has no last axis."""
        if leaf.ndim < self.x.ndim:
            return self._as_rows(leaf[..., None])[..., 0]
        leaf = jnp.broadcast_to(leaf, (*self.shape[:-1], leaf.shape[-1])) if self._x_is_batched else leaf
        batch = math.prod(leaf.shape[axis] for axis in self.batch_axes)
        return jnp.moveaxis(leaf, self.batch_axes, range(len(self.batch_axes))).reshape(batch, -1, leaf.shape[-1])
