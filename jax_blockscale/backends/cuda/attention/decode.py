"""Plans and writes the kernels for attention with few queries."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.problem import Declarations, Problem, Stage
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.launch import Kernel
from jax_blockscale.formats import SPECS

_HEADERS = ["common/attention/decode.cuh"]
_MERGE_THREADS = 512
_SM_REGISTERS = 1 << 16
_LEAST_STEPS = 2  # for a warp, below which splitting costs more than it spreads


@dataclasses.dataclass(frozen=True)
class Config:
    warps: int
    slabs: int  # of 16 keys, in a warp's step
    query_tiles: int  # of 8 queries' heads, in a block
    resident_blocks: int  # on an SM, which sets a thread's registers
    splits: int  # of a sequence's keys


def choose(problem: Problem, gpu: Gpu) -> Config:
    size, call = problem.head_size, problem.call
    tiles = 2 if problem.queries * problem.heads // problem.kv_heads > 8 and size < 256 else 1
    bits = sum(SPECS[x.format].element.bits if isinstance(x, QuantizedArray) else 16 for x in (call.key, call.value))
    slab_registers = size * bits // 64
    slabs = 2 if slab_registers <= 16 else 1
    registers = slabs * slab_registers + tiles * size * 3 // 8 + 48
    config = Config(4, slabs, tiles, min(max(_SM_REGISTERS // (128 * registers), 2), 4), splits=1)
    most = problem.visible_keys(problem.queries) // (_LEAST_STEPS * 16 * slabs * config.warps)
    splits = gpu.multiprocessors * config.resident_blocks // blocks(problem, config)
    return dataclasses.replace(config, splits=max(min(splits, most), 1))


def blocks(problem: Problem, config: Config) -> int:
    lines = problem.queries * problem.heads // problem.kv_heads
    return problem.batch * problem.kv_heads * config.splits * -(-lines // (8 * config.query_tiles))


def stages(problem: Problem, c: Config) -> list[Stage]:
    d, call, rows = Declarations(problem), problem.call, math.prod(problem.call.query.shape[:-1])
    parts = jax.ShapeDtypeStruct((rows, c.splits, problem.head_size + 4), jnp.float32)  # as Part in merge.cuh
    operands = f"{d.problem()}, {d.array(call.query)}, {d.rows(call.key)}, {d.rows(call.value)}"
    results = f"{d.parameters.result(parts)}, nullptr" if c.splits > 1 else d.results()
    shape = f"Decoding{{{c.warps}, {c.slabs}, {c.query_tiles}, {int(c.splits > 1)}}}"
    body = f"decode<{shape}>({operands}, {d.parameters.scalars('int', [c.splits])}, {results});"
    kernel = Kernel(
        "jbs_decode", _HEADERS, body, blocks(problem, c), 32 * c.warps, d.parameters, d.features, c.resident_blocks
    )
    if c.splits == 1:
        return [Stage(kernel, d.arrays)]

    m = Declarations(problem)
    arguments = f"{m.parameters.operand(parts)}, {m.problem()}, {m.parameters.scalars('int', [c.splits])}"
    body = f"""static_assert(sizeof(Part<F.head_size>) == {4 * parts.shape[-1]});
  merge<{_MERGE_THREADS}>({arguments}, {m.results()});"""
    merge = Kernel("jbs_merge", _HEADERS, body, rows, _MERGE_THREADS, m.parameters, m.features)
    return [Stage(kernel, d.arrays), Stage(merge, m.arrays)]
