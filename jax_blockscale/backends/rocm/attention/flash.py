"""This module plans and writes the flash attention kernel of cc/kernels/gfx950/attention."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_blockscale.array.packed import pad_to, split_last
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem, terms
from jax_blockscale.backends.gpu.attention.codegen import unsupported_reason as shared_unsupported_reason
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.rocm.compiler import WAVE_THREADS
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, KVView
from jax_blockscale.reference.attention import attend, fp8
from jax_blockscale.reference.attention.fp8 import TILE_KEYS
from jax_blockscale.reference.attention.outliers import with_outlier_recompute

_WAVES, _M_TILE_ROWS = 4, 16


@dataclasses.dataclass(frozen=True)
class Attention:
    """`Attention` is a planned attention call on gfx950. Calling it launches the kernel.

    With `compute="fp8"`, XLA quantizes the operands and tests for outliers. The 16-bit kernel runs too if any query
    fails.
    """

    backend: GpuBackend
    operands: AttentionOperands
    options: AttentionOptions

    @property
    def config(self) -> Mapping[str, Any]:
        return _Flash(Problem.of(self.operands, self.options)).config

    def __call__(self) -> AttentionOutput:
        return with_outlier_recompute(
            lambda operands, options: _Flash(Problem.of(operands, options)).run(self.backend),
            self.operands,
            self.options,
        )


def unsupported_reason(operands: AttentionOperands, options: AttentionOptions) -> str | None:
    """Returns why there is no kernel for this call, or None if there is one."""
    if terms(operands, options) == 3 and max(operands.query.shape[-1], options.value_size) > 128:
        return 'at precision="highest", the keys and values of heads larger than 128 do not fit in LDS'
    return shared_unsupported_reason(operands, options)


@dataclasses.dataclass(frozen=True)
class _Flash:
    """A `_Flash` is one launch of the flash kernel, in 16 bits or in 8."""

    problem: Problem

    @property
    def rows(self) -> int:
        """Returns the number of query rows that share one KV head: the queries times the heads of a GQA group."""
        return self.problem.queries * self.problem.heads // self.problem.kv_heads

    @property
    def m_tiles(self) -> int:
        """Returns a workgroup's tiles of 16 query rows. If there are fewer tiles than waves, the waves share them."""
        return next((m_tiles for m_tiles in (1, 2) if self.rows <= m_tiles * _M_TILE_ROWS), _WAVES)

    @property
    def config(self) -> Mapping[str, Any]:
        config = {"kernel": "flash", "rows": self.m_tiles * _M_TILE_ROWS}
        config["probabilities"] = "registers" if self.m_tiles == _WAVES else "lds"
        return config | ({"rounded_by": "xla"} if self.problem.options.is_fp8 else {})

    def run(self, backend: GpuBackend) -> AttentionOutput:
        p, d = self.problem, Declarations(self.problem)
        mainloop = _mainloop_fp8(p, d) if p.options.is_fp8 else _mainloop_16bit(p, d)
        size, tile_waves = 1 if p.options.is_fp8 else 2, _WAVES // self.m_tiles
        probabilities = (
            f"RegisterProbabilities<{size}>" if tile_waves == 1 else f"LdsProbabilities<{size}, {tile_waves}>"
        )
        kernel = Kernel(
            "jbs_flash_gfx950_fp8" if p.options.is_fp8 else "jbs_flash_gfx950",
            ["gfx950/attention/flash.cuh"],
            f"flash<F, {_WAVES}, {probabilities}>({d.problem()}, {mainloop}, {d.results()});",
            p.batch * p.kv_heads * ceil_div(self.rows, self.m_tiles * _M_TILE_ROWS),
            _WAVES * WAVE_THREADS,
            d.parameters,
            f"using namespace gfx950;\n{d.features}",
        )
        return p.output(*backend.launch(kernel))


def _mainloop_16bit(problem: Problem, d: Declarations) -> str:
    query, key, value = map(d.reader, problem.operands[:3])
    types = f"{problem.mma_dtype.name}, {query.type}, {key.type}, {value.type}"
    return f"Mainloop16Bit<F, {types}>{{{query}, {key}, {value}}}"


def _mainloop_fp8(problem: Problem, d: Declarations) -> str:
    """Quantizes the operands in XLA, arranges them in tiles, and returns the mainloop that reads those."""
    view, unquantized = KVView.of(problem.operands, problem.options), dataclasses.replace(problem.options, is_fp8=False)
    query, key, value = attend.float_operands(problem.operands, unquantized, view)
    q = fp8.quantize_qkv(query, pad_to(key, problem.head_size), pad_to(value, problem.head_size), view.lengths)

    def by_head(x: jax.Array) -> jax.Array:
        return pad_to(x.swapaxes(1, 2), round_up(problem.keys, TILE_KEYS), x.shape[-1])

    def by_tile(scale: jax.Array) -> jax.Array:
        return scale[:, ::TILE_KEYS, :, 0].mT

    values = split_last(by_head(q.value_codes).mT, TILE_KEYS).swapaxes(-2, -3)
    queries = q.query.astype(jnp.int8), q.query_scale, q.shift
    members = (*queries, by_head(q.key.astype(jnp.int8)), by_tile(q.key_scale), values, by_tile(q.value_scale))
    operands = ", ".join(map(d.parameters.operand, members))
    return f"MainloopFp8<F>{{{operands}, {d.parameters.integer(values.shape[2])}}}"
