"""Plans and writes the kernels for attention with few queries."""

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
_UNCUT_ROUNDS = 4  # of a block's steps, which take about as long as a second kernel
_LEAST_USE = 0.9  # of the SMs, over all waves of blocks


@dataclasses.dataclass(frozen=True)
class Config:
    warps: int
    slabs: int  # of 16 keys, in a warp's step
    query_tiles: int  # of 8 queries' heads, in a block
    resident_blocks: int  # on an SM, which sets a thread's registers
    splits: int  # of the whole batch's keys; zero leaves each sequence whole


def choose(problem: Problem, gpu: Gpu) -> Config:
    size, call = problem.head_size, problem.call
    tiles = 2 if problem.queries * problem.heads // problem.kv_heads > 8 and size < 256 else 1
    bits = sum(
        SPECS[x.format].element.bits if isinstance(x, QuantizedArray) else 8 * x.dtype.itemsize
        for x in (call.key, call.value)
    )
    slab_registers = size * bits // 64
    slabs = 2 if slab_registers <= 16 else 1
    registers = max(slabs * slab_registers + tiles * (size // 4 + 8 * problem.terms) + 48 + 8 * problem.terms, 128)
    warps = 8 if registers == 128 else 4  # eight warps' results then fit in static shared memory too
    config = Config(warps, slabs, tiles, max(_SM_REGISTERS // (32 * warps * registers), 2), splits=0)
    if problem.visible_keys(problem.queries) <= _UNCUT_ROUNDS * 16 * slabs * warps:
        return config
    slots, each = gpu.multiprocessors * config.resident_blocks, split_blocks(problem, config)
    waves = next(n for n in itertools.count(1) if n * slots // each * each >= _LEAST_USE * n * slots)
    return dataclasses.replace(config, splits=waves * slots // each)


def split_blocks(problem: Problem, config: Config) -> int:
    return problem.kv_heads * -(-problem.queries * problem.heads // problem.kv_heads // (8 * config.query_tiles))


def kernels(problem: Problem, c: Config) -> list[Kernel]:
    d, call, lines = Declarations(problem), problem.call, problem.queries * problem.heads
    parts = jax.ShapeDtypeStruct((2 * c.splits, lines, problem.head_size + 4), jnp.float32)  # as Part in merge.cuh
    arguments = (
        *(d.problem(), d.parameters.operand(call.query), str(d.rows(call.key)), str(d.rows(call.value))),
        *(d.parameters.integer(c.splits), d.results()),
        f"(Part<F.head_size>*){d.parameters.result(parts, 'parts')}" if c.splits else "nullptr",
    )
    shape = f"Decoding{cpp.designated(warps=c.warps, slabs=c.slabs, query_tiles=c.query_tiles)}"
    body = f"decode<{shape}, {problem.mma_dtype.name}>({', '.join(arguments)});"
    blocks = (c.splits or problem.batch) * split_blocks(problem, c)
    kernel = Kernel("jbs_decode", _HEADERS, body, blocks, 32 * c.warps, d.parameters, d.features, c.resident_blocks)
    if not c.splits:
        return [kernel]

    m = Declarations(problem, [kernel])
    body = f"""static_assert(sizeof(Part<F.head_size>) == {4 * parts.shape[-1]});
  merge<{_MERGE_THREADS}, {16 * c.slabs}, {c.warps}>({m.problem()}, {m.parameters.integer(c.splits)},
      {m.results()}, (const Part<F.head_size>*)parts);"""
    blocks = min(problem.batch, c.splits) * lines
    merge = Kernel("jbs_merge", _HEADERS, body, blocks, _MERGE_THREADS, m.parameters, m.features)
    return [kernel, merge]
