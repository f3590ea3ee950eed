"""This module plans and writes attention's backward kernels, but for what each architecture's `BackwardConfig` adds.

cc/kernels/common/attention/backward/config.cuh has the terms.
"""

import abc
import dataclasses
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.array.packed import pad_to
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.backward_inputs import Statistics, segment_spans
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.attention import codegen
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.problems.attention import AttentionBackward, AttentionOutput, KVArray
from jax_blockscale.reference.dequantize import dequantize

_STRIP_FLOATS, _MAX_STRIPS = 16 * 64, 8  # the size of a `DqStrip`, and the most in one of dQ's partials
# These are the KV heads in a section, by head size. With fewer, CTAs wait for one another, and with more they miss L2.
_SECTION_HEADS = {64: 32, 128: 16, 256: 16}
# A tile of keys takes as long to start and end as this many queries do, without and with partials of dK and dV.
_TILE_COST, _SPLIT_TILE_COST = 200, 600
_MAX_SPLIT_WAVES = 4  # with more tiles of keys than this for each SM, splitting them gains nothing


@dataclasses.dataclass(frozen=True)
class BackwardConfig(abc.ABC):
    """A `BackwardConfig` is the shape of a backward kernel. Each architecture has a subclass."""

    queries: int  # the queries in a step
    keys: int  # the keys that a CTA holds
    splits: int = 1  # the CTAs that share out a GQA group's heads, each of which writes a partial of dK and dV
    has_kv_gradients: bool = True  # false if keys and values are constants, which spares two of the five matmuls

    name: ClassVar[str]
    header: ClassVar[str]
    threads: ClassVar[int]
    is_persistent: ClassVar[bool]

    @abc.abstractmethod
    def shared_bytes(self, head_size: int) -> int:
        """Returns the most that `sizeof(BackwardShared)` can be."""

    @abc.abstractmethod
    def declare_inputs(self, d: Declarations, problem: Problem, arrays: Sequence[jax.Array]) -> list[str]:
        """Declares the query, keys, values and cotangent, and returns them as members of `BackwardInputs`."""

    def instructions(self, problem: Problem) -> list[str]:
        """Returns the definitions of any wrappers that the kernel needs in its generated source."""
        return []


@dataclasses.dataclass(frozen=True)
class Backward:
    """`Backward` is a planned gradient of attention. Calling it launches its kernels."""

    backend: GpuBackend
    call: AttentionBackward
    shape: BackwardConfig
    gpu: Gpu

    @classmethod
    def plan(
        cls, backend: GpuBackend, call: AttentionBackward, choose: Callable[[int], BackwardConfig], gpu: Gpu
    ) -> "Backward | Unsupported":
        """Plans a call. `choose` is the architecture's function that chooses the tiles for a head size."""
        operands, options = call.operands, call.options
        if reason := codegen.unsupported_reason(operands, options):
            return Unsupported(reason)
        if options.is_cache:
            return Unsupported("the backward kernel does not read a KVCache")
        if operands.bias is not None:
            return Unsupported("the backward kernel takes no bias")
        if codegen.terms(operands, options) > 1:
            return Unsupported("the backward kernel would round these operands; pass bfloat16 ones, or BF16_BF16_F32")
        tiles = choose(next(n for n in codegen.HEAD_SIZES if n >= max(operands.query.shape[-1], options.value_size)))
        shape = dataclasses.replace(tiles, has_kv_gradients=not {"key", "value"}.isdisjoint(call.wanted))
        return cls(backend, call, dataclasses.replace(shape, splits=_choose_splits(call, shape, gpu)), gpu)

    @property
    def config(self) -> Mapping[str, Any]:
        return {"kernel": "flash", "queries": self.shape.queries, "keys": self.shape.keys, "splits": self.shape.splits}

    def __call__(self, output: AttentionOutput) -> dict[str, jax.Array]:
        operands = self.call.operands
        plain = operands._replace(key=_decoded(operands.key), value=_decoded(operands.value))
        problem = Problem.of(plain, self.call.options).in_mma_dtype()
        cotangent = self.call.cotangent.astype(problem.mma_dtype)
        statistics = Statistics.of(problem, output, cotangent)

        dtype = np.dtype(jnp.result_type(*plain[:3]))
        main = _main_kernel(problem, self.shape, self.gpu, pad_to(cotangent, problem.head_size), statistics, dtype)
        written = self.backend.launch(main, _finishing_kernel(problem, self.shape, main))
        results = dict(zip(main.parameters.results, written, strict=True))

        def gradient(name: str) -> jax.Array:
            operand = getattr(operands, name)
            if name == "sinks":
                return statistics.sinks_gradient(operand)
            result = results[f"{name}_gradient"][..., : operand.shape[-1]]
            return (result if name == "query" else _sum_of_splits(result)).astype(operand.dtype)

        return {name: gradient(name) for name in self.call.wanted}


def _choose_splits(call: AttentionBackward, c: BackwardConfig, gpu: Gpu) -> int:
    """Returns the number of splits with which the last SM should finish soonest, if no length or segment hides keys."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = call.operands.query.shape, call.operands.key.shape
    if batch * kv_heads * ceil_div(keys, c.keys) > _MAX_SPLIT_WAVES * gpu.multiprocessors:
        return 1
    group, first_keys = heads // kv_heads, np.arange(0, keys, c.keys)
    starts = (first_keys - call.options.window_right).clip(0, queries)
    ends = (first_keys + c.keys + call.options.window_left).clip(0, queries)

    def time(splits: int) -> int:
        overhead = _SPLIT_TILE_COST if splits > 1 and c.has_kv_gradients else _TILE_COST
        finishes = [0] * gpu.multiprocessors
        for cost in np.repeat((ends - starts) * (group // splits) + overhead, batch * kv_heads * splits).tolist():
            heapq.heapreplace(finishes, finishes[0] + cost)
        return max(finishes)

    return min((n for n in range(1, group + 1) if group % n == 0), key=time)


def _decoded(kv: KVArray) -> jax.Array:
    """Returns quantized keys or values in bfloat16, as the forward kernel multiplied them."""
    return dequantize(kv).astype(jnp.bfloat16) if isinstance(kv, QuantizedArray) else kv


def _sum_of_splits(partials: jax.Array) -> jax.Array:
    """Adds the partials of dK or dV one by one, since XLA chooses the order of a reduction."""
    first, *others = jnp.unstack(partials, axis=-2)
    return sum(others, first)


def _dq_partials(problem: Problem, c: BackwardConfig) -> tuple[int, int]:
    """Returns how many partials make up dQ, and the strips in each."""
    strips = min(c.queries * problem.head_size // _STRIP_FLOATS, _MAX_STRIPS)
    rows = problem.batch * problem.heads * ceil_div(problem.queries, c.queries) * c.queries
    return rows * problem.head_size // (strips * _STRIP_FLOATS), strips


def _preamble(d: Declarations, c: BackwardConfig) -> str:
    return f"""{d.features}
constexpr BackwardConfig C{cpp.designated(**dataclasses.asdict(c))};
using Dq = DqSums<C, F>;"""


def _main_kernel(
    problem: Problem, c: BackwardConfig, gpu: Gpu, cotangent: jax.Array, statistics: Statistics, dtype: np.dtype
) -> Kernel:
    d, size, (partials, strips) = Declarations(problem), problem.head_size, _dq_partials(problem, c)
    p, heads = d.parameters, problem.batch * problem.kv_heads
    arrays = c.declare_inputs(d, problem, [*map(jnp.asarray, problem.operands[:3]), cotangent])
    inputs = f"{{{', '.join(arrays)}, (const QueryStatistics<C.queries>*){p.operand(statistics.by_tile(c.queries))}}}"

    # The scheduler's counter follows the semaphores. The finishing kernel is what writes the query's gradient.
    _, semaphores = p.updated(jnp.zeros(partials + 1, jnp.int32), "semaphores")
    sums = p.result(jax.ShapeDtypeStruct((partials, strips * _STRIP_FLOATS), jnp.float32), "sums")
    p.result(jax.ShapeDtypeStruct(problem.operands.query.shape, dtype), "query_gradient")
    kv_shape = problem.batch, problem.keys, problem.kv_heads, c.splits, size
    kv_type = jax.ShapeDtypeStruct(kv_shape, dtype if c.splits == 1 else jnp.float32)
    kv_gradients = [
        p.result(kv_type, f"{name}_gradient") if c.has_kv_gradients else "(float*)nullptr" for name in ("key", "value")
    ]
    spans = p.operand(segment_spans(problem, c.keys))
    section = p.integer(ceil_div(heads, max(heads // _SECTION_HEADS[size], 1)) * c.splits)

    body = f"""const auto problem = {d.problem()};
  const BackwardScheduler<C, F, Bias> scheduler{{
      problem, (const Pair<int>*){spans}, {section}, {semaphores} + {p.integer(partials)}}};
  using Kernel = AttentionBackward<C, F, {problem.mma_dtype.name}>;
  static_assert(sizeof(Kernel::Shared) <= {c.shared_bytes(size)});
  static_assert(sizeof(Dq::Partial) == {4 * strips * _STRIP_FLOATS});
  Kernel::run(scheduler, {inputs}, {{(Dq::Partial*){sums}, (Semaphore*){semaphores}}}, {", ".join(kv_gradients)});"""
    tiles = heads * c.splits * ceil_div(problem.keys, c.keys)
    return Kernel(
        c.name,
        [c.header],
        body,
        min(tiles, gpu.multiprocessors) if c.is_persistent else tiles,
        c.threads,
        p,
        "\n".join([_preamble(d, c), *c.instructions(problem)]),
        resident_blocks=1,
        shared_bytes=c.shared_bytes(size),
    )


def _finishing_kernel(problem: Problem, c: BackwardConfig, main: Kernel) -> Kernel:
    d, dtype = Declarations(problem, [main]), main.parameters.results["query_gradient"].dtype
    body = f"Dq{{(Dq::Partial*)sums, (Semaphore*)semaphores}}.finish({d.sizes()}, ({dtype.name}*)query_gradient);"
    headers, (partials, strips) = ["common/attention/backward/gradients.cuh"], _dq_partials(problem, c)
    return Kernel("jbs_flash_finish_dq", headers, body, partials, 32 * strips, d.parameters, _preamble(d, c))
