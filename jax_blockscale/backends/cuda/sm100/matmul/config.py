"""Defines the shape of one `sm100` matmul kernel, and the shared memory and tensor memory that it needs."""

import dataclasses

from jax_blockscale.backends.gpu.matmul import operands
from jax_blockscale.backends.gpu.matmul.config import Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up

LANES, COLUMNS = 128, 512  # the size of tensor memory
SCALE_TILE_ROWS, SCALE_TILE_BLOCKS = 128, 4  # a scale tile holds four scales for each of 128 rows
SCALE_TILE_BYTES = SCALE_TILE_ROWS * SCALE_TILE_BLOCKS
_SCALE_TILE_COLUMNS = 4  # the columns of tensor memory that a scale tile fills

# The epilogue takes a CTA's accumulators in subtiles of this shape, which is `kEpilogueTile` in the C++.
EPILOGUE_TILE = Tiling(block_m=32, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=2, wg_k_tiles=0, chunk_fragments=2)


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """`OperandFormats` describes the two operands of an `sm100` kernel, both of which are quantized."""

    @property
    def are_native(self) -> bool:
        """Returns whether the block-scaled tensor cores take this pair of formats."""
        if self.w_spec.element.is_integer or self.x_spec.element.is_integer:
            return False
        return self.w_spec.scale is self.x_spec.scale and not self.w_spec.has_float_scales

    @property
    def is_nvfp4(self) -> bool:
        return self.w_spec.has_tensor_scale

    @property
    def block(self) -> int:
        return self.w_spec.block_length(0)

    @property
    def container_bits(self) -> int:
        """Returns the bits that a code takes in shared memory."""
        return 4 if self.w_spec.element.bits == self.x_spec.element.bits == 4 else 8

    @property
    def kind(self) -> str:
        """Returns the kind of `tcgen05.mma` that multiplies this pair."""
        return "mxf4nvf4" if self.is_nvfp4 else "mxf4" if self.container_bits == 4 else "mxf8f6f4"


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """A `Config` is the shape of one `sm100` matmul kernel.

    Here `warpgroups_n` counts the CTAs that share each MMA, which is one or two. `split_k` counts jobs, which the
    persistent CTAs take one after another, and not CTAs.
    """

    warpgroups_n: int = 1
    wg_n_tiles: int = EPILOGUE_TILE.wg_n_tiles
    warpgroups_k: int = 1
    wg_k_tiles: int = 2
    stages: int = 10  # an upper limit: the plan has as many stages as fit
    accumulators: int = 2  # accumulator tiles in tensor memory; with two, the epilogue overlaps the next tile's MMAs

    @property
    def blocks(self) -> int:
        """Returns the number of CTAs in a cluster."""
        return self.warpgroups_n

    @property
    def x_row_tiles(self) -> int:
        """Returns how many scale tiles it takes to cover the `block_m` rows of x."""
        return ceil_div(self.block_m, SCALE_TILE_ROWS)

    def row_bytes(self, formats: OperandFormats) -> int:
        """Returns the bytes of codes that one row has in a pipeline stage."""
        return self.block_k * formats.container_bits // 8

    def stage_bytes(self, formats: OperandFormats) -> int:
        """Returns `sizeof(Loader::Stage)`."""
        codes = (LANES + self.block_m // self.blocks) * self.row_bytes(formats)
        return round_up(codes + self._scale_tiles(formats) * SCALE_TILE_BYTES, 1024)

    def shared_bytes(self, formats: OperandFormats, writer_bytes: int) -> int:
        """Returns `sizeof(Matmul::Shared)`, whose last 1024 bytes hold the barriers."""
        return self.stages * self.stage_bytes(formats) + writer_bytes + 1024

    def columns(self, formats: OperandFormats) -> int:
        """Returns `TensorMemory::kColumns`, the columns of tensor memory that the kernel uses."""
        return self.accumulators * self.block_m + self.stages * self._scale_tiles(formats) * _SCALE_TILE_COLUMNS

    def _scale_tiles(self, formats: OperandFormats) -> int:
        """Returns the number of scale tiles in a stage, for both operands together."""
        return self.block_k // formats.block // SCALE_TILE_BLOCKS * (1 + self.x_row_tiles)
