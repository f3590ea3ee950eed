"""The shape of one Hopper matmul kernel, and what follows from it."""

import dataclasses

from jax_blockscale.array.layouts import TILE_ROWS
from jax_blockscale.backends.interface import MatmulProblem

WARPGROUP_THREADS = 128
QUAD_TOKENS = 8
MAX_SPLIT_K = 8  # the largest portable cluster


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Config:
    """A block has `channel_groups * k_groups` consumer warpgroups and one producer."""

    tokens: int  # of a block's output tile
    channel_groups: int  # warpgroups side by side along the channels
    group_tiles: int  # 64-channel tiles that each of them holds
    k_groups: int  # warpgroups that share the same outputs and take turns along K
    depth: int  # 64-deep tiles that a warpgroup takes from each stage
    split_k: int = 1  # blocks of a cluster that share the same outputs
    stages: int = 2  # of the ring in shared memory
    persistent: bool = False  # a block takes many output tiles; only where nothing is split
    staged_store: bool = False  # write through shared memory and the copy engine, where a result allows it
    stores_chunks: bool = False  # as each is finished: sooner for a block's only tile, but at a barrier each
    cluster_blocks: int = 1  # persistent blocks that take neighbouring tokens and fetch each weight once for all
    promotes: bool = False  # there is a second accumulator, for one MMA's results. The next three need one.
    bands: int = 1  # MMAs that share out the tokens, and one decoding of the weights
    looks_ahead: bool = False  # the next stage's weights are decoded under this one's MMAs
    transposes: bool = False  # tokens are the MMA's rows
    grain: int = 0  # for a ragged product: a tile's MMAs take a multiple of this many tokens, or half
    # The epilogue's plan sets these.
    chunk_quads: int = 1  # quads of tokens that a warpgroup finishes at a time
    stage_chunks: int = 1  # chunks whose operands share a stage
    unrolls_chunks: bool = False  # on inner tiles
    skips_turn: bool = False  # it takes a transposed mainloop's sums as they are

    @property
    def consumers(self) -> int:
        return self.channel_groups * self.k_groups

    @property
    def threads(self) -> int:
        producer_warps = 4 if self.moves_registers else 1 + self.is_ragged
        return self.consumers * WARPGROUP_THREADS + 32 * producer_warps

    @property
    def channel_tiles(self) -> int:
        return self.channel_groups * self.group_tiles

    @property
    def channels(self) -> int:
        return self.channel_tiles * TILE_ROWS

    @property
    def stage_tiles(self) -> int:
        return self.k_groups * self.depth

    @property
    def parts(self) -> int:
        """Partial sums of each output."""
        return self.k_groups * self.split_k

    @property
    def mma_columns(self) -> int:
        return self.group_tiles * TILE_ROWS if self.transposes else self.tokens // self.bands

    @property
    def is_ragged(self) -> bool:
        return self.grain > 0

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of tokens that a tile's MMAs can take."""
        if not self.is_ragged:
            return (self.tokens,)
        return (*[self.grain // 2] * (self.grain > QUAD_TOKENS), *range(self.grain, self.tokens + 1, self.grain))

    def narrowed(self, width: int) -> "Config":
        return dataclasses.replace(self, tokens=width, bands=ceil_div(width * self.bands, self.tokens))

    @property
    def quads(self) -> int:
        return self.tokens // QUAD_TOKENS

    @property
    def owned_quads(self) -> int:
        """That one warpgroup finishes."""
        return ceil_div(self.quads, self.parts)

    @property
    def moves_registers(self) -> bool:
        """Whether consumers take most of the producer's."""
        return self.group_tiles * self.tokens + self.promotes * self.mma_columns > (64 if self.consumers == 4 else 128)

    def chunk_tokens(self, count: int = 1) -> int:
        return min(count * self.chunk_quads * self.parts, self.quads) * QUAD_TOKENS

    def output_tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """How many there are along the channels, the tokens and the batch. A ragged product may have fewer."""
        token_blocks = round_up(ceil_div(problem.tokens, self.tokens), self.cluster_blocks)
        if problem.ragged:
            runs = min(problem.ragged.experts + 2, problem.tokens)  # two are the tokens in no group
            token_blocks = runs + (problem.tokens - runs) // self.tokens
        return ceil_div(problem.channels, self.channels), token_blocks, problem.batch

    def shared_bytes(self, stage_bytes: int, writer_bytes: int = 0) -> int:
        """`sizeof(Matmul::Shared)`, which the generated source asserts."""
        inbox = 16
        if self.parts > 1:
            owners = self.channel_groups * ceil_div(min(self.quads, self.parts), self.split_k)
            slots = owners * self.owned_quads * self.group_tiles * (self.parts - 1) * WARPGROUP_THREADS
            inbox = 16 * slots + round_up(8 * self.consumers, 16)
        queue = 176 if self.is_ragged else 16
        return round_up(self.stages * (stage_bytes + 16) + max(writer_bytes, 16) + inbox + queue, 1024)
