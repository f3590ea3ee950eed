"""Writes the few lines of CUDA C++ that pick a product's kernels from cc/kernels/sm100.

Kernels take their operands in the order in which they are declared here.
"""

import math

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_ROWS
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm100.matmul import operands
from jax_blockscale.backends.cuda.sm100.matmul.config import LANES, SLICE, Config, Formats
from jax_blockscale.backends.cuda.sm100.matmul.operands import Operand
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.epilogue.operands import Object
from jax_blockscale.backends.gpu.launch import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul import codegen as source
from jax_blockscale.backends.gpu.matmul.config import WARPGROUP_THREADS
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, quantizing_bytes
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.fusion import functor

_HEADERS = ["common/epilogue/operations.cuh", "common/epilogue/quantizer.cuh", "sm100/matmul/kernel.cuh"]
_TILER_THREADS = 128
_EPILOGUE_THREADS = SLICE.consumers * WARPGROUP_THREADS
_WORK_WORDS = 10  # in a `Work`
# Activations that are expected to stay in L2 while weights stream past.
_BAND_BYTES = 16 << 20


def kernels(problem: MatmulProblem, plan: Plan[Config], gpu: Gpu) -> list[Kernel]:
    """One tiles the scales, one multiplies, and where K is split, one adds up. Sizes are their parameters."""
    stages = [_Declarations(problem, plan).tiler(), _Declarations(problem, plan).product(gpu)]
    return stages if plan.config.split_k == 1 else [*stages, _Declarations(problem, plan).join()]


class _Declarations:
    """One kernel's parameters. Each private method returns C++."""

    def __init__(self, problem: MatmulProblem, plan: Plan[Config]) -> None:
        self._problem, self._plan, self._config, self._formats = problem, plan, plan.config, Formats.of(problem)
        self._weights, self._tokens = self._operands = operands.of_product(problem, plan.config)
        self._tiles = math.prod(plan.config.output_tiles(problem))
        self._parameters = Parameters()

    def tiler(self) -> Kernel:
        p, parameters = self._problem, self._parameters
        weight_spans, token_spans = (operand.row_blocks * operand.spans for operand in self._operands)
        arguments = (
            *map(self._scale_tiler, self._operands),
            str(self._finder()) if p.is_m_grouped else "DenseScheduler<C>{}",
            self._sizes(),
            parameters.scalars("u32", [weight_spans]),
            f"(Work*){parameters.result(self._list_type)}" if p.is_m_grouped else "nullptr",
        )
        body, blocks = f"tile_scales<C>({', '.join(arguments)});", weight_spans + token_spans
        return Kernel(
            "jbs_tile_scales", ["sm100/matmul/scales.cuh"], body, blocks, _TILER_THREADS, parameters, self._preamble
        )

    def product(self, gpu: Gpu) -> Kernel:
        p, c, parameters = self._problem, self._config, self._parameters
        tiled = [[parameters.operand(leaf) for leaf in operand.tiles] for operand in self._operands]
        listed = (
            Object("ListedBlocks", f"(const Work*){parameters.operand(self._list_type)}") if p.is_m_grouped else None
        )
        sources = (self._source(operand, *names) for operand, names in zip(self._operands, tiled, strict=True))
        loader = f"{{{', '.join(sources)}, {parameters.scalars('u32', [self._tokens.row_blocks])}}}"
        scheduler = self._scheduler(listed or self._finder())
        ending = self._results() if c.split_k == 1 else self._partials(parameters.result(self._partials_type))
        columns = c.columns(self._formats)
        return Kernel(
            f"jbs_{p.kind}_sm100_{p.x_type}_{p.format}_{c.tokens}x{c.channels}",
            _HEADERS,
            f"Matmul<C, {self._plan.shared_bytes}>::run({scheduler}, {loader}, {ending});",
            blocks=min(self._tiles * c.split_k, gpu.multiprocessors // c.blocks) * c.blocks,
            threads=_EPILOGUE_THREADS + 2 * 32,
            parameters=parameters,
            preamble=f"{self._epilogue_preamble}\nstatic_assert(TensorMemory<C>::kColumns == {columns});",
            resident_blocks=1,
            shared_bytes=self._plan.shared_bytes,
            cluster_blocks=c.blocks,
        )

    def join(self) -> Kernel:
        c, parameters = self._config, self._parameters
        shared_bytes = quantizing_bytes(SLICE, [output for _, output in self._plan.writers])
        partials = self._partials(parameters.operand(self._partials_type))
        body = f"Matmul<C, {shared_bytes}>::join({self._scheduler(self._finder())}, {partials}, {self._results()});"
        blocks, preamble = self._tiles * c.blocks * c.tokens // SLICE.tokens, self._epilogue_preamble
        return Kernel("jbs_join", _HEADERS, body, blocks, _EPILOGUE_THREADS, parameters, preamble, 1, shared_bytes)

    @property
    def _preamble(self) -> str:
        c, formats = self._config, self._formats
        elements = ", ".join(arrays.encoding(spec.element) for spec in (formats.weights, formats.tokens))
        return f"""using namespace sm100;
constexpr Config C{{{source.designated(c, source.TILING_FIELDS)}, {c.accumulators}, {{{elements}, {formats.block}}}}};
static_assert(sizeof(Work) == {4 * _WORK_WORDS});"""

    @property
    def _epilogue_preamble(self) -> str:
        return f"""{self._preamble}
{functor.source(self._problem.epilogue.program)}
static_assert(kSlice.tokens == {SLICE.tokens} && kEpilogueWarps * 32 == {_EPILOGUE_THREADS});"""

    @property
    def _list_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._tokens.row_blocks, _WORK_WORDS), jnp.int32)

    @property
    def _partials_type(self) -> jax.ShapeDtypeStruct:
        c = self._config
        shape = (c.tokens // SLICE.tokens, self._tiles * c.blocks * c.split_k, SLICE.tokens * LANES)
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def _scale_tiler(self, operand: Operand) -> str:
        parameters = self._parameters
        scales = parameters.operand(operand.scales_type)
        tiles, *signs = (parameters.result(leaf) for leaf in operand.tiles)
        shape = parameters.scalars("PackedShape", (operand.rows, operand.blocks, operand.row_bytes, operand.spans))
        codes = [parameters.operand(operand.codes_type)] if signs else []
        return f"{{{', '.join((scales, f'(ScaleTile*){tiles}', shape, *codes, *signs))}}}"

    def _source(self, operand: Operand, tiles: str, signed_codes: str = "", has_signs: str = "") -> str:
        def mapped(buffer: str) -> str:
            return f"&{self._parameters.tensor_map(operand.tensor_map(buffer))}"

        codes = mapped(self._parameters.operand(operand.codes_type))
        signs = f", {mapped(signed_codes)}, {has_signs}" if signed_codes else ""
        return f"{{{codes}, (const ScaleTile*){tiles}, {self._parameters.scalars('int', [operand.spans])}{signs}}}"

    def _finder(self) -> Object:
        return source.declare_scheduler(self._parameters, self._problem, "DenseScheduler")

    def _sizes(self) -> str:
        p = self._problem
        token_bytes = max(self._tokens.row_bytes * p.mean_k_tiles // p.k_tiles, 1)
        return source.declare_sizes(self._parameters, p, self._config.tokens, _BAND_BYTES // token_bytes)

    def _scheduler(self, finder: Object) -> str:
        p, c = self._problem, self._config
        counts = self._parameters.scalars("JobCounts", (p.batch * c.token_blocks(p), c.split_k))
        return f"Scheduler<C, {finder.type}>{{{finder}, {self._sizes()}, {counts}}}"

    def _partials(self, buffer: str) -> str:
        jobs = self._parameters.scalars("u32", [self._partials_type.shape[1]])
        return f"Partials<C>{{(Partials<C>::Partial*){buffer}, {jobs}}}"

    def _results(self) -> str:
        p = self._problem
        token_scales = row_scales = "nullptr"
        if self._formats.is_nvfp4:
            token_scales = self._operand(jnp.float32, self._tokens.matrices, p.tokens)
            row_scales = self._operand(jnp.float32, p.matrices, p.channel_tiles * TILE_ROWS)
        bias = "nullptr" if p.bias_dtype is None else self._operand(p.bias_dtype, p.matrices, p.channels)
        parts = source.Parts(self._parameters, p, tiling="kSlice")
        readers = source.as_tuple([parts.reader(*each) for each in self._plan.readers])
        writers = source.as_tuple([parts.writer(*each) for each in self._plan.writers])
        epilogue = f"Epilogue<kSlice, Mainloop<C>, {source.bias_type(p)}, Functor, {readers.type}, {writers.type}>"
        return f"Results<C, {epilogue}>{{{{{row_scales}, {bias}, {readers}, {writers}}}, {token_scales}}}"

    def _operand(self, dtype: jax.typing.DTypeLike, *shape: int) -> str:
        return self._parameters.operand(jax.ShapeDtypeStruct(shape, dtype))
