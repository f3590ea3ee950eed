"""This module picks a Hopper matmul kernel by estimating each candidate's time.

The model has two sides, which overlap. *Computing* is the waves of output tiles, each of which runs its steps of K and
then its epilogue. *Fetching* is reading the weight once from memory. A *row* is a row of x, and gpu/matmul/config.py
defines the other terms.

All times are in clock cycles. The constants are a fit to kernel times on an H100 and an H200, which `python -m
benchmarks.tuning.tiles --log` collects.
"""

import math
from typing import NamedTuple

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.matmul import epilogue
from jax_blockscale.backends.cuda.sm90.matmul.candidates import candidates
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.matmul.epilogue import Writer, holds_blocks
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format


class _Overheads(NamedTuple):
    """`_Overheads` holds the cycles that a kernel spends outside its mainloop."""

    fill_pipeline: float  # starting a CTA, up to its first full stage
    # The next three are for each row of each 64 of N that a CTA takes through the epilogue.
    store: float  # storing the results
    add_partial: float  # adding one more split-K partial
    send_partial: float  # sending a partial to another CTA
    join_cluster: float  # synchronising a split-K cluster
    per_further_cta: float  # each CTA of that cluster after the first


class _GroupCycles(NamedTuple):
    """`_GroupCycles` holds a warp's cycles for one scale group (128 of K) of 64 of N, in a promoting mainloop."""

    decode: float  # issue time that does not depend on M, such as decoding the weights
    per_row: float  # issue time for each row
    latency: float  # waiting, which only other warps can hide


# These constants are for `Bf16Mainloop`, which has one accumulator.
# A warp's time to decode and issue one MMA, by the weight's format, which is None for a plain weight.
_ISSUE = {Format.MXFP4: 26.4, Format.NVFP4: 31.2, None: 20.0}
_ISSUE_OTHER_FORMATS = 34.0
_ISSUE_FOR_DGRAD = 12.0  # the further time that the transposed decoder takes
_SAVED_BY_MMA_SYNC = 8.0  # the time that the mainloop for resident activations saves
_ISSUE_PER_ROW = 0.27  # the further issue time for each row of the MMA
_ISSUE_WITH_TWO_WARPS = 2.4  # the further issue time where MMAs are too short for two warps to hide each other's waits
_TENSOR_CORE_PER_ROW = 0.5  # the tensor cores' time for each row of an MMA
_PER_SHARED_BYTE = 1 / 500  # the time for each byte of a pipeline stage
_PLAIN_BYTES_PER_CYCLE = 54  # the rate at which L2 fills an SM's stages, which limits only plain weights
_STREAMED_BYTES_PER_CYCLE = 28  # the rate at which memory does, for few rows
_PER_UNSTAGED_RESULT = 1e-3  # the further time to store a result without TMA, for which their stages may leave no room
_BF16_OVERHEADS = _Overheads(
    fill_pipeline=1400, store=6.6, add_partial=13, send_partial=0, join_cluster=800, per_further_cta=120
)

# These constants are for the promoting mainloops, which have two accumulators.
_IN_PLACE = _GroupCycles(decode=46.6, per_row=2.13, latency=54)  # an FP8 weight that needs no decoding
_FP8_BLOCKWISE = _GroupCycles(decode=18.8, per_row=0.932, latency=192)  # such a weight without `swap_ab`
_FOLDED_FP4 = _GroupCycles(decode=202, per_row=1.46, latency=397)  # an MXFP4 weight that is decoded to E4M3
_FOLDED = _GroupCycles(decode=230, per_row=2.63, latency=418)  # any other MX weight that is decoded to E4M3
_TO_BFLOAT16 = _GroupCycles(decode=200, per_row=4.9, latency=422)  # an FP8 weight that is decoded to bfloat16
_X_SCALE = 1.35  # the further issue time for each row, where x has a scale for each group and `swap_ab` is set
_LATENCY_PER_ROW = 3.97  # the further waiting for each row
_TRANSPOSE = 3.57  # the time to transpose the accumulators without `swap_ab`, in the units of `_Overheads.store`
_L2_BYTES_PER_CYCLE = 5290  # L2's bandwidth, over the whole GPU
_CTAS_TO_SATURATE_L2 = 81.2  # with fewer CTAs than this, each gets no larger a share of that bandwidth
_PROMOTE_OVERHEADS = _Overheads(
    fill_pipeline=2670, store=1.14, add_partial=8.73, send_partial=11.5, join_cluster=487, per_further_cta=0
)

# These constants are for every mainloop.
_MEMORY_LATENCY, _MEMORY_BYTES_PER_CYCLE = 650, 1740  # the latency and the bandwidth of global memory
# TMA is far slower to fill a row past the end of M with zeros than to load a real one.
_ZERO_BYTES_PER_CYCLE = 16
_LAUNCH = 2000  # the time to launch a second kernel
# Computing and fetching overlap, but not perfectly: their times combine as a norm of this order.
_OVERLAP = 5
# A ragged tile with few rows has short steps, in which two more costs show: a fixed one for each consumer, and the
# latency of busy memory, which the stages in flight divide between them.
_RAGGED_STEP, _LATENCY_UNDER_LOAD = 60, 3500


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    """Returns the candidate with the least estimated time."""
    times = {config: cycles(problem, config, gpu) for config in candidates(problem, gpu)}
    if not times:
        raise ValueError(f"split_k={problem.options.split_k} needs too large a grid for {problem.out_shape}; use None")
    best = min(times, key=times.__getitem__)
    if best.partials > 1 or best.promotes:
        return best
    # The epilogue must not change the matmul's bits, so it has a say only among tiles that sum K in one run.
    unsplit, outputs = (config for config in times if config.partials == 1), operands.outputs(problem.epilogue)
    # Where a tile cannot quantize its results, they go through memory as float32 to a second kernel.
    unfused = _LAUNCH + 2 * 4 * problem.batch * problem.m * problem.n / _MEMORY_BYTES_PER_CYCLE
    if problem.is_plain:
        times = {config: time + _unstaged_cycles(problem, config, gpu) for config, time in times.items()}
    return min(unsplit, key=lambda config: times[config] + (0 if holds_blocks(config, outputs) else unfused))


def _unstaged_cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    """Returns the further time of the results that `config` stores straight from registers."""
    plan = epilogue.plan(problem, config, gpu.shared_bytes) if config.partials == 1 else None
    shares = (1 / output.span for kind, output in plan.writers if kind is Writer.DIRECT) if plan else ()
    return _PER_UNSTAGED_RESULT * math.prod(problem.out_shape) * sum(shares)


def cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    """Returns the estimated time of `problem` under `config`."""
    formats, fixed = OperandFormats.of(problem), _PROMOTE_OVERHEADS if config.promotes else _BF16_OVERHEADS
    by_tile_m, matrices = config.expected_tiles(problem)
    tiles = sum(by_tile_m.values())
    ctas = min(math.ceil(tiles) * config.split_k, gpu.multiprocessors)

    # Time the mainloop of an average tile.
    steps = ceil_div(ceil_div(problem.mean_k_tiles, config.block_k_tiles), config.split_k)
    step = (
        sum(count * _step_cycles(formats, config.with_block_m(tile_m), ctas) for tile_m, count in by_tile_m.items())
        / tiles
    )

    # Time its split-K reduction and its epilogue.
    adding = fixed.add_partial * (config.partials - 1) + fixed.send_partial * (config.split_k - 1)
    per_row = (fixed.store + adding) / config.split_k + _TRANSPOSE * (not config.swap_ab)
    rows = (
        sum(tile_m * count for tile_m, count in by_tile_m.items()) / tiles if config.partials == 1 else config.block_m
    )
    joining = fixed.join_cluster * (config.split_k > 1) + fixed.per_further_cta * (config.split_k - 1)
    finish = rows * config.block_n_tiles * per_row + joining

    # Add up the waves of tiles, and any wait for the zeros past the end of M.
    waves = ceil_div(math.ceil(tiles), gpu.clusters_at_once(config.split_k))
    computing = waves * (steps * step + finish) + fixed.fill_pipeline * (1 if config.persistent else waves)
    if not config.is_ragged and not config.resident_rows:
        zeros = -problem.m % config.block_m * config.block_k_tiles * formats.x_row_bytes / _ZERO_BYTES_PER_CYCLE
        computing += steps * max(zeros - step, 0) * max(waves / config.m_blocks(problem), 1)

    # Overlap that with fetching the weight.
    weight_bytes = matrices * problem.n_tiles * problem.k_tiles * formats.tile_bytes
    fetching = _MEMORY_LATENCY + weight_bytes / _MEMORY_BYTES_PER_CYCLE + finish
    return _overlapped(computing, fetching)


def _step_cycles(formats: OperandFormats, config: Config, ctas: int) -> float:
    """Returns the time of one step of K, while `ctas` CTAs are running."""
    step = _promote_step_cycles(formats, config, ctas) if config.promotes else _bf16_step_cycles(formats, config)
    if not config.is_ragged:
        return step
    return _overlapped(step + _RAGGED_STEP * config.consumers, _LATENCY_UNDER_LOAD / (config.stages - 1))


def _bf16_step_cycles(formats: OperandFormats, config: Config) -> float:
    issue = _ISSUE.get(formats.decodes_like, _ISSUE_OTHER_FORMATS)
    issue += _ISSUE_PER_ROW * config.block_m * formats.term_pairs
    if config.resident_rows:
        issue -= _SAVED_BY_MMA_SYNC
    if formats.is_dgrad:
        issue += _ISSUE_FOR_DGRAD
    if config.consumers == 2 and config.block_m <= 32:
        issue += _ISSUE_WITH_TWO_WARPS
    mmas, multiplying = (
        4 * config.block_n_tiles * config.block_k_tiles,
        _TENSOR_CORE_PER_ROW * config.block_m * formats.term_pairs,
    )
    if formats.is_plain:
        rate = _STREAMED_BYTES_PER_CYCLE if config.streams_plain_weights else _PLAIN_BYTES_PER_CYCLE
        return _overlapped(mmas * max(issue, multiplying), formats.stage_bytes(config) / rate)
    return mmas * max(issue, multiplying) + _PER_SHARED_BYTE * formats.stage_bytes(config)


def _promote_step_cycles(formats: OperandFormats, config: Config, ctas: int) -> float:
    """Returns the time of a promoting step, which issuing, latency or L2's bandwidth may limit."""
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
    """Returns the time of activities that overlap imperfectly, which is somewhat more than the longest."""
    return float(sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP))
