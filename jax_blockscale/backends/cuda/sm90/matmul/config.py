"""The shape of one Hopper matmul kernel, and what follows from it."""

import dataclasses

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M, WARPGROUP_THREADS, Tiling
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """A block has a producer beside its consumers, and the blocks that split K are a cluster."""

    persistent: bool = False  # a block takes many output tiles; only where nothing is split
    tma_store: bool = False  # write through shared memory and TMA, where a result allows it
    stores_chunks: bool = False  # as each is finished: sooner for a block's only tile, but at a barrier each
    cluster_blocks: int = 1  # persistent blocks that take neighbouring tokens and fetch each weight once for all
    promotes: bool = False  # there is a second accumulator, for one MMA's results. The next three need one.
    m_splits: int = 1  # MMAs that share out the tokens, and one decoding of the weights
    looks_ahead: bool = False  # the next stage's weights are decoded under this one's MMAs
    swap_ab: bool = True  # the weight is the MMA's A operand, so that M is its column count
    # The epilogue's plan sets these.
    stage_chunks: int = 1  # chunks whose operands share a stage
    direct_epilogue: bool = False  # without `swap_ab`, the epilogue takes the accumulators with no transpose

    @property
    def threads(self) -> int:
        producer_warps = 4 if self.moves_registers else 1 + self.is_ragged
        return self.consumers * WARPGROUP_THREADS + 32 * producer_warps

    @property
    def partials(self) -> int:
        return self.warpgroups_k * self.split_k

    @property
    def mma_columns(self) -> int:
        return self.block_m // self.m_splits if self.swap_ab else self.wg_n_tiles * TILE_N

    def with_block_m(self, tile_m: int) -> "Config":
        return dataclasses.replace(self, block_m=tile_m, m_splits=ceil_div(tile_m * self.m_splits, self.block_m))

    @property
    def moves_registers(self) -> bool:
        """Whether consumers take most of the producer's."""
        return self.wg_n_tiles * self.block_m + self.promotes * self.mma_columns > (64 if self.consumers == 4 else 128)

    def chunk_m(self, count: int = 1) -> int:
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
        """`sizeof(Matmul::Shared)`, which the generated source asserts."""
        inbox = 16
        if self.partials > 1:
            owners = self.warpgroups_n * ceil_div(min(self.fragments, self.partials), self.split_k)
            slots = owners * self.owned_fragments * self.wg_n_tiles * (self.partials - 1) * WARPGROUP_THREADS
            inbox = 16 * slots + round_up(8 * self.consumers, 16)
        queue = 176 if self.is_ragged else 16
        return round_up(self.stages * (stage_bytes + 16) + max(writer_bytes, 16) + inbox + queue, 1024)
