"""This module plans and writes the kernels of cc/kernels/sm90/attention/backward, whose config.cuh has the terms."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blockscale.array.packed import pad_to, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90 import wgmma
from jax_blockscale.backends.cuda.sm90.attention.flash import declare_tiles
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention import codegen
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.problems.attention import AttentionBackward, AttentionOutput, KVArray
from jax_blockscale.reference.dequantize import dequantize

_SHARED_BYTES = 227 * 1024  # all that a CTA can have
_PARTIAL_FLOATS = 2 * 64 * 64  # the size of a `DqPartial`
# These are the KV heads in a section, by head size. With fewer, CTAs wait for one another, and with more they miss L2.
_SECTION_HEADS = {64: 32, 128: 16, 256: 16}


@dataclasses.dataclass(frozen=True)
class Config:
    """A `Config` is the shape of the backward kernel."""

    queries: int  # the queries in a step
    keys: int  # the keys that a CTA holds
    stages: int  # the stages of the queries' pipeline
    has_kv_gradients: bool  # false if keys and values are constants, which spares two of the five matmuls


# These are the largest tiles, and the most stages, that registers and shared memory hold at each head size.
_SHAPES = {64: (128, 128, 2), 128: (64, 128, 2), 256: (64, 64, 1)}


def plan(backend: GpuBackend, call: AttentionBackward, gpu: Gpu) -> "Backward | Unsupported":
    operands, options = call.operands, call.options
    if reason := codegen.unsupported_reason(operands, options):
        return Unsupported(reason)
    if options.is_cache:
        return Unsupported("the backward kernel does not read a KVCache")
    if operands.bias is not None:
        return Unsupported("the backward kernel takes no bias")
    if codegen.terms(operands, options) > 1:
        return Unsupported("the backward kernel would round these operands; pass bfloat16 ones, or BF16_BF16_F32")
    size = next(n for n in codegen.HEAD_SIZES if n >= operands.query.shape[-1])
    return Backward(backend, call, Config(*_SHAPES[size], not {"key", "value"}.isdisjoint(call.wanted)), gpu)


@dataclasses.dataclass(frozen=True)
class Backward:
    """`Backward` is a planned gradient of attention. Calling it launches its kernels."""

    backend: GpuBackend
    call: AttentionBackward
    shape: Config
    gpu: Gpu

    @property
    def config(self) -> Mapping[str, Any]:
        return {"kernel": "flash", "queries": self.shape.queries, "keys": self.shape.keys}

    def __call__(self, output: AttentionOutput) -> dict[str, jax.Array]:
        operands, cotangent = self.call.operands, self.call.cotangent
        query = operands.query
        if operands.query_lengths is not None:  # later rows may hold NaN, and dK and dV multiply them by zero
            exists = (jnp.arange(query.shape[1])[None] < operands.query_lengths[:, None])[..., None, None]
            query, cotangent = (jnp.where(exists, x, 0) for x in (query, cotangent))
        plain = operands._replace(query=query, key=_decoded(operands.key), value=_decoded(operands.value))
        problem = Problem.of(plain, self.call.options).in_mma_dtype()
        cotangent = cotangent.astype(problem.mma_dtype)
        delta = (output.out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1)

        delta = lax.optimization_barrier(delta)  # fused with the transpose below, this sum is four times as slow
        statistics = _statistics(output.log_sum_exp, delta, self.shape.queries)
        dtype = np.dtype(jnp.result_type(*plain[:3]))
        main = _main_kernel(problem, self.shape, self.gpu, pad_to(cotangent, problem.head_size), statistics, dtype)
        written = self.backend.launch(main, _finishing_kernel(problem, self.shape, main))
        results = dict(zip(main.parameters.results, written, strict=True))

        def gradient(name: str) -> jax.Array:
            operand = getattr(operands, name)
            if name == "sinks":
                return _sinks_gradient(operand, output.log_sum_exp, delta)
            return results[f"{name}_gradient"][..., : operand.shape[-1]].astype(operand.dtype)

        return {name: gradient(name) for name in self.call.wanted}


def _decoded(kv: KVArray) -> jax.Array:
    """Returns quantized keys or values in bfloat16, as the forward kernel multiplied them."""
    return dequantize(kv).astype(jnp.bfloat16) if isinstance(kv, QuantizedArray) else kv


def _statistics(log_sum_exp: jax.Array, delta: jax.Array, tile: int) -> jax.Array:
    """Returns the `QueryStatistics` of each tile of queries, as `[B, N, tiles, 2, tile]`."""
    length = ceil_div(delta.shape[1], tile) * tile
    return jnp.stack([split_last(pad_to(x.mT, length), tile) for x in (log_sum_exp / math.log(2), delta)], axis=-2)


def _sinks_gradient(sinks: jax.Array, log_sum_exp: jax.Array, delta: jax.Array) -> jax.Array:
    """Returns the gradient of sinks that may repeat over the batch. A sink is a key whose value is zero."""
    log_sum_exp, delta = (x.reshape(-1, len(sinks), *x.shape[1:]) for x in (log_sum_exp, delta))
    terms = jnp.exp(sinks[None, :, None] - log_sum_exp) * delta
    return -jnp.where(jnp.isneginf(log_sum_exp), 0, terms).sum(axis=(0, 2))


def _segment_spans(problem: Problem, tile: int) -> jax.Array | None:
    """Returns the `segment_spans` of scheduler.cuh, from the range of ids in each tile of keys."""
    queries, keys = problem.operands.query_segments, problem.operands.key_segments
    if queries is None or keys is None:
        return None
    tiles = split_last(jnp.pad(keys, ((0, 0), (0, -problem.keys % tile)), mode="edge"), tile)
    ids = queries[:, None]
    meets = (tiles.min(axis=-1, keepdims=True) <= ids) & (ids <= tiles.max(axis=-1, keepdims=True))
    positions = lax.broadcasted_iota(jnp.int32, meets.shape, 2)
    first, end = jnp.where(meets, positions, problem.queries).min(axis=-1), jnp.where(meets, positions + 1, 0).max(-1)
    return jnp.stack([lax.cummin(first, axis=1, reverse=True), lax.cummax(end, axis=1)], axis=-1)


def _partials(problem: Problem, c: Config) -> int:
    """Returns how many `DqPartial`s make up dQ."""
    rows = problem.batch * problem.heads * ceil_div(problem.queries, c.queries) * c.queries
    return rows * problem.head_size // _PARTIAL_FLOATS


def _preamble(d: Declarations, c: Config) -> str:
    return f"{d.features}\nconstexpr BackwardConfig C{cpp.designated(**dataclasses.asdict(c))};"


def _main_kernel(
    problem: Problem, c: Config, gpu: Gpu, cotangent: jax.Array, statistics: jax.Array, dtype: np.dtype
) -> Kernel:
    d, size, (query, key, value, *_) = Declarations(problem), problem.head_size, problem.operands
    p, partials, heads = d.parameters, _partials(problem, c), problem.batch * problem.kv_heads
    tiles = (query, c.queries), (key, c.keys), (value, c.keys), (cotangent, c.queries)
    maps = ", ".join(declare_tiles(d, jnp.asarray(array), rows) for array, rows in tiles)
    inputs = f"{{{maps}, (const QueryStatistics<C.queries>*){p.operand(statistics)}}}"

    # The scheduler's counter follows the semaphores. The finishing kernel is what writes the query's gradient.
    _, semaphores = p.updated(jnp.zeros(partials + 1, jnp.int32), "semaphores")
    sums = p.result(jax.ShapeDtypeStruct((partials, _PARTIAL_FLOATS), jnp.float32), "sums")
    p.result(jax.ShapeDtypeStruct(query.shape, dtype), "query_gradient")
    kv_type = jax.ShapeDtypeStruct((problem.batch, problem.keys, problem.kv_heads, size), dtype)
    kv_gradients = [
        p.result(kv_type, f"{name}_gradient") if c.has_kv_gradients else "(float*)nullptr" for name in ("key", "value")
    ]
    spans = p.operand(_segment_spans(problem, c.keys))
    section = p.integer(ceil_div(heads, max(heads // _SECTION_HEADS[size], 1)))

    types = "f32.f16.f16" if problem.mma_dtype == jnp.float16 else "f32.bf16.bf16"
    preamble = f"""{_preamble(d, c)}
{wgmma.source("multiply_scores", c.queries, types, from_registers=False)}
{wgmma.source("multiply_dkv", min(size, 128), types, from_registers=True, transposes_b=True)}
{wgmma.source("multiply_dq", 64, types, from_registers=False, transposes_b=True, transposes_a=True)}"""
    body = f"""const auto problem = {d.problem()};
  const BackwardScheduler<C, F, Bias> scheduler{{
      problem, (const Pair<int>*){spans}, {section}, {semaphores} + {p.integer(partials)}}};
  using Kernel = AttentionBackward<C, F, {problem.mma_dtype.name}>;
  static_assert(sizeof(Kernel::Shared) <= {_SHARED_BYTES} && sizeof(DqPartial) == {4 * _PARTIAL_FLOATS});
  Kernel::run(scheduler, {inputs}, {{(DqPartial*){sums}, (Semaphore*){semaphores}}}, {", ".join(kv_gradients)});"""
    blocks = min(heads * ceil_div(problem.keys, c.keys), gpu.multiprocessors)
    headers = ["sm90/attention/backward/kernel.cuh"]
    return Kernel(
        "jbs_flash_backward", headers, body, blocks, 384, p, preamble, resident_blocks=1, shared_bytes=_SHARED_BYTES
    )


def _finishing_kernel(problem: Problem, c: Config, main: Kernel) -> Kernel:
    d, dtype = Declarations(problem, [main]), main.parameters.results["query_gradient"].dtype
    body = f"""const DqSums<C, F> dq{{(DqPartial*)sums, (Semaphore*)semaphores}};
  dq.finish({d.sizes()}, ({dtype.name}*)query_gradient);"""
    headers = ["sm90/attention/backward/gradients.cuh"]
    return Kernel("jbs_flash_finish_dq", headers, body, _partials(problem, c), 256, d.parameters, _preamble(d, c))
