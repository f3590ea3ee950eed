"""Picks a kernel by estimating each candidate's time, in clock cycles.

The constants are a fit to kernel times on an H200. Other cards differ only by the rates that their makers publish.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.matmul.candidates import candidates
from jax_blockscale.backends.cuda.sm80.matmul.config import Config, OperandFormats
from jax_blockscale.backends.gpu.matmul.config import FRAGMENT_M
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.precision import Precision


class _Rates(NamedTuple):
    mma_cycles: float  # the cycles of one MMA, on one of an SM's four tensor cores
    memory_bytes: float  # the memory bandwidth, in bytes for each cycle and each SM


_DATA_CENTRE, _DESKTOP = _Rates(5.9, 16.4), _Rates(32, 5)
_RATES = {(8, 0): _Rates(8, 11), (9, 0): _DATA_CENTRE, (10, 0): _DATA_CENTRE, (10, 3): _DATA_CENTRE}

# These are a warp's cycles for one weight tile: to decode it, and then for each n8 fragment, apart from its MMAs, to
# load the activations and to apply float32 scales. None is the format of a plain weight.
_DECODE, _DECODE_OF_BYTES = {Format.MXFP4: 50.0, Format.NVFP4: 58.0, None: 50.0}, 97.0
_LOAD_FRAGMENT, _SCALE_FRAGMENT = 11.8, 11.7
_STEP = 39.0  # a warp's fixed cycles in each step of the mainloop
_LONE_WARP = 0.43  # the share of its time that a warp waits, where it has a tensor core to itself
_START = 5800.0  # the fixed cycles of each wave of resident CTAs
_PER_ACC_BYTE = 0.028  # the cycles to store a byte of accumulators, and again for each team or split that adds to it
_REDUCE_SPLITS = 2700.0  # the fixed cycles of the kernel that adds split-K partials
# Compute and memory traffic overlap, but not perfectly: their times combine as a norm of this order.
_OVERLAP = 4
# On a data centre's cards, this kernel has about half of XLA's speed at large M. Above this M, a dgrad would lose more
# by that than dequantizing the weight costs.
_DGRAD_MAX_M = 512


def is_dequantizing_faster(problem: MatmulProblem, gpu: Gpu) -> bool:
    """Says whether a dgrad takes longer in the kernel than in XLA, on a weight that is dequantized for it."""
    precision = problem.options.precision
    # XLA is faster only in bfloat16. That holds MX values exactly, and the kernel rounds integer weights to it too.
    is_same = problem.spec.is_mx or problem.spec.is_integer
    may_use_bfloat16 = (
        is_same and problem.x_type == jnp.bfloat16 and precision is Precision.DEFAULT
    ) or precision is Precision.BFLOAT16
    return may_use_bfloat16 and gpu.capability in _RATES and not problem.is_m_grouped and problem.m > _DGRAD_MAX_M


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    return min(candidates(problem, gpu), key=lambda config: cycles(problem, config, gpu))


def cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    """Returns the estimated time of `problem` under `config`, in clock cycles."""
    formats, rates = OperandFormats.of(problem), _RATES.get(gpu.capability, _DESKTOP)
    by_tile_m, matrices = config.expected_tiles(problem)
    tiles = sum(by_tile_m.values())
    fragments = sum(tile_m * count for tile_m, count in by_tile_m.items()) / tiles / FRAGMENT_M
    blocks = ceil_div(math.ceil(tiles) * config.split_k, gpu.multiprocessors)  # the CTAs of the busiest SM
    resident = min(blocks, config.resident_blocks)

    steps = ceil_div(ceil_div(problem.mean_k_tiles, config.block_k_tiles), config.split_k)
    step = _step_cycles(formats, config, fragments, rates) * config.consumers
    step *= 1 + _LONE_WARP / (resident * config.consumers) ** 2
    compute = blocks * steps * step + _START * blocks / resident
    weight_bytes = matrices * problem.n_tiles * problem.k_tiles * formats.tile_bytes
    memory = weight_bytes / (rates.memory_bytes * gpu.multiprocessors)

    is_split = config.split_k > 1
    epilogue = _PER_ACC_BYTE * config.acc_bytes * (blocks * config.warpgroups_k + is_split * config.split_k)
    return (compute**_OVERLAP + memory**_OVERLAP) ** (1 / _OVERLAP) + epilogue + is_split * _REDUCE_SPLITS


def _step_cycles(formats: OperandFormats, config: Config, fragments: float, rates: _Rates) -> float:
    """Returns one warp's cycles for one step of the mainloop, in a tile of `fragments` n8 fragments."""
    per_fragment = formats.x_bits / 16 * (4 * rates.mma_cycles + _LOAD_FRAGMENT / config.wg_n_tiles)
    per_fragment += _SCALE_FRAGMENT * formats.has_group_scales
    tile = _DECODE.get(formats.decodes_like, _DECODE_OF_BYTES) + fragments * per_fragment
    return _STEP + config.wg_k_tiles * config.wg_n_tiles * tile
