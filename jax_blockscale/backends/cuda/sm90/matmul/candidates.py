"""This module lists the configurations that may run a matmul on Hopper.

A *shape* is a `Config` with only its tile and mainloop chosen. A candidate is a shape with a schedule and a pipeline
depth too. tests/backends/cuda/sm90/test_build.py fails if a shape spills registers or has its MMAs serialised.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import OperandFormats, Scaling
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulKind, MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.fusion.prologue import RUN

# These shapes are for `Bf16Mainloop`, which has one accumulator. The first argument is `block_m`.
SHAPES = (
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=2) for m in (8, 16, 32)),
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=2) for m in (8, 16, 32, 48, 64, 80)),
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=1) for m in (96, 128)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in range(48, 129, 16)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1) for m in (*range(144, 225, 16), 256)),
    *(Config(m, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (8, 16, 32, 48, 64, 96)),
    Config(160, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1),
    *(Config(m, warpgroups_n=4, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (8, 16, 32, 48, 64)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1) for m in (96, 128)),
)
# These shapes are for the promoting mainloops, which have a second accumulator and take whole scale groups of K.
_PROMOTE_SHAPES = (
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=2) for m in (8, 16, 32, 64)),
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=2) for m in (8, 16, 32, 48, 64, 96, 128)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (48, 64, 96, 128, 192, 256)),
    *(Config(m, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (8, 16, 32, 48, 64)),
    *(Config(m, warpgroups_n=4, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (8, 16, 32, 48, 64)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2) for m in (64, 128)),
)
# These shapes are for ragged (M-grouped) matmuls with any decoder. The lists after them add larger tiles: a *light*
# decoder leaves the registers for larger ones than a *heavy* decoder does.
_RAGGED_SHAPES = (
    Config(8, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=2, m_granularity=8),
    Config(64, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=2, m_granularity=16),
    Config(8, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=8),
)
_HEAVY_RAGGED_SHAPES = (
    Config(32, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
    Config(64, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
    Config(128, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=32),
)
_LIGHT_RAGGED_SHAPES = (
    Config(32, warpgroups_n=3, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=8),
    Config(96, warpgroups_n=4, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
    Config(128, warpgroups_n=2, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, m_granularity=16),
    Config(192, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=16),
)
_LIGHT_PROMOTE_RAGGED_SHAPES = (
    Config(32, warpgroups_n=3, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=8),
    Config(64, warpgroups_n=3, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=8),
    Config(128, warpgroups_n=2, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
    Config(192, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
)
# These shapes are for dgrads. Their decoder is longer, so a tall tile, which decodes least, suits them best.
_DGRAD_SHAPES = (
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=1) for m in (8, 32)),
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=1) for m in (64, 128)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1) for m in range(96, 257, 32)),
    *(Config(m, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1) for m in (160, 192)),
    *(Config(m, warpgroups_n=4, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1) for m in (16, 64)),
)
_RAGGED_DGRAD_SHAPES = (
    Config(32, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=16),
    Config(96, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=16),
    Config(192, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=16),
)
# These shapes are for plain weights, whose tiles take two to four times the shared memory. The first are for
# segmented matmuls, whose `block_m` is whole swizzle atoms.
_PLAIN_SHAPES = (
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1) for m in (64, 128, 256)),
    Config(192, warpgroups_n=3, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1),
)
_RAGGED_PLAIN_SHAPES = (
    Config(32, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, m_granularity=16),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=32) for m in (128, 192, 256)),
)
_DENSE_PLAIN_SHAPES = (
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=2, wg_k_tiles=2) for m in (8, 16)),
    *(Config(m, warpgroups_n=2, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2) for m in (8, 16)),
)
# These shapes are for resident activations, with plain weights and with prepared ones.
_RESIDENT_PLAIN_SHAPES, _RESIDENT_SHAPES = (
    tuple(
        Config(8, warpgroups_n=n, wg_n_tiles=1, warpgroups_k=k, wg_k_tiles=tiles)
        for n, k in ((1, 4), (2, 2), (3, 1), (4, 1))
    )
    for tiles in (1, 2)
)
# Every CTA reads all of a resident x, and holds it in registers on the way.
_MAX_RESIDENT_ROWS, _MAX_RESIDENT_VALUES = 4, 16384

# A CTA needs this many bytes of weights in flight to cover the latency of memory. A deeper pipeline is slower.
_WEIGHT_BYTES_IN_FLIGHT, _RAGGED_WEIGHT_BYTES_IN_FLIGHT = 64 * 1024, 96 * 1024
_DENSE_PLAIN_BYTES_IN_FLIGHT = 128 * 1024  # only memory limits such a kernel, so all that it loads early is gained
_MAX_STAGES = 7
_POWER_LIMITED_M_BLOCKS = 8
_MAX_GRID_YZ = 65535


@functools.cache
def shapes(formats: OperandFormats) -> tuple[Config, ...]:
    """Returns the shapes for a matmul that is not ragged."""
    if formats.is_dgrad:
        return _DGRAD_SHAPES
    if formats.is_plain:
        return _PLAIN_SHAPES
    if formats.w_terms > 1:  # a second term of the weight takes registers that more consumers lack
        return tuple(shape for shape in SHAPES if shape.consumers == 2)
    if not formats.promotes:
        return SHAPES
    return tuple(_promoting(shape, formats) for shape in _PROMOTE_SHAPES if _has_registers_for(shape, formats))


def _promoting(shape: Config, formats: OperandFormats) -> Config:
    """Returns `shape` with the options of the promoting mainloop that suit it."""
    has_large_m, is_largest = shape.block_m >= 64, (shape.block_m, shape.wg_n_tiles) == (128, 2)
    is_groupwise = formats.x_scaling is formats.w_scaling is Scaling.GROUP
    return dataclasses.replace(
        shape,
        promotes=True,
        m_splits=2 if shape.block_m > (128 if formats.layout is Layout.BF16 else 192) else 1,
        looks_ahead=not formats.is_in_place and (shape.wg_n_tiles == 2 or (has_large_m and shape.consumers == 2)),
        swap_ab=not (has_large_m and shape.wg_n_tiles == 2) or formats.needs_swap_ab,
        holds_x_scales=is_groupwise and is_largest and not shape.is_ragged,
    )


def _has_registers_for(shape: Config, formats: OperandFormats) -> bool:
    """Says whether these formats can take `shape`. The longer decoders lack the registers for the largest shapes."""
    if formats.terms > 1 and shape.consumers == 4:
        return shape.block_m <= 32
    if formats.is_in_place:
        return shape.block_m < 256  # M-splits gain only where they share a decoding
    if formats.layout is Layout.FP8 and formats.format is Format.MXFP4:
        return True
    if formats.layout is Layout.FP8 and formats.format is Format.MXFP8_E5M2:
        return shape.block_m * shape.wg_n_tiles <= 128
    return shape.block_m * shape.wg_n_tiles < 256 or (formats.layout is Layout.FP8 and shape.wg_n_tiles == 1)


@functools.cache
def ragged_shapes(formats: OperandFormats) -> tuple[Config, ...]:
    """Returns the shapes for a ragged matmul. Few are needed, since each has a mainloop for several `tile_m`."""
    if formats.is_dgrad:
        return _RAGGED_DGRAD_SHAPES
    if formats.is_plain:
        return _RAGGED_PLAIN_SHAPES
    is_light = formats.is_in_place or (formats.w_spec.element.bits == 4 and formats.term_pairs == 1)
    if not formats.promotes:
        return (*_RAGGED_SHAPES, *(_LIGHT_RAGGED_SHAPES if is_light else _HEAVY_RAGGED_SHAPES))
    listed = (*_RAGGED_SHAPES, *(_LIGHT_PROMOTE_RAGGED_SHAPES if is_light else _HEAVY_RAGGED_SHAPES))
    promoting = (_promoting(shape, formats) for shape in listed)
    return tuple(shape if shape.swap_ab else dataclasses.replace(shape, m_granularity=128) for shape in promoting)


def is_resident(problem: MatmulProblem) -> bool:
    """Says whether all of x is to stay in shared memory, as cc/kernels/sm90/matmul/resident.cuh describes."""
    if problem.options.config is not None:
        return bool(problem.options.config.resident_rows)
    formats = OperandFormats.of(problem)
    if problem.kind is not MatmulKind.DENSE or problem.batch > 1 or formats.promotes or formats.is_dgrad:
        return False
    rows = _resident_rows(problem)
    return rows <= _MAX_RESIDENT_ROWS and rows * problem.k <= _MAX_RESIDENT_VALUES and problem.k % RUN == 0


def _resident_rows(problem: MatmulProblem) -> int:
    return 1 << (problem.m - 1).bit_length()


def shapes_for(problem: MatmulProblem) -> Iterable[Config]:
    formats = OperandFormats.of(problem)
    if problem.is_m_grouped:
        return ragged_shapes(formats)
    if not is_resident(problem):
        return _DENSE_PLAIN_SHAPES if problem.is_plain and not problem.is_k_grouped else shapes(formats)
    return (
        dataclasses.replace(
            shape,
            resident_rows=_resident_rows(problem),
            resident_row_bytes=round_up(problem.k_tiles, shape.block_k_tiles) * formats.x_row_bytes,
        )
        for shape in (_RESIDENT_PLAIN_SHAPES if problem.is_plain else _RESIDENT_SHAPES)
    )


def candidates(problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    """Yields every configuration that suits `problem` and fits in the GPU's shared memory."""
    formats, forced = OperandFormats.of(problem), problem.options.split_k
    splits = [1] if problem.is_k_grouped else range(1, MAX_SPLIT_K + 1) if forced is None else [forced]
    for shape in shapes_for(problem):
        schedules = ragged_schedules(shape, splits) if problem.is_m_grouped else _schedules(shape, splits, problem, gpu)
        yield from filter(None, (with_stages(config, formats, gpu.shared_bytes) for config in schedules))


def ragged_schedules(shape: Config, splits: Iterable[int]) -> Iterator[Config]:
    """Yields a ragged shape with each split of K. It is persistent where K is not split at all."""
    for split_k in splits:
        is_unsplit = shape.warpgroups_k * split_k == 1
        yield dataclasses.replace(shape, split_k=split_k, persistent=is_unsplit, tma_store=is_unsplit)


def _schedules(shape: Config, splits: Iterable[int], problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    """Yields a shape with each split of K, as a persistent kernel or with a CTA for each tile and split."""
    formats, tiles = OperandFormats.of(problem), shape.output_tiles(problem)
    for split_k in splits:
        is_unsplit = shape.warpgroups_k * split_k == 1
        if is_unsplit and (problem.is_k_grouped or math.prod(tiles) > gpu.multiprocessors):
            cluster_blocks = 2 if _pairs_save_power(shape, problem) else 1
            yield dataclasses.replace(shape, persistent=True, tma_store=True, cluster_blocks=cluster_blocks)
        elif not problem.is_k_grouped and max(tiles[1:]) <= _MAX_GRID_YZ:
            yield dataclasses.replace(shape, split_k=split_k)
        # With no decoding, L2 limits the largest tiles, so a pair of CTAs may share its weights by multicast.
        if is_unsplit and formats.is_in_place and shape.wg_n_tiles == 2 and tiles[1] > 1:
            paired = dataclasses.replace(shape, persistent=True, tma_store=True, cluster_blocks=2)
            yield dataclasses.replace(paired, stores_chunks=math.prod(tiles) <= gpu.multiprocessors)


def _pairs_save_power(shape: Config, problem: MatmulProblem) -> bool:
    """Says whether pairs of CTAs are to share an integer weight. At the card's power limit, fewer loads are faster."""
    m_blocks, is_widest = shape.m_blocks(problem), (shape.block_m, shape.wg_n_tiles) == (128, 2)
    is_dense = problem.kind is MatmulKind.DENSE and OperandFormats.of(problem).is_integer
    return is_widest and is_dense and m_blocks >= _POWER_LIMITED_M_BLOCKS and m_blocks % 2 == 0


@functools.cache
def with_stages(config: Config, formats: OperandFormats, shared_bytes: int) -> Config | None:
    """Returns `config` with the deepest useful pipeline that fits in shared memory, or None if it cannot run."""
    if (
        config.promotes
        and not formats.is_in_place
        and config.partials > 1
        and (config.wg_n_tiles, config.block_m) == (2, 128)
    ):
        return None  # this tile has no registers left for adding split-K partials
    target_bytes = _RAGGED_WEIGHT_BYTES_IN_FLIGHT if config.is_ragged and config.persistent else _WEIGHT_BYTES_IN_FLIGHT
    if formats.is_plain and config.streams_plain_weights:
        target_bytes = _DENSE_PLAIN_BYTES_IN_FLIGHT
    in_flight = ceil_div(target_bytes, config.block_n_tiles * config.block_k_tiles * formats.tile_bytes)
    staged = (dataclasses.replace(config, stages=stages) for stages in range(min(in_flight + 1, _MAX_STAGES), 2, -1))
    return next((each for each in staged if each.shared_bytes(formats.stage_bytes(each)) <= shared_bytes), None)
