"""Defines the operands of a K-grouped (segmented) matmul, and how they become a kernel's arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_blockscale.array import storage
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.interface import MatmulArrays, MatmulKernel, MatmulKind
from jax_blockscale.fusion.program import Program
from jax_blockscale.ops.matmul.operands import MatmulOperands
from jax_blockscale.ops.matmul.operands_m_grouped import masked
from jax_blockscale.problems.groups import SEGMENT_ALIGNMENT, Segments
from jax_blockscale.reference import matmul


@dataclasses.dataclass(frozen=True)
class KGroupedOperands(MatmulOperands):
    """`KGroupedOperands` multiply `[M, K]` by `[K, N]` over each of E ranges of K, to give `[E, M, N]`.

    That is the wgrad of an M-grouped matmul. There is no bias, and an empty range gives zeros.

    - With a quantized w, K and the bounds are multiples of 128. A prepared row has one multiplier for all of K, through
      which one range's NaN would reach the others; wgrad_scales.py prevents that.
    - With plain operands, the bounds may be any that ascend within K, and a kernel reads `x.mT`. If they are to be
      quantized, blocks and row scales restart at each range.
    """

    kind: ClassVar[MatmulKind] = MatmulKind.K_GROUPED

    bounds: jax.Array  # int32 [E + 1]: where each range of K starts, and then where the last one ends

    def __post_init__(self) -> None:
        assert self.x.ndim == self.w.ndim == 2
        assert not isinstance(self.w, QuantizedArray) or self.x.shape[-1] % SEGMENT_ALIGNMENT == 0
        assert self.bias is None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.bounds.shape[0] - 1, self.x.shape[0], self.w.shape[1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return (0,)

    def outside_kernel(
        self, program: Program, epilogue_operands: Sequence[jax.Array]
    ) -> tuple[Program, Sequence[jax.Array]]:
        is_aligned = isinstance(self.w, QuantizedArray)
        lengths = jnp.diff(self._groups().spans(self.x.shape[-1])) if is_aligned else jnp.diff(self.bounds)[:, None]
        return masked(program, epilogue_operands, lengths > 0)

    def reference(self) -> jax.Array:
        if isinstance(self.x, QuantizedArray) or isinstance(self.w, QuantizedArray):
            return matmul.segmented_dot(self.x, self.w, self._groups())
        return matmul.ragged_wgrad(self.x.mT, self.w, self.bounds)

    def reference_by_expert(self) -> jax.Array:
        if len(self.x) == 1:  # as for a bias's gradient; loops would cost more than they save
            return self.reference()
        assert not isinstance(self.x, QuantizedArray)
        assert not isinstance(self.w, QuantizedArray)
        return matmul.ragged_wgrad_by_expert(self.x.mT, self.w, self.bounds)

    def run(self, kernel: MatmulKernel, epilogue_operands: Sequence[jax.Array], prologue: object) -> Any:
        x, w = jax.tree.map(lambda leaf: leaf[None], (self.x.mT if self.is_plain else self.x, self.w))
        weight = storage.leaves(w) if isinstance(w, QuantizedArray) else w
        return kernel(MatmulArrays(x, weight, None, self._groups(), epilogue_operands))

    def _groups(self) -> Segments:
        return Segments(self.bounds)

    @property
    def _x_is_batched(self) -> bool:
        return False
