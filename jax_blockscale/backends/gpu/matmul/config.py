"""How a matmul kernel cuts up a product."""

import collections
import dataclasses
import math

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem

WARPGROUP_THREADS = 128
QUAD_TOKENS = 8
MAX_SPLIT_K = 8  # Hopper's largest portable cluster

# Group sizes are not known when a kernel is chosen. These, over their mean, stand for a mildly uneven router.
_POPULARITIES = (0.4, 0.6, 0.75, 0.9, 1.05, 1.2, 1.35, 1.75)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`channel_groups * k_groups` warpgroups of a block multiply. They are its consumers."""

    tokens: int  # of a block's output tile
    channel_groups: int  # warpgroups side by side along the channels
    group_tiles: int  # 64-channel tiles that each of them holds
    k_groups: int  # warpgroups that share the same outputs and take turns along K
    depth: int  # 64-deep tiles that a warpgroup takes from each stage
    split_k: int = 1  # blocks that share the same outputs
    stages: int = 2  # of a ring in shared memory
    grain: int = 0  # for a ragged product: a tile's MMAs take a multiple of this many tokens, or half
    # The epilogue's plan sets these.
    chunk_quads: int = 1  # quads of tokens that a warpgroup finishes at a time
    unrolls_chunks: bool = False  # on inner tiles

    @property
    def consumers(self) -> int:
        return self.channel_groups * self.k_groups

    @property
    def channel_tiles(self) -> int:
        return self.channel_groups * self.group_tiles

    @property
    def channels(self) -> int:
        return self.channel_tiles * TILE_N

    @property
    def stage_tiles(self) -> int:
        return self.k_groups * self.depth

    @property
    def parts(self) -> int:
        """Warpgroups that share out the tokens of an output tile, to finish them."""
        return self.k_groups

    @property
    def is_ragged(self) -> bool:
        return self.grain > 0

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of tokens that a tile's MMAs can take."""
        if not self.is_ragged:
            return (self.tokens,)
        return (*[self.grain // 2] * (self.grain > QUAD_TOKENS), *range(self.grain, self.tokens + 1, self.grain))

    @property
    def quads(self) -> int:
        return self.tokens // QUAD_TOKENS

    @property
    def owned_quads(self) -> int:
        """That one warpgroup finishes."""
        return ceil_div(self.quads, self.parts)

    def token_blocks(self, problem: MatmulProblem) -> int:
        """A ragged product may have fewer."""
        if not problem.is_m_grouped:
            return ceil_div(problem.tokens, self.tokens)
        runs = min(problem.group_counts.experts + 2, problem.tokens)  # two are the tokens in no group
        return runs + (problem.tokens - runs) // self.tokens

    def output_tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """Along the channels, the tokens and the batch."""
        return ceil_div(problem.channels, self.channels), self.token_blocks(problem), problem.batch

    def expected_tiles(self, problem: MatmulProblem) -> tuple[dict[int, float], float]:
        """How many output tiles have each width, and how many matrices they read, if tokens pick groups at random."""
        if not problem.is_m_grouped:
            return {self.tokens: math.prod(self.output_tiles(problem))}, problem.matrices
        groups, experts, _ = problem.group_counts
        by_width, matrices = collections.defaultdict[int, float](float), 0.0
        for popularity in _POPULARITIES:
            mean = popularity * problem.tokens / groups
            is_used = -math.expm1(-mean)
            size, count = min(mean / is_used, problem.tokens), is_used * problem.batch * experts / len(_POPULARITIES)
            blocks = math.ceil(size / self.tokens)
            width = next(width for width in self.widths if width * blocks >= size)
            by_width[width] += count * blocks * ceil_div(problem.channels, self.channels)
            matrices += count
        return by_width, matrices
