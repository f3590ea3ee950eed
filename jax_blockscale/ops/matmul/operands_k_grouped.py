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

    That is the wgrad of an M-grouped matmul. K and the bounds are multiples of 128, and there is no bias. An empty
    range gives zeros. A prepared row has one multiplier for all of K, through which one range's NaN would reach the
    others; wgrad_scales.py prevents that.
    """

    kind: ClassVar[MatmulKind] = MatmulKind.K_GROUPED

    bounds: jax.Array  # int32 [E + 1]: where each range of K starts, and then where the last one ends

    def __post_init__(self) -> None:
        assert self.x.ndim == self.w.ndim == 2
        assert self.x.shape[-1] % SEGMENT_ALIGNMENT == 0
        assert self.bias is None

    @property
    def unsupported_reason(self) -> str | None:
        return None if isinstance(self.w, QuantizedArray) else "w is not quantized"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.bounds.shape[0] - 1, self.x.shape[0], self.w.shape[1])

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return (0,)

    def outside_kernel(
        self, program: Program, epilogue_operands: Sequence[jax.Array]
    ) -> tuple[Program, Sequence[jax.Array]]:
        row_mask = jnp.diff(Segments(self.bounds).spans(self.x.shape[-1])) > 0
        return masked(program, epilogue_operands, row_mask)

    def reference(self) -> jax.Array:
        return matmul.segmented_dot(self.x, self.w, Segments(self.bounds))

    def run(self, kernel: MatmulKernel, epilogue_operands: Sequence[jax.Array]) -> Any:
        x, weight = jax.tree.map(lambda leaf: leaf[None], (self.x, self.w))
        return kernel(MatmulArrays(x, storage.leaves(weight), None, Segments(self.bounds), epilogue_operands))

    @property
    def _x_is_batched(self) -> bool:
        return False
