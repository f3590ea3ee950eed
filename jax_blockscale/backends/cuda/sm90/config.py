"""The shape of one Hopper matmul kernel, and what follows from it."""

import dataclasses

from jax_blockscale.array.tiling import TILE_DEPTH, TILE_ROWS
from jax_blockscale.backends.interface import MatmulProblem

WARPGROUP_THREADS = 128
MAX_SPLIT_K = 8  # the largest portable cluster
_ROW_BYTES = 2 * TILE_DEPTH  # one token's 16-bit values in a tile


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(size: int, multiple: int) -> int:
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
    staged_store: bool = False  # write through shared memory and the copy engine

    @property
    def consumers(self) -> int:
        return self.channel_groups * self.k_groups

    @property
    def threads(self) -> int:
        moves_registers = self.group_tiles * self.tokens > 128
        return self.consumers * WARPGROUP_THREADS + (WARPGROUP_THREADS if moves_registers else 32)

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

    def output_tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """How many there are along the channels, the tokens and the batch."""
        return ceil_div(problem.channels, self.channels), ceil_div(problem.tokens, self.tokens), problem.batch

    def stage_bytes(self, tile_bytes: int) -> int:
        return _round_up(self.stage_tiles * (self.tokens * _ROW_BYTES + self.channel_tiles * tile_bytes), 1024)

    def shared_bytes(self, tile_bytes: int) -> int:
        """`sizeof(Matmul::Shared)`, which the generated source asserts."""
        staging = self.channel_tiles * self.tokens * _ROW_BYTES if self.staged_store else 16
        inbox = 16
        if self.parts > 1:
            quads = self.group_tiles * self.tokens // 8
            owners = self.channel_groups * ceil_div(min(quads, self.parts), self.split_k)
            slots = owners * ceil_div(quads, self.parts) * (self.parts - 1) * WARPGROUP_THREADS
            inbox = 16 * slots + _round_up(8 * self.consumers, 16)
        return _round_up(self.stages * (self.stage_bytes(tile_bytes) + 16) + staging + inbox, 1024)
