"""Chooses an `sm100` kernel's tile, and fits its pipeline and its epilogue into memory.

The choices are rules of thumb, and do not come from timings.
"""

import dataclasses
import math

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm100.matmul.config import COLUMNS, EPILOGUE_TILE, LANES, Config, OperandFormats
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.matmul import epilogue
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem

_SINGLE_CTA_SHAPES = (Config(32), Config(64), Config(128))
# Two accumulator tiles with a `block_m` of 256 would leave no columns of tensor memory for scales.
_CTA_PAIR_SHAPES = (Config(128, warpgroups_n=2), Config(192, warpgroups_n=2))
_M_GRANULARITY = 16
_BUSY_GROUP = 1.75  # the size of a busy group in a ragged matmul, as a multiple of the mean size
_MIN_STAGES, _MIN_SPLIT_STEPS = 4, 4


def shapes(formats: OperandFormats, is_ragged: bool = False, is_k_grouped: bool = False) -> list[Config]:
    """Returns the tile shapes that leave room in tensor memory for `_MIN_STAGES` stages.

    A stage has 128 bytes of each row, unless that much of K could cross the end of a segment.
    """
    k_tiles = 4 if formats.container_bits == 4 and not is_k_grouped else 2
    every = _SINGLE_CTA_SHAPES if is_ragged else _SINGLE_CTA_SHAPES + _CTA_PAIR_SHAPES
    sized = (
        dataclasses.replace(shape, wg_k_tiles=k_tiles, m_granularity=_M_GRANULARITY * is_ragged) for shape in every
    )
    return [shape for shape in sized if dataclasses.replace(shape, stages=_MIN_STAGES).columns(formats) <= COLUMNS]


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    """Returns the tile shape for `problem`, and a split of K that gives work to clusters that would be idle."""
    suited = shapes(OperandFormats.of(problem), problem.is_m_grouped, problem.is_k_grouped)
    singles, pairs = ([shape for shape in suited if shape.blocks == blocks] for blocks in (1, 2))
    m = _BUSY_GROUP * problem.m / problem.group_counts.groups if problem.is_m_grouped else problem.m
    shape = next((shape for shape in singles if shape.block_m >= m), singles[-1])
    if pairs and m > shape.block_m and problem.n > LANES:  # take the pair with the least `block_m` times waves
        shape = min(
            reversed(pairs), key=lambda pair: pair.block_m * math.ceil(1 / _clusters_per_tile(problem, pair, gpu))
        )
    steps = ceil_div(problem.mean_k_tiles, shape.wg_k_tiles)
    splits = min(int(_clusters_per_tile(problem, shape, gpu)), steps // _MIN_SPLIT_STEPS, MAX_SPLIT_K)
    return dataclasses.replace(shape, split_k=problem.options.split_k or max(splits, 1))


def plan(problem: MatmulProblem, config: Config, shared_limit: int) -> Plan[Config] | None:
    """Returns `config` with its epilogue's readers and writers, and with as many stages as fit.

    The result is None if this tile cannot quantize the results, or if not even two stages fit.
    """
    inputs, outputs = operands.inputs(problem.epilogue), operands.outputs(problem.epilogue)
    if not epilogue.holds_blocks(EPILOGUE_TILE, outputs):
        return None
    readers = tuple((epilogue.unstaged_reader(input), input) for input in inputs)
    writers = tuple((epilogue.unstaged_writer(config, output), output) for output in outputs)
    formats, writer_bytes = OperandFormats.of(problem), epilogue.quantizing_bytes(EPILOGUE_TILE, outputs)
    for stages in range(config.stages, 1, -1):
        staged = dataclasses.replace(config, stages=stages, chunk_fragments=EPILOGUE_TILE.chunk_fragments)
        if staged.shared_bytes(formats, writer_bytes) <= shared_limit and staged.columns(formats) <= COLUMNS:
            # Where K is split, the writers run in the kernel that adds the partials.
            return Plan(staged, readers, writers, staged.shared_bytes(formats, writer_bytes * (config.split_k == 1)))
    return None


def _clusters_per_tile(problem: MatmulProblem, shape: Config, gpu: Gpu) -> float:
    """Returns the clusters that the GPU holds over the number of output tiles. Above 1, some would be idle."""
    return gpu.multiprocessors // shape.blocks / math.prod(shape.output_tiles(problem))
