"""What the operations ask of a back end."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jax_blockscale.array.tiling import TILE_DEPTH, TILE_ROWS, Tiled
from jax_blockscale.formats import Format


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    out_dtype: np.dtype
    split_k: int | None = None
    implementation: str | None = None
    config: Any = None  # a back end's own tile choice, forced by tests and benchmarks


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    """`[batch or 1, tokens, depth] @ [batch, depth, channels] + [batch, channels]`, none of them empty."""

    format: Format
    batch: int
    tokens: int
    channels: int
    depth: int
    x_is_batched: bool
    bias_dtype: np.dtype | None
    options: MatmulOptions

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

    def __call__(self, x: jax.Array, weight: Tiled, bias: jax.Array | None) -> jax.Array: ...


class Backend(Protocol):
    name: str
    platform: str

    def unavailable(self, assume_hardware: bool) -> str | None:
        """Why it cannot run here at all, if so."""

    def refusal(self, x_dtype: np.dtype, format: Format, options: MatmulOptions) -> str | None:
        """Why it has no kernel for these operands, if so."""

    def matmul(self, problem: MatmulProblem) -> MatmulKernel: ...
