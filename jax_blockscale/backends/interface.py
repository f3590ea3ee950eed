"""What the operations ask of a back end."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jax_blockscale.array.tiling import TILE_DEPTH, TILE_ROWS, Tiled
from jax_blockscale.formats import Format
from jax_blockscale.fusion.program import Program


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    split_k: int | None = None
    implementation: str | None = None
    config: Any = None  # a back end's own tile choice, forced by tests and benchmarks


@dataclasses.dataclass(frozen=True)
class EpilogueProblem:
    """A program on a product of `shape`, which a kernel sees as `[batch, tokens, channels]`."""

    program: Program
    shape: tuple[int, ...]
    batch_axes: tuple[int, ...] = ()  # all others but the last are tokens
    operands: tuple[jax.ShapeDtypeStruct, ...] = ()

    @classmethod
    def of(
        cls, program: Program, shape: tuple[int, ...], batch_axes: tuple[int, ...], operands: Sequence[jax.Array]
    ) -> Self:
        return cls(program, shape, batch_axes, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))

    @property
    def token_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape) - 1) if axis not in self.batch_axes)

    @property
    def batch(self) -> int:
        return math.prod(self.shape[axis] for axis in self.batch_axes)

    @property
    def tokens(self) -> int:
        return math.prod(self.shape[axis] for axis in self.token_axes)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def unflatten(self, buffers: Sequence[jax.Array]) -> Any:
        """The program's results, from their leaves."""
        return jax.tree.unflatten(jax.tree.structure(self.program.result_types(self.shape)), buffers)


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    """`epilogue([batch or 1, tokens, depth] @ [batch, depth, channels] + [batch, channels])`, none of them empty."""

    format: Format
    depth: int
    x_is_batched: bool
    bias_dtype: np.dtype | None
    epilogue: EpilogueProblem
    options: MatmulOptions

    @functools.cached_property
    def batch(self) -> int:
        return self.epilogue.batch

    @functools.cached_property
    def tokens(self) -> int:
        return self.epilogue.tokens

    @property
    def channels(self) -> int:
        return self.epilogue.channels

    @property
    def channel_tiles(self) -> int:
        return -(-self.channels // TILE_ROWS)

    @property
    def k_tiles(self) -> int:
        return -(-self.depth // TILE_DEPTH)

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return (self.batch, self.tokens, self.channels)


class MatmulKernel(Protocol):
    @property
    def config(self) -> Mapping[str, Any]:
        """What `explain` shows."""

    def __call__(self, x: jax.Array, weight: Tiled, bias: jax.Array | None, operands: Sequence[jax.Array]) -> Any:
        """The program's results, with the axes of the epilogue's `shape`."""


class Backend(Protocol):
    name: str
    platform: str
    has_epilogues: bool  # in kernels of its own, and not by way of XLA

    def unavailable(self, assume_hardware: bool) -> str | None:
        """Why it cannot run here at all, if so."""

    def refusal(self, x_dtype: np.dtype, format: Format, options: MatmulOptions) -> str | None:
        """Why it has no kernel for these operands, if so."""

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        """Why the epilogue has to run after the product, if so."""

    def matmul(self, problem: MatmulProblem) -> MatmulKernel: ...

    def apply_epilogue(self, problem: EpilogueProblem, y: jax.Array, operands: Sequence[jax.Array]) -> Any: ...
