"""Describes how the `sm100` kernel reads a packed operand: its codes through TMA, and its scales as tiles.

cc/kernels/sm100/matmul/scales.cuh defines row blocks and spans.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.backends.cuda.sm100.matmul.config import (
    LANES,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_BYTES,
    Config,
    OperandFormats,
)
from jax_blockscale.backends.gpu.kernel import TensorMap
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Spec

_SPAN_TILES = 4  # the scale tiles in a span: `kSpanTiles` in scales.cuh
_SPREAD_CODES = 128  # TMA can spread only rows whose length is a multiple of this many codes
_ROW_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Operand:
    """An `Operand` is the weight or x, with the sizes that its tensor map and its scale tiles need."""

    formats: OperandFormats
    spec: Spec
    packed: Packed
    matrices: int
    rows: int
    k: int
    row_blocks: int  # the row blocks of all the matrices together
    row_tiles: int  # the scale tiles that cover the rows of one row block
    box: tuple[int, int]  # TMA's box: the bytes of a row in shared memory, and the number of rows

    @property
    def is_spread(self) -> bool:
        """Returns whether TMA pads the codes as it loads them, to 16 codes in each 16 bytes."""
        return self.spec.element.bits < self.formats.container_bits

    @property
    def blocks(self) -> int:
        """Returns the number of scale blocks in a row."""
        return self.spec.blocks(self.k)

    @property
    def spans(self) -> int:
        return ceil_div(self.blocks, _SPAN_TILES * SCALE_TILE_BLOCKS)

    @property
    def row_bytes(self) -> int:
        """Returns the bytes of a row of codes in global memory, padded as TMA requires."""
        codes = round_up(self.k, _SPREAD_CODES) if self.is_spread else self.spec.capacity(self.k)
        return round_up(codes * self.spec.element.bits // 8, _ROW_ALIGNMENT)

    @property
    def codes_type(self) -> jax.ShapeDtypeStruct:
        return _bytes(self.matrices, self.rows, self.row_bytes)

    @property
    def tiles(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the buffers that `ScaleTiler` writes.

        The first holds the scale tiles. NVFP4 also has the signed codes, and a flag for each span that needs them.
        """
        scales = _bytes(self.row_blocks, self.spans, _SPAN_TILES * self.row_tiles * SCALE_TILE_BYTES)
        return [scales, self.codes_type, _bytes(self.row_blocks, self.spans)] if self.formats.is_nvfp4 else [scales]

    @functools.cached_property
    def codes(self) -> jax.Array:
        return pad_to(self.packed.data, self.row_bytes)

    def tensor_map(self, buffer: str) -> TensorMap:
        bits = self.spec.element.bits if self.is_spread else None
        sizes = (self.row_bytes * 8 // (bits or 8), self.rows, self.matrices)
        strides = (1, self.row_bytes, self.rows * self.row_bytes)
        return TensorMap(buffer, 1, sizes, strides, (*self.box, 1), spread_bits=bits)


def of_matmul(p: MatmulProblem, config: Config, w: Packed, x: Packed) -> tuple[Operand, Operand]:
    """Returns the weight and x as operands, in that order."""
    formats, x_batch = OperandFormats.of(p), p.batch if p.x_is_batched else 1
    n_blocks = p.matrices * ceil_div(p.n, LANES)
    m_blocks = (p.batch if p.is_m_grouped else x_batch) * config.m_blocks(p)
    weight_box, x_box = ((config.row_bytes(formats), rows) for rows in (LANES, config.block_m // config.blocks))
    return (
        Operand(formats, formats.w_spec, w, p.matrices, p.n, p.k, n_blocks, 1, weight_box),
        Operand(formats, formats.x_spec, x, x_batch, p.m, p.k, m_blocks, config.x_row_tiles, x_box),
    )


def _bytes(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.uint8)
