"""This module defines how an NVIDIA matmul kernel tiles its problem.

The terms are those of cc/kernels/common/matmul/config.cuh:

- An *output tile* is the `block_m` by `block_n` results of one CTA.
- A *weight tile* is 64 of N by 64 of K. Names such as `wg_n_tiles` count these.
- A *consumer* is a warpgroup that multiplies.
- A *step* is the `block_k` of K that one pipeline stage holds.
- The *partials* of a result are its split-K sums, one for each warpgroup that works on it.
- An *n8 fragment* is the accumulators for 8 rows of x. The weight is the MMA's A operand, so M is its n.
- A *ragged* matmul is M-grouped.
"""

import collections
import dataclasses
import math

from jax_blockscale.array.bit_layouts import TILE_K, TILE_N
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem

WARPGROUP_THREADS = 128
FRAGMENT_M = 8  # rows of x in an n8 fragment
MAX_SPLIT_K = 8  # Hopper's largest portable cluster

# Group sizes are not known when a kernel is chosen. These multiples of the mean size stand for a mildly uneven router.
_POPULARITIES = (0.4, 0.6, 0.75, 0.9, 1.05, 1.2, 1.35, 1.75)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A `Tiling` is a kernel's compile-time shape. Its CTA has `warpgroups_n` by `warpgroups_k` consumers."""

    block_m: int  # rows of x in an output tile
    warpgroups_n: int  # consumers side by side along N
    wg_n_tiles: int  # weight tiles along N that each consumer takes
    warpgroups_k: int  # consumers that work on the same results, and split each step's K between them
    wg_k_tiles: int  # weight tiles along K that each consumer takes from a stage
    split_k: int = 1  # CTAs that work on the same output tile, and split K between them
    stages: int = 2  # pipeline stages in shared memory
    # In a ragged kernel, a tile's MMAs take a multiple of this many rows, or half of it. It is zero in other kernels.
    m_granularity: int = 0
    # The epilogue's plan sets the next two.
    chunk_fragments: int = 1  # n8 fragments in a chunk, which a warpgroup takes through the epilogue at one time
    unrolls_chunks: bool = False  # the loop over chunks is unrolled, in tiles that do not cross the result's edge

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
        """Returns how many warpgroups add up their partials of a result. They share out its tile's epilogue by rows."""
        return self.warpgroups_k

    @property
    def is_ragged(self) -> bool:
        return self.m_granularity > 0

    @property
    def tile_m_values(self) -> tuple[int, ...]:
        """Returns the numbers of rows of x that a tile's MMAs can take. A ragged kernel has a mainloop for each."""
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
        """Returns how many of a tile's n8 fragments one warpgroup takes through the epilogue."""
        return ceil_div(self.fragments, self.partials)

    def m_blocks(self, problem: MatmulProblem) -> int:
        """Returns the number of output tiles along M. For a ragged matmul, that is an upper bound."""
        if not problem.is_m_grouped:
            return ceil_div(problem.m, self.block_m)
        runs = min(problem.group_counts.experts + 2, problem.m)  # two runs are the rows before and after all groups
        return runs + (problem.m - runs) // self.block_m

    def output_tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """Returns the numbers of output tiles along N, M and the batch."""
        return ceil_div(problem.n, self.block_n), self.m_blocks(problem), problem.batch

    def expected_tiles(self, problem: MatmulProblem) -> tuple[dict[int, float], float]:
        """Returns how many output tiles have each `tile_m`, and how many weight matrices they read.

        For a ragged matmul these are estimates, which assume that rows pick their groups at random.
        """
        if not problem.is_m_grouped:
            return {self.block_m: math.prod(self.output_tiles(problem))}, problem.matrices
        groups, experts, _ = problem.group_counts
        by_tile_m, matrices = collections.defaultdict[int, float](float), 0.0
        for popularity in _POPULARITIES:
            mean = popularity * problem.m / groups
            is_used = -math.expm1(-mean)  # the chance that a Poisson-sized group has any rows
            size, count = min(mean / is_used, problem.m), is_used * problem.batch * experts / len(_POPULARITIES)
            blocks = math.ceil(size / self.block_m)
            tile_m = next(tile_m for tile_m in self.tile_m_values if tile_m * blocks >= size)
            by_tile_m[tile_m] += count * blocks * ceil_div(problem.n, self.block_n)
            matrices += count
        return by_tile_m, matrices
