"""Writes the few lines of CUDA C++ that pick a matmul's kernels from cc/kernels/sm100."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.array.bit_layouts import TILE_N
from jax_blockscale.array.packed import Packed, pad_to
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm100.matmul import operands
from jax_blockscale.backends.cuda.sm100.matmul.config import EPILOGUE_TILE, LANES, Config, OperandFormats
from jax_blockscale.backends.cuda.sm100.matmul.operands import Operand
from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul import codegen
from jax_blockscale.backends.gpu.matmul.config import WARPGROUP_THREADS
from jax_blockscale.backends.gpu.matmul.epilogue import Plan, quantizing_bytes
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.fusion import functor

_HEADERS = [*codegen.EPILOGUE_HEADERS, "sm100/matmul/kernel.cuh"]
_TILER_THREADS = 128
_EPILOGUE_THREADS = EPILOGUE_TILE.consumers * WARPGROUP_THREADS
_WORK_WORDS = 10  # the size of the C++ struct `Work`, in 32-bit words
# A raster group has this many bytes of activations, which are expected to stay in L2 while weights stream past.
_RASTER_GROUP_BYTES = 16 << 20


def kernels(problem: MatmulProblem, plan: Plan[Config], gpu: Gpu, x: Packed, arrays: MatmulArrays) -> list[Kernel]:
    """Returns the kernels that tile the scales, that multiply, and, where K is split, that add the partials.

    The problem's sizes are their parameters, and do not reach the source.
    """
    both = operands.of_matmul(problem, plan.config, arrays.weight, x)
    tiler = _Declarations(problem, plan, both, arrays).tiler()
    matmul = _Declarations(problem, plan, both, arrays).matmul(gpu, tiler)
    if plan.config.split_k == 1:
        return [tiler, matmul]
    return [tiler, matmul, _Declarations(problem, plan, both, arrays).reduce_splits(matmul)]


class _Declarations:
    """`_Declarations` builds one kernel and its parameters. Its private methods return C++."""

    def __init__(
        self, problem: MatmulProblem, plan: Plan[Config], both: Sequence[Operand], arrays: MatmulArrays
    ) -> None:
        self._problem, self._plan, self._config, self._formats = problem, plan, plan.config, OperandFormats.of(problem)
        self._weights, self._activations = self._operands = both
        self._tiles = math.prod(plan.config.output_tiles(problem))
        self._arrays, self._parameters = arrays, Parameters()

    def tiler(self) -> Kernel:
        """Returns the kernel that repacks both operands' scales into tiles, and lists a ragged matmul's M blocks."""
        p, parameters = self._problem, self._parameters
        weight_spans, x_spans = (operand.row_blocks * operand.spans for operand in self._operands)
        work_list = jax.ShapeDtypeStruct((self._activations.row_blocks, _WORK_WORDS), jnp.int32)
        arguments = (
            *map(self._scale_tiler, self._operands),
            str(self._m_scheduler()) if p.is_m_grouped else "DenseScheduler<C>{}",
            self._sizes(),
            parameters.integer(weight_spans, "u32"),
            f"(Work*){parameters.result(work_list)}" if p.is_m_grouped else "nullptr",
        )
        return Kernel(
            "jbs_tile_scales",
            ["sm100/matmul/scales.cuh"],
            f"tile_scales<C>({', '.join(arguments)});",
            blocks=weight_spans + x_spans,
            threads=_TILER_THREADS,
            parameters=parameters,
            preamble=self._preamble,
            max_carveout=True,
        )

    def matmul(self, gpu: Gpu, tiler: Kernel) -> Kernel:
        """Returns the persistent kernel that multiplies, which reads the results of `tiler`."""
        p, c, parameters = self._problem, self._config, self._parameters
        from_tiler = iter([parameters.operand(result) for result in tiler.results])
        tiled = [[next(from_tiler) for _ in operand.tiles] for operand in self._operands]
        precomputed = cpp.Object("PrecomputedScheduler", f"(const Work*){next(from_tiler)}") if p.is_m_grouped else None
        tma_operands = (
            self._tma_operand(operand, *names) for operand, names in zip(self._operands, tiled, strict=True)
        )
        loader = f"{{{', '.join(tma_operands)}, {parameters.integer(self._activations.row_blocks, 'u32')}}}"
        scheduler = self._scheduler(precomputed or self._m_scheduler())
        epilogue = (
            self._fused_epilogue() if c.split_k == 1 else self._split_k_epilogue(parameters.result(self._partials_type))
        )
        columns = c.columns(self._formats)
        return Kernel(
            f"jbs_{p.kind}_sm100_{p.x_type}_{p.format}_{c.block_m}x{c.block_n}",
            _HEADERS,
            f"Matmul<C, {self._plan.shared_bytes}>::run({scheduler}, {loader}, {epilogue});",
            blocks=min(self._tiles * c.split_k, gpu.multiprocessors // c.blocks) * c.blocks,
            threads=_EPILOGUE_THREADS + 2 * 32,
            parameters=parameters,
            preamble=f"{self._epilogue_preamble}\nstatic_assert(TensorMemory<C>::kColumns == {columns});",
            resident_blocks=1,
            shared_bytes=self._plan.shared_bytes,
            cluster_blocks=c.blocks,
        )

    def reduce_splits(self, matmul: Kernel) -> Kernel:
        """Returns the kernel that adds the split-K partials of `matmul` and runs the epilogue."""
        c, parameters = self._config, self._parameters
        shared_bytes = quantizing_bytes(EPILOGUE_TILE, [output for _, output in self._plan.writers])
        partials = self._split_k_epilogue(parameters.operand(matmul.results[0]))
        arguments = f"{self._scheduler(self._m_scheduler())}, {partials}, {self._fused_epilogue()}"
        body = f"Matmul<C, {shared_bytes}>::reduce_splits({arguments});"
        blocks, preamble = self._tiles * c.blocks * c.block_m // EPILOGUE_TILE.block_m, self._epilogue_preamble
        return Kernel("jbs_join", _HEADERS, body, blocks, _EPILOGUE_THREADS, parameters, preamble, 1, shared_bytes)

    @property
    def _preamble(self) -> str:
        c, formats = self._config, self._formats
        w, x = (cpp.encoding(spec.element) for spec in (formats.w_spec, formats.x_spec))
        elements = cpp.designated(weights=w, activations=x, block=formats.block)
        return f"""using namespace sm100;
constexpr Config C{{{cpp.from_fields(c, codegen.TILING_FIELDS)}, {c.accumulators}, {elements}}};
static_assert(sizeof(Work) == {4 * _WORK_WORDS});"""

    @property
    def _epilogue_preamble(self) -> str:
        return f"""{self._preamble}
{functor.source(self._problem.epilogue.program)}
static_assert(kEpilogueTile.block_m == {EPILOGUE_TILE.block_m} && kEpilogueWarps * 32 == {_EPILOGUE_THREADS});"""

    @property
    def _partials_type(self) -> jax.ShapeDtypeStruct:
        """Returns the type of the split-K workspace: [subtiles of a job, jobs, accumulators of a subtile]."""
        c = self._config
        shape = (c.block_m // EPILOGUE_TILE.block_m, self._tiles * c.blocks * c.split_k, EPILOGUE_TILE.block_m * LANES)
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def _scale_tiler(self, operand: Operand) -> str:
        parameters = self._parameters
        scales = parameters.operand(operand.packed.scales, (operand.matrices, operand.rows, operand.blocks))
        tiles, *signs = (parameters.result(leaf) for leaf in operand.tiles)
        shape = parameters.struct(
            "PackedShape", rows=operand.rows, blocks=operand.blocks, row_bytes=operand.row_bytes, spans=operand.spans
        )
        codes = [parameters.operand(operand.codes)] if signs else []
        return f"{{{', '.join((scales, f'(ScaleTile*){tiles}', shape, *codes, *signs))}}}"

    def _tma_operand(self, operand: Operand, tiles: str, signed_codes: str = "", has_signs: str = "") -> str:
        """Returns the initialiser of a `TmaOperand`. The strings name the buffers that the tiler wrote."""

        def mapped(buffer: str) -> str:
            return f"&{self._parameters.tensor_map(operand.tensor_map(buffer))}"

        codes = mapped(self._parameters.operand(operand.codes, operand.codes_type.shape))
        signs = f", {mapped(signed_codes)}, {has_signs}" if signed_codes else ""
        return f"{{{codes}, (const ScaleTile*){tiles}, {self._parameters.integer(operand.spans)}{signs}}}"

    def _m_scheduler(self) -> cpp.Object:
        return codegen.declare_scheduler(self._parameters, self._problem, self._arrays.groups, "DenseScheduler")

    def _sizes(self) -> str:
        p = self._problem
        x_row_bytes = max(self._activations.row_bytes * p.mean_k_tiles // p.k_tiles, 1)
        return codegen.declare_sizes(self._parameters, p, self._config.block_m, _RASTER_GROUP_BYTES // x_row_bytes)

    def _scheduler(self, m_scheduler: cpp.Object) -> str:
        p, c = self._problem, self._config
        counts = self._parameters.struct("JobCounts", m_blocks=p.batch * c.m_blocks(p), splits=c.split_k)
        return f"Scheduler<C, {m_scheduler.type}>{{{m_scheduler}, {self._sizes()}, {counts}}}"

    def _split_k_epilogue(self, buffer: str) -> str:
        jobs = self._parameters.integer(self._partials_type.shape[1], "u32")
        return f"SplitKEpilogue<C>{{(SplitKEpilogue<C>::Partial*){buffer}, {jobs}}}"

    def _fused_epilogue(self) -> str:
        p, parameters, w_scales = self._problem, self._parameters, self._weights.packed.tensor_scale
        x_scales = parameters.operand(self._activations.packed.tensor_scale, (self._activations.matrices, p.m))
        row_scales = parameters.operand(None if w_scales is None else pad_to(w_scales, p.n_tiles * TILE_N))
        bias = parameters.operand(self._arrays.bias, (p.matrices, p.n))
        readers, writers = codegen.EpilogueDeclarations(
            parameters, self._arrays.operands, tiling="kEpilogueTile"
        ).declare(self._plan)
        epilogue = (
            f"Epilogue<kEpilogueTile, Mainloop<C>, {codegen.bias_type(p)}, Functor, {readers.type}, {writers.type}>"
        )
        return f"FusedEpilogue<C, {epilogue}>{{{{{row_scales}, {bias}, {readers}, {writers}}}, {x_scales}}}"
