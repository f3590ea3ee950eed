"""Lists the `sm80` kernel configurations that may run a matmul.

None may spill registers, which tests/backends/cuda/sm80/test_build.py checks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax_blockscale.array.bit_layouts import TILE_K
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.matmul.config import QUANTIZED_BLOCK_K, Config, OperandFormats
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import MatmulProblem

_SMALL_M = (8, 16, 32)
# Tiles with a `block_m` of 128 are hardly faster, and spill registers on some cards.
_SHAPES = (
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=2) for m in (*_SMALL_M, 64)),
    *(Config(m, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=2, resident_blocks=4) for m in _SMALL_M),
    *(Config(m, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=2, wg_k_tiles=2, resident_blocks=2) for m in _SMALL_M),
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=2, wg_k_tiles=2),
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, resident_blocks=3),
)
# A few ragged shapes are enough, since each holds a mainloop for every `tile_m` up to its `block_m`.
_RAGGED_SHAPES = (
    Config(8, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=2, m_granularity=8),
    Config(32, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=16, resident_blocks=4),
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=2, m_granularity=16, resident_blocks=3),
)
# A dgrad's decoder needs more registers, so its shapes have fewer resident CTAs and shorter steps.
_DGRAD_SHAPES = (
    Config(16, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=4, wg_k_tiles=1),
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, resident_blocks=2),
)
_RAGGED_DGRAD_SHAPES = (
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, m_granularity=16, resident_blocks=2),
)
# Plain weights need no registers for decoding. In a segmented matmul, `block_m` is whole swizzle atoms.
_PLAIN_SHAPES = (
    Config(64, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, resident_blocks=2),
    Config(128, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, resident_blocks=2),
)
_RAGGED_PLAIN_SHAPES = (
    Config(16, warpgroups_n=1, wg_n_tiles=1, warpgroups_k=1, wg_k_tiles=1, m_granularity=16, resident_blocks=4),
    Config(128, warpgroups_n=1, wg_n_tiles=2, warpgroups_k=1, wg_k_tiles=1, m_granularity=32, resident_blocks=2),
)

# Each pipeline is (`wg_k_tiles`, `stages`), and the best comes first. Longer pipelines than these are slower.
_PIPELINES = ((2, 3), (2, 2), (1, 3), (1, 2))
_SEGMENT_TILES = 2  # a stage must not cross the end of a segment


@functools.cache
def shapes(formats: OperandFormats, gpu: Gpu, is_ragged: bool = False) -> tuple[Config, ...]:
    """Returns the tile shapes that suit these formats on `gpu`, each with the best pipeline that fits."""
    listed: tuple[Config, ...] = _RAGGED_SHAPES if is_ragged else _SHAPES
    if formats.is_dgrad:
        listed = _RAGGED_DGRAD_SHAPES if is_ragged else _DGRAD_SHAPES
    elif formats.is_plain:
        listed = _RAGGED_PLAIN_SHAPES if is_ragged else _PLAIN_SHAPES
        if gpu.capability[0] == 12:  # taller tiles spill on these cards
            listed = tuple(dataclasses.replace(shape, block_m=min(shape.block_m, 64)) for shape in listed)
    suited = (shape for shape in listed if _has_registers(shape, formats))
    return tuple(filter(None, (with_stages(shape, formats, gpu) for shape in suited)))


def _has_registers(shape: Config, formats: OperandFormats) -> bool:
    """Returns whether a thread has enough registers. Two terms, or float32 scales along K, need more."""
    is_light = formats.term_pairs == 1 and not formats.has_group_scales
    return is_light or shape.consumers * shape.resident_blocks < 4 or shape.block_m * shape.wg_n_tiles < 64


def _register_limits(shape: Config, formats: OperandFormats, gpu: Gpu) -> tuple[int, int]:
    """Returns the most resident CTAs, and the largest `wg_k_tiles`, with which `shape` does not spill."""
    is_heavy = formats.has_group_scales or (formats.is_float16 and formats.converts_scales)
    is_light = formats.term_pairs == 1 and not is_heavy and gpu.capability[0] != 10
    if is_light or shape.block_m * shape.wg_n_tiles < 128:
        return shape.resident_blocks, shape.wg_k_tiles
    return min(shape.resident_blocks, 2), 1 if is_heavy else shape.wg_k_tiles


def candidates(problem: MatmulProblem, gpu: Gpu) -> Iterator[Config]:
    """Yields every shape that can run `problem`, with every split of K that it may have."""
    forced = problem.options.split_k
    splits = [1] if problem.is_k_grouped else range(1, MAX_SPLIT_K + 1) if forced is None else [forced]
    for shape in shapes(OperandFormats.of(problem), gpu, problem.is_m_grouped):
        if not (problem.is_k_grouped and shape.block_k_tiles > _SEGMENT_TILES):
            yield from (dataclasses.replace(shape, split_k=split_k) for split_k in splits)


def with_stages(shape: Config, formats: OperandFormats, gpu: Gpu) -> Config | None:
    """Returns `shape` with the best pipeline that fits in shared memory, or None if none fits.

    More resident CTAs on an SM take priority over a better pipeline.
    """
    most_blocks, most_k_tiles = _register_limits(shape, formats, gpu)
    pipelines = [(k_tiles, stages) for k_tiles, stages in _PIPELINES if k_tiles <= most_k_tiles]
    for blocks, (k_tiles, stages) in itertools.product(range(most_blocks, 0, -1), pipelines):
        config = dataclasses.replace(shape, wg_k_tiles=k_tiles, stages=stages, resident_blocks=blocks)
        if formats.x_format and k_tiles * TILE_K != QUANTIZED_BLOCK_K:
            continue
        if config.shared_bytes(formats) <= gpu.shared_bytes_among(blocks):
            return config
    return None
