"""This module plans and writes the split-KV kernels for attention with few queries."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.formats import SPECS

_HEADERS = ["common/attention/decode.cuh"]
_MERGE_THREADS = 256
_SM_REGISTERS = 1 << 16
_UNSPLIT_ROUNDS = 4  # a CTA's warps take this many steps each in about the time that the merge kernel costs
_LEAST_USE = 0.9  # the fraction of the SMs that the splits must keep busy, over all waves of CTAs


@dataclasses.dataclass(frozen=True)
class Config:
    """A `Config` is the shape of the decode kernel, whose terms cc/kernels/common/attention/decode.cuh defines."""

    warps: int
    key_tiles: int  # the tiles of 16 keys in a warp's step
    query_tiles: int  # the tiles of 8 query rows in a CTA
    resident_blocks: int  # the CTAs on an SM, which sets a thread's registers
    splits: int  # the splits of the whole batch's keys; zero leaves each sequence whole


def choose(problem: Problem, gpu: Gpu) -> Config:
    """Chooses the shape from an estimate of a thread's registers, and then enough splits to fill the SMs."""
    size, operands = problem.head_size, problem.operands
    tiles = 2 if problem.queries * problem.heads // problem.kv_heads > 8 and size < 256 else 1
    bits = sum(
        SPECS[x.format].element.bits if isinstance(x, QuantizedArray) else 8 * x.dtype.itemsize
        for x in (operands.key, operands.value)
    )
    tile_registers = size * bits // 64
    key_tiles = 2 if tile_registers <= 16 else 1
    registers = max(key_tiles * tile_registers + tiles * (size // 4 + 8 * problem.terms) + 48 + 8 * problem.terms, 128)
    warps = 8 if registers == 128 else 4  # eight warps' results then fit in static shared memory too
    config = Config(warps, key_tiles, tiles, max(_SM_REGISTERS // (32 * warps * registers), 2), splits=0)
    if problem.visible_keys(problem.queries) <= _UNSPLIT_ROUNDS * 16 * key_tiles * warps:
        return config
    slots, each = gpu.multiprocessors * config.resident_blocks, split_blocks(problem, config)
    waves = next(n for n in itertools.count(1) if n * slots // each * each >= _LEAST_USE * n * slots)
    return dataclasses.replace(config, splits=waves * slots // each)


def split_blocks(problem: Problem, config: Config) -> int:
    """Returns the number of CTAs that work on one split."""
    return problem.kv_heads * -(-problem.queries * problem.heads // problem.kv_heads // (8 * config.query_tiles))


def kernels(problem: Problem, c: Config) -> list[Kernel]:
    """Returns the decode kernel, and then the merge kernel if the keys are split."""
    d, operands, rows = Declarations(problem), problem.operands, problem.queries * problem.heads
    # Each row of this array is a StoredPartial of merge.cuh.
    partials = jax.ShapeDtypeStruct((2 * c.splits, rows, problem.head_size + 4), jnp.float32)
    arguments = (
        d.problem(),
        d.parameters.operand(operands.query),
        str(d.reader(operands.key)),
        str(d.reader(operands.value)),
        d.parameters.integer(c.splits),
        d.results(),
        f"(StoredPartial<F.head_size>*){d.parameters.result(partials, 'partials')}" if c.splits else "nullptr",
    )
    shape = f"DecodeConfig{cpp.designated(warps=c.warps, key_tiles=c.key_tiles, query_tiles=c.query_tiles)}"
    body = f"decode<{shape}, {problem.mma_dtype.name}>({', '.join(arguments)});"
    blocks = (c.splits or problem.batch) * split_blocks(problem, c)
    kernel = Kernel("jbs_decode", _HEADERS, body, blocks, 32 * c.warps, d.parameters, d.features, c.resident_blocks)
    if not c.splits:
        return [kernel]

    m = Declarations(problem, [kernel])
    body = f"""static_assert(sizeof(StoredPartial<F.head_size>) == {4 * partials.shape[-1]});
  merge<{_MERGE_THREADS}, {16 * c.key_tiles}, {c.warps}>({m.problem()}, {m.parameters.integer(c.splits)},
      {m.results()}, (const StoredPartial<F.head_size>*)partials);"""
    blocks = min(problem.batch, c.splits) * rows
    merge = Kernel("jbs_merge", _HEADERS, body, blocks, _MERGE_THREADS, m.parameters, m.features)
    return [kernel, merge]
