"""This module defines the configuration of a Hopper matmul kernel. gpu/matmul/config.py defines the terms."""

import dataclasses

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M, WARPGROUP_THREADS, Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """A `Config` adds Hopper's choices to a `Tiling`.

    A CTA has a producer, which loads the pipeline's stages, beside its consumers. The CTAs that split K are a cluster.
    """

    persistent: bool = False  # each CTA loops over many output tiles; only where K is not split
    tma_store: bool = False  # results go through shared memory and TMA, where their layout allows it
    # A TMA store is issued for each epilogue chunk, and not for the whole tile. That lowers latency when a CTA has one
    # tile, and costs a barrier for each chunk.
    stores_chunks: bool = False
    cluster_blocks: int = 1  # persistent CTAs that take adjacent tiles along M, and share their weights by multicast
    # With a few rows, all of x stays in shared memory, which has room for this many rows of this many bytes.
    resident_rows: int = 0
    resident_row_bytes: int = 0
    # The MMAs sum each scale group of K into a second accumulator, which is then scaled and added to the main one.
    # Only such a kernel may change the next four.
    promotes: bool = False
    m_splits: int = 1  # MMAs that share out a tile's rows, and share one decoding of the weights
    looks_ahead: bool = False  # the next stage's weights are decoded while this stage's MMAs run
    swap_ab: bool = True  # the weight is the MMA's A operand, so that M is its column count
    holds_x_scales: bool = False  # a step's scales of x stay in registers for all of a warpgroup's weight tiles
    # The epilogue's plan sets the next two.
    stage_chunks: int = 1  # epilogue chunks whose operands share a pipeline stage
    direct_epilogue: bool = False  # without `swap_ab`, the epilogue takes the accumulators with no transpose

    @property
    def threads(self) -> int:
        producer_warps = 4 if self.moves_registers else 1 + self.is_ragged
        return self.consumers * WARPGROUP_THREADS + 32 * producer_warps

    @property
    def partials(self) -> int:
        """Returns how many warpgroups add up their partials of a result, which here includes the whole cluster's."""
        return self.warpgroups_k * self.split_k

    @property
    def mma_columns(self) -> int:
        """Returns the n of the kernel's wgmma instruction."""
        return self.block_m // self.m_splits if self.swap_ab else self.wg_n_tiles * TILE_N

    def with_block_m(self, tile_m: int) -> "Config":
        """Returns the configuration of a ragged kernel's mainloop for tiles of up to `tile_m` rows."""
        return dataclasses.replace(self, block_m=tile_m, m_splits=ceil_div(tile_m * self.m_splits, self.block_m))

    @property
    def moves_registers(self) -> bool:
        """Says whether the consumers take most of the producer's registers, which makes it a whole warpgroup."""
        return self.wg_n_tiles * self.block_m + self.promotes * self.mma_columns > (64 if self.consumers == 4 else 128)

    @property
    def streams_plain_weights(self) -> bool:
        """Says whether, with a plain weight, the tile has so few rows that only memory limits it."""
        return self.block_m <= 16 and not self.is_ragged

    @property
    def resident_bytes(self) -> int:
        return self.resident_rows * self.resident_row_bytes

    def chunk_m(self, count: int = 1) -> int:
        """Returns the rows that `count` epilogue chunks span, over all the warpgroups that share out the tile."""
        return min(count * self.chunk_fragments * self.partials, self.fragments) * FRAGMENT_M

    def m_blocks(self, problem: MatmulProblem) -> int:
        return round_up(super().m_blocks(problem), self.cluster_blocks)

    def grid(self, problem: MatmulProblem, gpu: Gpu) -> tuple[int, int, int]:
        n_blocks, m_blocks, batch = self.output_tiles(problem)
        if self.persistent:
            blocks = min(n_blocks * m_blocks * batch, gpu.multiprocessors)
            return (blocks - blocks % self.cluster_blocks, 1, 1)
        if self.is_ragged:
            return (n_blocks * m_blocks * batch * self.split_k, 1, 1)
        return (n_blocks * self.split_k, m_blocks, batch)

    def shared_bytes(self, stage_bytes: int, writer_bytes: int = 0) -> int:
        """Returns `sizeof(Matmul::Shared)` and the bytes of any resident activations."""
        inbox = 16  # where the split-K partials of other warpgroups arrive
        if self.partials > 1:
            owners = self.warpgroups_n * ceil_div(min(self.fragments, self.partials), self.split_k)
            slots = owners * self.owned_fragments * self.wg_n_tiles * (self.partials - 1) * WARPGROUP_THREADS
            inbox = 16 * slots + round_up(8 * self.consumers, 16)
        queue = 176 if self.is_ragged else 16  # where a ragged kernel's scheduler puts its tiles
        fixed = round_up(self.stages * (stage_bytes + 16) + max(writer_bytes, 16) + inbox + queue, 1024)
        return fixed + self.resident_bytes
