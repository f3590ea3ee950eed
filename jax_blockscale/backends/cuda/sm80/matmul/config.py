"""Defines the shape of one `sm80` matmul kernel, and the shared memory that it needs."""

import dataclasses

from jax_blockscale.array import prepared
from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu.matmul import operands
from jax_blockscale.backends.gpu.matmul.config import WARPGROUP_THREADS, Tiling
from jax_blockscale.backends.gpu.sizes import round_up
from jax_blockscale.formats import SPECS

QUANTIZED_BLOCK_K = 128  # the K of a stage of quantized activations, at which a row's scales are whole words


@dataclasses.dataclass(frozen=True)
class OperandFormats(operands.OperandFormats):
    """`OperandFormats` describes the operands of an `sm80` kernel. Only `sm120`'s mainloop has an `x_format`."""

    @property
    def has_group_scales(self) -> bool:
        """Returns whether the weight has float32 scales that change along K, and multiply the accumulators."""
        return not (self.is_plain or self.is_dgrad) and self.w_spec.has_float_scales and self.w_spec.block is not None

    @property
    def x_bits(self) -> int:
        """Returns the bits that the tensor cores take for one activation.

        A code takes a whole byte, unless both operands have 4-bit codes.
        """
        if self.x_format is None:
            return 16 * self.terms
        return 4 if SPECS[self.x_format].element.bits == self.w_spec.element.bits == 4 else 8

    @property
    def x_row_bytes(self) -> int:
        """Returns the bytes of one row of x, with its scales, in each tile of K."""
        scales = 0 if self.x_format is None else prepared.scales_per_tile(SPECS[self.x_format])
        return TILE_K * self.x_bits // 8 + scales


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """A `Config` is the shape of one `sm80` matmul kernel. Each of its `warpgroups_k` teams has its own pipeline."""

    resident_blocks: int = 1  # the CTAs that share an SM, which limits a thread's registers

    @property
    def threads(self) -> int:
        return self.consumers * WARPGROUP_THREADS

    @property
    def acc_bytes(self) -> int:
        """Returns the bytes of an output tile's accumulators, which is `sizeof(Partial)`."""
        return 4 * self.block_n * self.block_m

    def stage_bytes(self, formats: OperandFormats) -> int:
        """Returns `sizeof(Loader::Stage)`."""
        scales = TILE_N * (formats.has_group_scales or formats.is_dgrad)
        weights = self.block_n_tiles * (formats.tile_bytes + 4 * scales)
        return round_up(self.wg_k_tiles * (self.block_m * formats.x_row_bytes + weights), 1024)

    def shared_bytes(self, formats: OperandFormats) -> int:
        """Returns the shared memory for the teams' pipelines, which their split-K partials then reuse."""
        return self.warpgroups_k * max(
            self.stages * self.stage_bytes(formats), self.acc_bytes * (self.warpgroups_k > 1)
        )
