"""How a matmul kernel cuts up a product."""

import collections
import dataclasses
import math

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem

WARPGROUP_THREADS = 128
FRAGMENT_M = 8
MAX_SPLIT_K = 8  # Hopper's largest portable cluster

# Group sizes are not known when a kernel is chosen. These, over their mean, stand for a mildly uneven router.
_POPULARITIES = (0.4, 0.6, 0.75, 0.9, 1.05, 1.2, 1.35, 1.75)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`warpgroups_n * warpgroups_k` warpgroups of a block multiply. They are its consumers."""

    block_m: int  # of a block's output tile
    warpgroups_n: int  # warpgroups side by side along the channels
    wg_n_tiles: int  # 64-channel tiles that each of them holds
    warpgroups_k: int  # warpgroups that share the same outputs and take turns along K
    wg_k_tiles: int  # 64-deep tiles that a warpgroup takes from each stage
    split_k: int = 1  # blocks that share the same outputs
    stages: int = 2  # of a ring in shared memory
    m_granularity: int = 0  # for a ragged product: a tile's MMAs take a multiple of this many tokens, or half
    # The epilogue's plan sets these.
    chunk_fragments: int = 1  # quads of tokens that a warpgroup finishes at a time
    unrolls_chunks: bool = False  # on inner tiles

    @property
    def consumers(self) -> int:
        return self.warpgroups_n * self.warpgroups_k

    @property
    def block_n_tiles(self) -> int:
        return self.warpgroups_n * self.wg_n_tiles

    @property
    def block_n(self) -> int:
        return self.block_n_tiles * TILE_N

    @property
    def block_k_tiles(self) -> int:
        return self.warpgroups_k * self.wg_k_tiles

    @property
    def block_k(self) -> int:
        return self.block_k_tiles * TILE_K

    @property
    def partials(self) -> int:
        """Warpgroups that share out the tokens of an output tile, to finish them."""
        return self.warpgroups_k

    @property
    def is_ragged(self) -> bool:
        return self.m_granularity > 0

    @property
    def tile_m_values(self) -> tuple[int, ...]:
        """The numbers of tokens that a tile's MMAs can take."""
        if not self.is_ragged:
            return (self.block_m,)
        return (
            *[self.m_granularity // 2] * (self.m_granularity > FRAGMENT_M),
            *range(self.m_granularity, self.block_m + 1, self.m_granularity),
        )

    @property
    def fragments(self) -> int:
        return self.block_m // FRAGMENT_M

    @property
    def owned_fragments(self) -> int:
        """That one warpgroup finishes."""
        return ceil_div(self.fragments, self.partials)

    def m_blocks(self, problem: MatmulProblem) -> int:
        """A ragged product may have fewer."""
        if not problem.is_m_grouped:
            return ceil_div(problem.m, self.block_m)
        runs = min(problem.group_counts.experts + 2, problem.m)  # two are the tokens in no group
        return runs + (problem.m - runs) // self.block_m

    def output_tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """Along the channels, the tokens and the batch."""
        return ceil_div(problem.n, self.block_n), self.m_blocks(problem), problem.batch

    def expected_tiles(self, problem: MatmulProblem) -> tuple[dict[int, float], float]:
        """How many output tiles have each width, and how many matrices they read, if tokens pick groups at random."""
        if not problem.is_m_grouped:
            return {self.block_m: math.prod(self.output_tiles(problem))}, problem.matrices
        groups, experts, _ = problem.group_counts
        by_tile_m, matrices = collections.defaultdict[int, float](float), 0.0
        for popularity in _POPULARITIES:
            mean = popularity * problem.m / groups
            is_used = -math.expm1(-mean)
            size, count = min(mean / is_used, problem.m), is_used * problem.batch * experts / len(_POPULARITIES)
            blocks = math.ceil(size / self.block_m)
            tile_m = next(tile_m for tile_m in self.tile_m_values if tile_m * blocks >= size)
            by_tile_m[tile_m] += count * blocks * ceil_div(problem.n, self.block_n)
            matrices += count
        return by_tile_m, matrices
