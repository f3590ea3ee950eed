"""The shape of one `sm100` matmul kernel, and what follows from it."""

import dataclasses

from jax_blockscale.backends.gpu.matmul import operands
from jax_blockscale.backends.gpu.matmul.config import Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up

LANES, COLUMNS = 128, 512  # of tensor memory
SCALE_TILE_ROWS, SCALE_TILE_BLOCKS = 128, 4
SCALE_TILE_BYTES = SCALE_TILE_ROWS * SCALE_TILE_BLOCKS
_SCALE_TILE_COLUMNS = 4

# What the epilogue finishes at a time.
EPILOGUE_TILE = Tiling(block_m=32, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=2, wg_k_tiles=0, chunk_fragments=2)


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """Both operands of an `sm100` kernel are quantized."""

    @property
    def are_native(self) -> bool:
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
        """That a code takes in shared memory."""
        return 4 if self.w_spec.element.bits == self.x_spec.element.bits == 4 else 8

    @property
    def kind(self) -> str:
        """Of `tcgen05.mma`."""
        return "mxf4nvf4" if self.is_nvfp4 else "mxf4" if self.container_bits == 4 else "mxf8f6f4"


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """The `warpgroups_n` are blocks, of which two may share each MMA. `split_k` counts jobs, and not blocks."""

    warpgroups_n: int = 1
    wg_n_tiles: int = EPILOGUE_TILE.wg_n_tiles
    warpgroups_k: int = 1
    wg_k_tiles: int = 2
    stages: int = 10  # at most: the plan has as many as fit
    accumulators: int = 2  # with two, the epilogue overlaps the next tile

    @property
    def blocks(self) -> int:
        return self.warpgroups_n

    @property
    def x_row_tiles(self) -> int:
        """Of scales."""
        return ceil_div(self.block_m, SCALE_TILE_ROWS)

    def row_bytes(self, formats: OperandFormats) -> int:
        return self.block_k * formats.container_bits // 8

    def stage_bytes(self, formats: OperandFormats) -> int:
        """`sizeof(Loader::Stage)`."""
        codes = (LANES + self.block_m // self.blocks) * self.row_bytes(formats)
        return round_up(codes + self._scale_tiles(formats) * SCALE_TILE_BYTES, 1024)

    def shared_bytes(self, formats: OperandFormats, writer_bytes: int) -> int:
        """`sizeof(Matmul::Shared)`, which ends with the barriers."""
        return self.stages * self.stage_bytes(formats) + writer_bytes + 1024

    def columns(self, formats: OperandFormats) -> int:
        """`TensorMemory::kColumns`."""
        return self.accumulators * self.block_m + self.stages * self._scale_tiles(formats) * _SCALE_TILE_COLUMNS

    def _scale_tiles(self, formats: OperandFormats) -> int:
        """Of both operands, in a stage."""
        return self.block_k // formats.block // SCALE_TILE_BLOCKS * (1 + self.x_row_tiles)
