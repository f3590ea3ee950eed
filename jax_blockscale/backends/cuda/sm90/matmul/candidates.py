"""The kernels that may run a product. tests/backends/cuda/sm90/test_build.py refuses spills and serialised MMAs."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format

SHAPES = (
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=4, depth=2) for tokens in (8, 16, 32)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=2) for tokens in (8, 16, 32, 48, 64, 80)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=1) for tokens in (96, 128)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=2) for tokens in range(48, 129, 16)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=1) for tokens in (*range(144, 225, 16), 256)),
    *(Config(tokens, channel_groups=3, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64, 96)),
    Config(160, channel_groups=3, group_tiles=1, k_groups=1, depth=1),
    *(Config(tokens, channel_groups=4, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=2, group_tiles=2, k_groups=1, depth=1) for tokens in (96, 128)),
)
# For the mainloops with a second accumulator, whose stages hold whole groups of K.
_PROMOTING_SHAPES = (
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=4, depth=2) for tokens in (8, 16, 32, 64)),
    *(Config(tokens, channel_groups=1, group_tiles=1, k_groups=2, depth=2) for tokens in (8, 16, 32, 48, 64, 96, 128)),
    *(Config(tokens, channel_groups=2, group_tiles=1, k_groups=1, depth=2) for tokens in (48, 64, 96, 128, 192, 256)),
    *(Config(tokens, channel_groups=3, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=4, group_tiles=1, k_groups=1, depth=2) for tokens in (8, 16, 32, 48, 64)),
    *(Config(tokens, channel_groups=2, group_tiles=2, k_groups=1, depth=2) for tokens in (64, 128)),
)
# For ragged products: with any decoder, and then by whether it leaves registers for larger tiles.
_RAGGED_SHAPES = (
    Config(8, channel_groups=1, group_tiles=1, k_groups=4, depth=2, grain=8),
    Config(64, channel_groups=1, group_tiles=1, k_groups=2, depth=2, grain=16),
    Config(8, channel_groups=3, group_tiles=1, k_groups=1, depth=2, grain=8),
)
_HEAVY_RAGGED_SHAPES = (
    Config(32, channel_groups=3, group_tiles=1, k_groups=1, depth=2, grain=16),
    Config(64, channel_groups=2, group_tiles=1, k_groups=1, depth=2, grain=16),
    Config(128, channel_groups=2, group_tiles=1, k_groups=1, depth=2, grain=32),
)
_LIGHT_RAGGED_SHAPES = (
    Config(32, channel_groups=3, group_tiles=2, k_groups=1, depth=2, grain=8),
    Config(96, channel_groups=4, group_tiles=1, k_groups=1, depth=2, grain=16),
    Config(128, channel_groups=2, group_tiles=2, k_groups=1, depth=1, grain=16),
    Config(192, channel_groups=3, group_tiles=1, k_groups=1, depth=1, grain=16),
)
_LIGHT_PROMOTING_RAGGED_SHAPES = (
    Config(32, channel_groups=3, group_tiles=2, k_groups=1, depth=2, grain=8),
    Config(64, channel_groups=3, group_tiles=2, k_groups=1, depth=2, grain=8),
    Config(128, channel_groups=2, group_tiles=2, k_groups=1, depth=2, grain=16),
    Config(192, channel_groups=2, group_tiles=1, k_groups=1, depth=2, grain=16),
)

# Enough requests to cover the latency of memory. A deeper ring is slower.
_WEIGHT_BYTES_IN_FLIGHT, _RAGGED_WEIGHT_BYTES_IN_FLIGHT = 64 * 1024, 96 * 1024
_MAX_STAGES = 7
_MAX_GRID_YZ = 65535


@functools.cache
def shapes(formats: OperandFormats) -> tuple[Config, ...]:
    if not formats.promotes:
        return SHAPES
    return tuple(_promoting(shape, formats) for shape in _PROMOTING_SHAPES if _suits(shape, formats))


def _promoting(shape: Config, formats: OperandFormats) -> Config:
    is_wide = shape.tokens >= 64
    return dataclasses.replace(
        shape,
        promotes=True,
        bands=2 if shape.tokens > (128 if formats.layout is Layout.BF16 else 192) else 1,
        looks_ahead=not formats.is_in_place and (shape.group_tiles == 2 or (is_wide and shape.consumers == 2)),
        transposes=is_wide and shape.group_tiles == 2 and formats.can_transpose,
    )


def _suits(shape: Config, formats: OperandFormats) -> bool:
    """The longer decoders lack the registers for the largest shapes."""
    if formats.terms > 1 and shape.consumers == 4:
        return shape.tokens <= 32
    if formats.is_in_place:
        return shape.tokens < 256  # only a decoder gains from bands
    if formats.layout is Layout.FP8 and formats.format is Format.MXFP4:
        return True
    if formats.layout is Layout.FP8 and formats.format is Format.MXFP8_E5M2:
        return shape.tokens * shape.group_tiles <= 128
    return shape.tokens * shape.group_tiles < 256 or (formats.layout is Layout.FP8 and shape.group_tiles == 1)


@functools.cache
def ragged_shapes(formats: OperandFormats) -> tuple[Config, ...]:
    """Few will do, since each holds a mainloop for every width up to its own."""
    is_light = formats.is_in_place or (formats.format in (Format.MXFP4, Format.NVFP4) and formats.terms == 1)
    if not formats.promotes:
        return (*_RAGGED_SHAPES, *(_LIGHT_RAGGED_SHAPES if is_light else _HEAVY_RAGGED_SHAPES))
    listed = (*_RAGGED_SHAPES, *(_LIGHT_PROMOTING_RAGGED_SHAPES if is_light else _HEAVY_RAGGED_SHAPES))
    promoting = (_promoting(shape, formats) for shape in listed)
    return tuple(dataclasses.replace(shape, grain=128) if shape.transposes else shape for shape in promoting)


def candidates(problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    formats, forced = OperandFormats.of(problem), problem.options.split_k
    splits = [1] if problem.is_k_grouped else range(1, MAX_SPLIT_K + 1) if forced is None else [forced]
    for shape in ragged_shapes(formats) if problem.is_m_grouped else shapes(formats):
        schedules = ragged_schedules(shape, splits) if problem.is_m_grouped else _schedules(shape, splits, problem, gpu)
        yield from filter(None, (with_ring(config, formats, gpu.shared_bytes) for config in schedules))


def ragged_schedules(shape: Config, splits: Iterable[int]) -> Iterator[Config]:
    for split_k in splits:
        is_whole = shape.k_groups * split_k == 1
        yield dataclasses.replace(shape, split_k=split_k, persistent=is_whole, staged_store=is_whole)


def _schedules(shape: Config, splits: Iterable[int], problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    formats, tiles = OperandFormats.of(problem), shape.output_tiles(problem)
    for split_k in splits:
        is_whole = shape.k_groups * split_k == 1
        if is_whole and (problem.is_k_grouped or math.prod(tiles) > gpu.multiprocessors):
            yield dataclasses.replace(shape, persistent=True, staged_store=True)
        elif not problem.is_k_grouped and max(tiles[1:]) <= _MAX_GRID_YZ:
            yield dataclasses.replace(shape, split_k=split_k)
        # With no decoding, the largest tiles wait for L2.
        if is_whole and formats.is_in_place and shape.group_tiles == 2 and tiles[1] > 1:
            paired = dataclasses.replace(shape, persistent=True, staged_store=True, cluster_blocks=2)
            yield dataclasses.replace(paired, stores_chunks=math.prod(tiles) <= gpu.multiprocessors)


@functools.cache
def with_ring(config: Config, formats: OperandFormats, shared_bytes: int) -> Config | None:
    """With the deepest useful ring that fits in shared memory, if any does."""
    if (
        config.promotes
        and not formats.is_in_place
        and config.parts > 1
        and (config.group_tiles, config.tokens) == (2, 128)
    ):
        return None  # it has no registers left to add parts in
    wanted = _RAGGED_WEIGHT_BYTES_IN_FLIGHT if config.is_ragged and config.persistent else _WEIGHT_BYTES_IN_FLIGHT
    in_flight = ceil_div(wanted, config.channel_tiles * config.stage_tiles * formats.tile_bytes)
    rings = (dataclasses.replace(config, stages=stages) for stages in range(min(in_flight + 1, _MAX_STAGES), 2, -1))
    return next((ring for ring in rings if ring.shared_bytes(formats.stage_bytes(ring)) <= shared_bytes), None)
