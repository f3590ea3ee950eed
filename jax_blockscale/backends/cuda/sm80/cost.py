"""Picks a kernel by estimating each candidate's time, in clock cycles."""

import math

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sizes import ceil_div
from jax_blockscale.backends.cuda.sm80.candidates import candidates
from jax_blockscale.backends.cuda.sm80.config import Config, Operands
from jax_blockscale.backends.interface import MatmulProblem


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    return min(candidates(problem, gpu), key=lambda config: cycles(problem, config, gpu))


def cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    by_width, matrices = config.expected_tiles(problem)
    tiles = sum(by_width.values())
    quads = sum(width * count for width, count in by_width.items()) / tiles / 8
    blocks = ceil_div(math.ceil(tiles) * config.split_k, gpu.multiprocessors)
    steps = ceil_div(ceil_div(problem.mean_k_tiles, config.stage_tiles), config.split_k)
    tile = 70 + 4 * quads * (5 + 4 / config.group_tiles)
    warps = min(blocks, config.resident_blocks) * config.consumers
    computing = blocks * steps * config.stage_tiles * config.channel_tiles * tile * (1 + 1 / warps**2)
    fetching = matrices * problem.channel_tiles * problem.k_tiles * Operands.of(problem).tile_bytes / 1740
    return max(computing, fetching) + (config.split_k > 1) * (3000 + blocks * config.sum_bytes / 10)
