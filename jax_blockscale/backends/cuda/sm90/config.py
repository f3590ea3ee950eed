"""The shape of one Hopper matmul kernel, and what follows from it."""

from __future__ import annotations

import dataclasses

from jax_blockscale.array.tiling import TILE_DEPTH, TILE_ROWS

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
    multicast: int = 1  # blocks of a cluster that share the same activations
    stages: int = 2
    staged_store: bool = False  # write through shared memory and the copy engine

    @property
    def consumers(self) -> int:
        return self.channel_groups * self.k_groups

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP_THREADS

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
    def cluster(self) -> int:
        return self.split_k * self.multicast

    @property
    def is_persistent(self) -> bool:
        return self.parts == 1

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

    def with_most_stages(self, tile_bytes: int, shared_bytes: int, limit: int) -> Config | None:
        """The deepest ring of at most `limit` stages that fits, if any does."""
        deepest = min(limit, shared_bytes // self.stage_bytes(tile_bytes))
        rings = (dataclasses.replace(self, stages=stages) for stages in range(deepest, 1, -1))
        return next((ring for ring in rings if ring.shared_bytes(tile_bytes) <= shared_bytes), None)
