"""The shape of a matmul kernel, and which one a product gets. With no card to time, the choice is by rule."""

import dataclasses
import math

from jax_blockscale.backends.gpu.epilogue.operands import outputs
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.backends.rocm.compiler import WAVE_THREADS
from jax_blockscale.backends.rocm.matmul.operands import STEP_DEPTH, OperandFormats

MAX_SPLIT_K = 32
_COMPUTE_UNITS, _LDS_BYTES = 256, 160 << 10  # of an MI355X
_MAX_STAGES, _MIN_SPLIT_STEPS = 4, 4


@dataclasses.dataclass(frozen=True)
class Config:
    tokens: int  # of a block's tile
    channels: int
    wave_tokens: int
    wave_channels: int
    mma: int  # the side of an MFMA's tile: 16 or 32
    stages: int = 2
    split_k: int = 1

    @property
    def threads(self) -> int:
        return self.tokens // self.wave_tokens * (self.channels // self.wave_channels) * WAVE_THREADS

    def stage_bytes(self, formats: OperandFormats) -> int:
        """`sizeof(Mainloop::Stage)`. A tile has room for a whole number of a wave's copies."""
        sides = ((self.tokens, formats.x_step_bytes), (self.channels, formats.w_step_bytes))
        return sum(
            round_up(rows * size, WAVE_THREADS * (4 if size % 16 else 16)) for rows, sizes in sides for size in sizes
        )

    def token_tiles(self, problem: MatmulProblem) -> int:
        """A ragged product may have fewer."""
        # Two runs of rows are in no group.
        runs = min(problem.group_counts.experts + 2, problem.tokens) if problem.is_m_grouped else 1
        return runs + (problem.tokens - runs) // self.tokens

    def tiles(self, problem: MatmulProblem) -> tuple[int, int, int]:
        return self.token_tiles(problem), ceil_div(problem.channels, self.channels), problem.batch

    def holds_quantized_blocks(self, problem: MatmulProblem) -> bool:
        """Says whether each block of a quantized result lies within one tile."""
        return all(self.channels % output.view.span == 0 for output in outputs(problem.epilogue) if output.spec)


SHAPES = (
    Config(tokens=16, channels=128, wave_tokens=16, wave_channels=32, mma=16),
    Config(tokens=64, channels=128, wave_tokens=64, wave_channels=32, mma=32),
    Config(tokens=128, channels=128, wave_tokens=64, wave_channels=64, mma=16),
    Config(tokens=128, channels=256, wave_tokens=64, wave_channels=64, mma=32),
)


def shapes(formats: OperandFormats) -> list[Config]:
    """With as many stages as leave room for a second block, or else with two. Decoding takes only the first two."""
    return [
        dataclasses.replace(shape, stages=min(max(_LDS_BYTES // 2 // shape.stage_bytes(formats), 2), _MAX_STAGES))
        for shape in (SHAPES if formats.x_format else SHAPES[:2])
    ]


def choose(problem: MatmulProblem) -> Config:
    """The epilogue has no say, so a quantized result comes from the bits of the float32 one."""
    if problem.options.config is not None:
        return problem.options.config
    candidates = shapes(OperandFormats.of(problem))
    tokens = ceil_div(problem.tokens, max(problem.group_counts.groups, 1)) if problem.is_m_grouped else problem.tokens
    height = next((shape for shape in candidates if shape.tokens >= tokens), candidates[-1]).tokens
    narrow, *wider = (shape for shape in candidates if shape.tokens == height)
    shape = next((shape for shape in wider if math.prod(shape.tiles(problem)) >= _COMPUTE_UNITS), narrow)

    steps = ceil_div(problem.depth, STEP_DEPTH) // (problem.batch if problem.is_k_grouped else 1)
    useful = min(_COMPUTE_UNITS // math.prod(shape.tiles(problem)), steps // _MIN_SPLIT_STEPS, MAX_SPLIT_K)
    return dataclasses.replace(shape, split_k=problem.options.split_k or max(useful, 1))
