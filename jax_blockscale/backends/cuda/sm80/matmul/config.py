"""The shape of one `sm80` matmul kernel, and what follows from it."""

import dataclasses

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu.matmul import operands
from jax_blockscale.backends.gpu.matmul.config import WARPGROUP_THREADS, Tiling
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.formats import SPECS

QUANTIZED_BLOCK_K = 128  # of a stage of quantized activations: a token's scales are then whole words


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """The activations have an `x_format` only on the block-scaled tensor cores of `sm120`."""

    @property
    def has_group_scales(self) -> bool:
        """Whether float32 scales change along K."""
        spec = SPECS[self.format]
        return spec.has_float_scales and spec.block is not None

    @property
    def x_bits(self) -> int:
        """That the tensor cores take for one activation. Only beside another does a 4-bit code not take a byte."""
        if self.x_format is None:
            return 16 * self.terms
        return 4 if SPECS[self.x_format].element.bits == SPECS[self.format].element.bits == 4 else 8

    @property
    def x_row_bytes(self) -> int:
        """For each tile of K."""
        scales = 0 if self.x_format is None else prepared.scales_per_tile(SPECS[self.x_format])
        return TILE_K * self.x_bits // 8 + scales


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """Each of the `warpgroups_k` has a ring of its own."""

    resident_blocks: int = 1  # on an SM, which sets a thread's registers

    @property
    def threads(self) -> int:
        return self.consumers * WARPGROUP_THREADS

    @property
    def acc_bytes(self) -> int:
        """`sizeof(Partial)`."""
        return 4 * self.block_n * self.block_m

    def stage_bytes(self, formats: OperandFormats) -> int:
        """`sizeof(Loader::Stage)`."""
        weights = self.block_n_tiles * (formats.tile_bytes + 4 * TILE_N * formats.has_group_scales)
        return round_up(self.wg_k_tiles * (self.block_m * formats.x_row_bytes + weights), 1024)

    def shared_bytes(self, formats: OperandFormats) -> int:
        """For the rings, and after them for the sums that are to be added."""
        return self.warpgroups_k * max(
            self.stages * self.stage_bytes(formats), self.acc_bytes * (self.warpgroups_k > 1)
        )
