"""Picks a kernel by estimating each candidate's time, in clock cycles.

The constants are a fit to kernel times on an H100 and an H200.
`python -m benchmarks.tuning.tiles --log` collects such times.
"""

import math
from typing import NamedTuple

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.matmul.candidates import candidates
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.matmul.epilogue import holds_blocks
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format


class _Overheads(NamedTuple):
    fill_pipeline: float
    store: float  # this and the next two are for each token of each 64-channel tile that a block finishes
    add_partial: float
    send_partial: float  # to another block
    join_cluster: float
    per_further_cta: float  # of the cluster


class _GroupCycles(NamedTuple):
    """A warp's cycles for one group of K of one channel tile."""

    decode: float
    per_row: float
    latency: float  # that only other warps can hide


# With one accumulator. A warp's cycles to decode and issue one MMA, without and for each token.
_ISSUE, _ISSUE_OTHER_FORMATS = {Format.MXFP4: 26.4, Format.NVFP4: 31.2}, 34.0
_ISSUE_PER_ROW = 0.27
_ISSUE_WITH_TWO_WARPS = 2.4  # more, where MMAs are too short for two warps to hide each other's waits
_TENSOR_CORE_PER_ROW = 0.5
_PER_SHARED_BYTE = 1 / 500
_BF16_OVERHEADS = _Overheads(1400, 6.6, 13, 0, 800, 120)

# With two.
_IN_PLACE = _GroupCycles(46.6, 2.13, 54)
_FP8_BLOCKWISE = _GroupCycles(18.8, 0.932, 192)
_FOLDED_FP4 = _GroupCycles(202, 1.46, 397)
_FOLDED = _GroupCycles(230, 2.63, 418)
_TO_BFLOAT16 = _GroupCycles(200, 4.9, 422)
_X_SCALE = 1.35
_LATENCY_PER_ROW = 3.97
_TRANSPOSE = 3.57  # as `store`
_L2_BYTES_PER_CYCLE = 5290
_CTAS_TO_SATURATE_L2 = 81.2
_PROMOTE_OVERHEADS = _Overheads(2670, 1.14, 8.73, 11.5, 487, 0)

_MEMORY_LATENCY, _MEMORY_BYTES_PER_CYCLE = 650, 1740
# TMA is far slower to write a row of zeros, for a token past the last, than to load one.
_ZERO_BYTES_PER_CYCLE = 16
_LAUNCH = 2000
# Computing and fetching overlap, but not perfectly: their times combine as a norm of this order.
_OVERLAP = 5
# A narrow tile of a wide kernel has short steps, in which a warpgroup's fixed cost and the ring's depth both show.
_RAGGED_STEP, _LATENCY_UNDER_LOAD = 60, 3500


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    times = {config: cycles(problem, config, gpu) for config in candidates(problem, gpu)}
    if not times:
        raise ValueError(f"split_k={problem.options.split_k} needs too large a grid for {problem.out_shape}; use None")
    best = min(times, key=times.__getitem__)
    if best.partials > 1 or best.promotes:
        return best
    # The epilogue must not change the product's bits, so it has a say only among tiles that sum K in one run.
    unsplit, outputs = (config for config in times if config.partials == 1), operands.outputs(problem.epilogue)
    # Where a tile cannot quantize its results, they go through memory as float32 to a second kernel.
    unfused = _LAUNCH + 2 * 4 * problem.batch * problem.m * problem.n / _MEMORY_BYTES_PER_CYCLE
    return min(unsplit, key=lambda config: times[config] + (0 if holds_blocks(config, outputs) else unfused))


def cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    formats, fixed = OperandFormats.of(problem), _PROMOTE_OVERHEADS if config.promotes else _BF16_OVERHEADS
    by_tile_m, matrices = config.expected_tiles(problem)
    tiles = sum(by_tile_m.values())
    ctas = min(math.ceil(tiles) * config.split_k, gpu.multiprocessors)
    steps = ceil_div(ceil_div(problem.mean_k_tiles, config.block_k_tiles), config.split_k)
    step = (
        sum(count * _step_cycles(formats, config.with_block_m(tile_m), ctas) for tile_m, count in by_tile_m.items())
        / tiles
    )
    adding = fixed.add_partial * (config.partials - 1) + fixed.send_partial * (config.split_k - 1)
    per_row = (fixed.store + adding) / config.split_k + _TRANSPOSE * (not config.swap_ab)
    rows = (
        sum(tile_m * count for tile_m, count in by_tile_m.items()) / tiles if config.partials == 1 else config.block_m
    )
    joining = fixed.join_cluster * (config.split_k > 1) + fixed.per_further_cta * (config.split_k - 1)
    finish = rows * config.block_n_tiles * per_row + joining

    waves = ceil_div(math.ceil(tiles), _clusters_at_once(config.split_k, gpu))
    computing = waves * (steps * step + finish) + fixed.fill_pipeline * (1 if config.persistent else waves)
    if not config.is_ragged:
        zeros = -problem.m % config.block_m * config.block_k_tiles * formats.x_row_bytes / _ZERO_BYTES_PER_CYCLE
        computing += steps * max(zeros - step, 0) * max(waves / config.m_blocks(problem), 1)
    weight_bytes = matrices * problem.n_tiles * problem.k_tiles * formats.tile_bytes
    fetching = _MEMORY_LATENCY + weight_bytes / _MEMORY_BYTES_PER_CYCLE + finish
    return _overlapped(computing, fetching)


def _step_cycles(formats: OperandFormats, config: Config, ctas: int) -> float:
    step = _promote_step_cycles(formats, config, ctas) if config.promotes else _bf16_step_cycles(formats, config)
    if not config.is_ragged:
        return step
    return _overlapped(step + _RAGGED_STEP * config.consumers, _LATENCY_UNDER_LOAD / (config.stages - 1))


def _bf16_step_cycles(formats: OperandFormats, config: Config) -> float:
    issue = _ISSUE.get(formats.format, _ISSUE_OTHER_FORMATS) + _ISSUE_PER_ROW * config.block_m * formats.terms
    if config.consumers == 2 and config.block_m <= 32:
        issue += _ISSUE_WITH_TWO_WARPS
    mmas, multiplying = (
        4 * config.block_n_tiles * config.block_k_tiles,
        _TENSOR_CORE_PER_ROW * config.block_m * formats.terms,
    )
    return mmas * max(issue, multiplying) + _PER_SHARED_BYTE * formats.stage_bytes(config)


def _promote_step_cycles(formats: OperandFormats, config: Config, ctas: int) -> float:
    if formats.is_in_place:
        cost = _IN_PLACE if config.swap_ab else _FP8_BLOCKWISE
    elif formats.layout is Layout.FP8:
        cost = _FOLDED_FP4 if formats.format is Format.MXFP4 else _FOLDED
    else:
        cost = _TO_BFLOAT16
    per_row = cost.per_row * formats.terms + _X_SCALE * (formats.x_scaling is Scaling.GROUP and config.swap_ab)
    issuing = config.block_n_tiles * config.warpgroups_k * (cost.decode + per_row * config.block_m)
    waiting = config.wg_n_tiles * (cost.latency + _LATENCY_PER_ROW * config.block_m)
    shared_weights = config.block_n_tiles * config.block_k_tiles * formats.tile_bytes * (1 - 1 / config.cluster_blocks)
    return _overlapped(
        issuing,
        waiting,
        max(ctas, _CTAS_TO_SATURATE_L2) * (formats.stage_bytes(config) - shared_weights) / _L2_BYTES_PER_CYCLE,
    )


def _overlapped(*times: float) -> float:
    return float(sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP))


def _clusters_at_once(size: int, gpu: Gpu) -> int:
    """A cluster lies within one GPC. Those hold up to 18 SMs, in pairs, and differ from card to card."""
    if size <= 2:
        return gpu.multiprocessors // size
    return max(1, gpu.multiprocessors // 18) * (16 // size)
