"""The kernels that may run a product. CI compiles every shape, and refuses spills and serialised MMAs."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K, Config, ceil_div
from jax_blockscale.backends.cuda.sm90.mainloop import Mainloop
from jax_blockscale.backends.interface import MatmulProblem

SHAPES = (
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=4, depth=2) for tokens in (8, 16, 32)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=1) for tokens in (96, 128)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=2) for tokens in (48, 64, 96, 128)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=1) for tokens in (160, 192, 256)),
    *(Config(tokens, channel_groups=3, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=4, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=2, group_tiles=2, k_groups=1, depth=1) for tokens in (96, 128)),
)
# For the mainloop with a second accumulator, whose stages hold whole groups of K.
PROMOTING_SHAPES = (
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=4, depth=2) for tokens in (8, 16, 32)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=2) for tokens in (8, 16, 32, 48, 64, 96, 128)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=2) for tokens in (48, 64, 96, 128, 160, 192)),
    *(Config(tokens, channel_groups=3, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=4, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32)),
    *(Config(tokens, channel_groups=2, group_tiles=2, k_groups=1, depth=2) for tokens in (48, 64, 96, 128)),
)

# Enough requests to cover the latency of memory. A deeper ring is slower.
_WEIGHT_BYTES_IN_FLIGHT = 64 * 1024
_MAX_STAGES = 7
_MAX_GRID_YZ = 65535


@functools.cache
def shapes(loop: Mainloop) -> tuple[Config, ...]:
    if not loop.promotes:
        return SHAPES
    return tuple(dataclasses.replace(shape, promotes=True) for shape in PROMOTING_SHAPES)


def candidates(problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    loop, forced = Mainloop.of(problem), problem.options.split_k
    for shape in shapes(loop):
        tiles = shape.output_tiles(problem)
        for split_k in range(1, MAX_SPLIT_K + 1) if forced is None else [forced]:
            persistent = shape.k_groups * split_k == 1 and math.prod(tiles) > gpu.multiprocessors
            if persistent or max(tiles[1:]) <= _MAX_GRID_YZ:
                scheduled = dataclasses.replace(shape, split_k=split_k, persistent=persistent, staged_store=persistent)
                if config := with_ring(scheduled, loop, gpu.shared_bytes):
                    yield config


@functools.cache
def with_ring(config: Config, loop: Mainloop, shared_bytes: int) -> Config | None:
    """With the deepest useful ring that fits in shared memory, if any does."""
    in_flight = ceil_div(_WEIGHT_BYTES_IN_FLIGHT, config.channel_tiles * config.stage_tiles * loop.tile_bytes)
    rings = (dataclasses.replace(config, stages=stages) for stages in range(min(in_flight + 1, _MAX_STAGES), 2, -1))
    return next((ring for ring in rings if ring.shared_bytes(loop.stage_bytes(ring)) <= shared_bytes), None)
