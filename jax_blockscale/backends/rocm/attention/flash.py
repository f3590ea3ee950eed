"""Plans and writes the flash attention kernel of cc/kernels/gfx950/attention."""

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
from jax_blockscale.problems.attention import Attended, Call, Options, View
from jax_blockscale.reference.attention import attend as reference
from jax_blockscale.reference.attention import fp8 as eight_bit
from jax_blockscale.reference.attention.fp8 import TILE_KEYS
from jax_blockscale.reference.attention.outliers import redoing_spoiled

_WAVES, _SLAB_ROWS = 4, 16


@dataclasses.dataclass(frozen=True)
class Attention:
    backend: GpuBackend
    call: Call
    options: Options

    @property
    def config(self) -> Mapping[str, Any]:
        return _Flash(Problem.of(self.call, self.options)).config

    def __call__(self) -> Attended:
        return redoing_spoiled(
            lambda call, options: _Flash(Problem.of(call, options)).run(self.backend), self.call, self.options
        )


def unsupported_reason(call: Call, options: Options) -> str | None:
    """Returns why there is no kernel for this call, if there is none."""
    if terms(call, options) == 3 and call.query.shape[-1] > 128:
        return 'at precision="highest", the keys and values of heads larger than 128 do not fit in LDS'
    return shared_unsupported_reason(call, options)


@dataclasses.dataclass(frozen=True)
class _Flash:
    problem: Problem

    @property
    def rows(self) -> int:
        """The heads of all queries that have the same keys."""
        return self.problem.queries * self.problem.heads // self.problem.kv_heads

    @property
    def slabs(self) -> int:
        """Of a block. Where there are rows for fewer than it has waves, those share them."""
        return next((slabs for slabs in (1, 2) if self.rows <= slabs * _SLAB_ROWS), _WAVES)

    @property
    def config(self) -> Mapping[str, Any]:
        config = {"kernel": "flash", "rows": self.slabs * _SLAB_ROWS}
        config["probabilities"] = "registers" if self.slabs == _WAVES else "lds"
        return config | ({"rounded_by": "xla"} if self.problem.options.is_fp8 else {})

    def run(self, backend: GpuBackend) -> Attended:
        p, d = self.problem, Declarations(self.problem)
        products = _eight_bit_products(p, d) if p.options.is_fp8 else _wide_products(p, d)
        size, parts = 1 if p.options.is_fp8 else 2, _WAVES // self.slabs
        probabilities = f"RegisterProbabilities<{size}>" if parts == 1 else f"LdsProbabilities<{size}, {parts}>"
        kernel = Kernel(
            "jbs_flash_gfx950_fp8" if p.options.is_fp8 else "jbs_flash_gfx950",
            ["gfx950/attention/flash.cuh"],
            f"flash<F, {_WAVES}, {probabilities}>({d.problem()}, {products}, {d.results()});",
            p.batch * p.kv_heads * ceil_div(self.rows, self.slabs * _SLAB_ROWS),
            _WAVES * WAVE_THREADS,
            d.parameters,
            f"using namespace gfx950;\n{d.features}",
        )
        return p.attended(*backend.launch(kernel))


def _wide_products(problem: Problem, d: Declarations) -> str:
    query, key, value = (d.rows(rows) for rows in (problem.call.query, problem.call.key, problem.call.value))
    types = f"{problem.mma_dtype.name}, {query.type}, {key.type}, {value.type}"
    return f"WideProducts<F, {types}>{{{query}, {key}, {value}}}"


def _eight_bit_products(problem: Problem, d: Declarations) -> str:
    view, unrounded = View.of(problem.call, problem.options), dataclasses.replace(problem.options, is_fp8=False)
    query, key, value = reference.operands(problem.call, unrounded, view)
    r = eight_bit.rounded(query, pad_to(key, problem.head_size), pad_to(value, problem.head_size), view.lengths)

    def by_head(x: jax.Array) -> jax.Array:
        return pad_to(x.swapaxes(1, 2), round_up(problem.keys, TILE_KEYS), x.shape[-1])

    def by_tile(scale: jax.Array) -> jax.Array:
        return scale[:, ::TILE_KEYS, :, 0].mT

    values = split_last(by_head(r.value_codes).mT, TILE_KEYS).swapaxes(-2, -3)
    queries = r.query.astype(jnp.int8), r.query_scale, r.shift
    members = (*queries, by_head(r.key.astype(jnp.int8)), by_tile(r.key_scale), values, by_tile(r.value_scale))
    operands = ", ".join(map(d.parameters.operand, members))
    return f"EightBitProducts<F>{{{operands}, {d.parameters.integer(values.shape[2])}}}"
