"""Picks a kernel by estimating each candidate's time, in clock cycles.

The constants are a least-squares fit to timings from `python -m benchmarks.tiles` on an H100.
"""

import math

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.candidates import candidates
from jax_blockscale.backends.cuda.sm90.config import Config, ceil_div
from jax_blockscale.backends.cuda.sm90.mainloop import Mainloop
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format

# A warp's cycles to decode and issue one MMA, without and for each token.
_ISSUE = {Format.MXFP4: 26.4, Format.NVFP4: 31.2}
_ISSUE_PER_TOKEN = 0.27
_ISSUE_WITH_TWO_WARPS = 2.4  # more, where MMAs are too short for two warps to hide each other's waits
_TENSOR_CORE_PER_TOKEN = 0.5
_PER_SHARED_BYTE = 1 / 500
_FILL_RING = 1050
# For each token of each 64-channel tile that a block finishes.
_STORE, _ADD_PART = 6.6, 13
_JOIN_CLUSTER = 1080
_MEMORY_LATENCY, _MEMORY_BYTES_PER_CYCLE = 650, 1740
# Computing and fetching overlap, but not perfectly: the two times combine as a norm of this order.
_OVERLAP = 5


def choose(problem: MatmulProblem, gpu: Gpu) -> Config:
    best = min(candidates(problem, gpu), key=lambda config: cycles(problem, config, gpu), default=None)
    if best is None:
        raise ValueError(f"split_k={problem.options.split_k} needs too large a grid for {problem.out_shape}; use None")
    return best


def cycles(problem: MatmulProblem, config: Config, gpu: Gpu) -> float:
    loop, tokens = Mainloop.of(problem), config.tokens
    issue = _ISSUE.get(problem.format, 32) + _ISSUE_PER_TOKEN * tokens
    if config.consumers == 2 and tokens <= 32:
        issue += _ISSUE_WITH_TWO_WARPS
    mmas = 4 * config.channel_tiles * config.stage_tiles
    step = mmas * max(issue, _TENSOR_CORE_PER_TOKEN * tokens) + _PER_SHARED_BYTE * loop.stage_bytes(config)
    steps = ceil_div(ceil_div(problem.k_tiles, config.stage_tiles), config.split_k)
    finish = tokens * config.channel_tiles * (_STORE + _ADD_PART * (config.parts - 1)) / config.split_k
    finish += _JOIN_CLUSTER * (config.split_k > 1)

    waves = ceil_div(math.prod(config.output_tiles(problem)), _clusters_at_once(config.split_k, gpu))
    computing = waves * (steps * step + finish) + _FILL_RING * (1 if config.persistent else waves)
    weight_bytes = problem.batch * problem.channel_tiles * problem.k_tiles * loop.tile_bytes
    fetching = _MEMORY_LATENCY + weight_bytes / _MEMORY_BYTES_PER_CYCLE + finish
    return (computing**_OVERLAP + fetching**_OVERLAP) ** (1 / _OVERLAP)


def _clusters_at_once(size: int, gpu: Gpu) -> int:
    """A cluster lies within one GPC. Those hold up to 18 SMs, in pairs, and differ from card to card."""
    if size <= 2:
        return gpu.multiprocessors // size
    return max(1, gpu.multiprocessors // 18) * (16 // size)
