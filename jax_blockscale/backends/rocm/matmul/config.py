"""This module defines a gfx950 matmul kernel's tiling, and chooses one for a problem.

The choice is by rule, since there are no timings from this hardware to fit a cost model to.
"""

import dataclasses
import math

from jax_blockscale.backends.gpu.epilogue.operands import outputs
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.backends.rocm.compiler import WAVE_THREADS
from jax_blockscale.backends.rocm.matmul.operands import BLOCK_K, OperandFormats

MAX_SPLIT_K = 32
_COMPUTE_UNITS, _LDS_BYTES = 256, 160 << 10  # an MI355X's compute units, and the LDS of each
_MAX_STAGES, _MIN_SPLIT_K_TILES = 4, 4


@dataclasses.dataclass(frozen=True)
class Config:
    """A `Config` is a kernel's shape: a tile for each block, which is cut into waves' tiles, and those into MFMAs'."""

    block_m: int  # rows of x in a block's tile
    block_n: int  # columns of the result in a block's tile
    wave_m: int  # rows in a wave's tile
    wave_n: int  # columns in a wave's tile
    mma: int  # the side of an MFMA's tile: 16 or 32
    stages: int = 2  # pipeline stages in LDS
    split_k: int = 1  # blocks that work on the same tile, and split K between them

    @property
    def threads(self) -> int:
        return self.block_m // self.wave_m * (self.block_n // self.wave_n) * WAVE_THREADS

    def stage_bytes(self, formats: OperandFormats) -> int:
        """Returns `sizeof(Mainloop::Stage)`. Each array in it is padded to a whole number of a wave's copies."""
        sides = ((self.block_m, formats.x_row_bytes), (self.block_n, formats.w_row_bytes))
        return sum(
            round_up(rows * size, WAVE_THREADS * (4 if size % 16 else 16)) for rows, sizes in sides for size in sizes
        )

    def m_tiles(self, problem: MatmulProblem) -> int:
        """Returns the number of output tiles along M. For a ragged (M-grouped) matmul, that is an upper bound."""
        # The rows before all groups, and those after them, have tiles of their own.
        row_groups = min(problem.group_counts.experts + 2, problem.m) if problem.is_m_grouped else 1
        return row_groups + (problem.m - row_groups) // self.block_m

    def tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """Returns the numbers of output tiles along M, N and the batch."""
        return self.m_tiles(problem), ceil_div(problem.n, self.block_n), problem.batch

    def holds_quantized_blocks(self, problem: MatmulProblem) -> bool:
        """Says whether each scale block of a quantized result lies within one tile."""
        return all(self.block_n % output.view.span == 0 for output in outputs(problem.epilogue) if output.spec)


SHAPES = (
    Config(block_m=16, block_n=128, wave_m=16, wave_n=32, mma=16),
    Config(block_m=64, block_n=128, wave_m=64, wave_n=32, mma=32),
    Config(block_m=128, block_n=128, wave_m=64, wave_n=64, mma=16),
    Config(block_m=128, block_n=256, wave_m=64, wave_n=64, mma=32),
)


def shapes(formats: OperandFormats) -> list[Config]:
    """Returns the shapes for these formats. The decoding mainloop takes only the first two of `SHAPES`.

    Each gets as many stages as leave LDS for a second block, but at least two.
    """
    return [
        dataclasses.replace(shape, stages=min(max(_LDS_BYTES // 2 // shape.stage_bytes(formats), 2), _MAX_STAGES))
        for shape in (SHAPES if formats.x_format else SHAPES[:2])
    ]


def choose(problem: MatmulProblem) -> Config:
    """Returns the configuration for `problem`.

    It takes the smallest `block_m` that holds a group's rows, and a wider tile only if that still fills the card. It
    then splits K over any idle compute units. The epilogue has no say, so a quantized result comes from the bits of the
    float32 one.
    """
    if problem.options.config is not None:
        return problem.options.config
    candidates = shapes(OperandFormats.of(problem))
    m = ceil_div(problem.m, max(problem.group_counts.groups, 1)) if problem.is_m_grouped else problem.m
    block_m = next((shape for shape in candidates if shape.block_m >= m), candidates[-1]).block_m
    narrowest, *wider = (shape for shape in candidates if shape.block_m == block_m)
    shape = next((shape for shape in wider if math.prod(shape.tiles(problem)) >= _COMPUTE_UNITS), narrowest)

    k_tiles = ceil_div(problem.k, BLOCK_K) // (problem.batch if problem.is_k_grouped else 1)
    useful = min(_COMPUTE_UNITS // math.prod(shape.tiles(problem)), k_tiles // _MIN_SPLIT_K_TILES, MAX_SPLIT_K)
    return dataclasses.replace(shape, split_k=problem.options.split_k or max(useful, 1))
