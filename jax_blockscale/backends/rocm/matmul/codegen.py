"""This module writes the few lines of C++ that pick a matmul kernel's parts from cc/kernels/gfx950/matmul."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu import cpp
from jax_blockscale.backends.gpu.epilogue import operands
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters
from jax_blockscale.backends.gpu.matmul.codegen import EPILOGUE_HEADERS
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem
from jax_blockscale.backends.rocm.matmul.config import Config
from jax_blockscale.backends.rocm.matmul.operands import BLOCK_K, Matrices, OperandFormats
from jax_blockscale.fusion import functor
from jax_blockscale.problems.groups import Segments, group_bounds

_HEADERS = [*EPILOGUE_HEADERS, "gfx950/matmul/kernels.cuh"]
_TILING_FIELDS = [field.name for field in dataclasses.fields(Config) if field.name != "split_k"]
_RUN_LENGTH = 8  # adjacent columns that a thread takes through the epilogue at one time


def kernels(problem: MatmulProblem, config: Config, matrices: Matrices, arrays: MatmulArrays) -> list[Kernel]:
    """Returns the matmul kernel, and where K is split, the kernel that adds the partials.

    The problem's sizes are their parameters, and do not reach the source.
    """
    first = _Declarations(problem, config, matrices, arrays)
    schedule, mainloop = first.schedule(), first.mainloop()
    if config.split_k == 1:
        return [first.matmul(schedule, mainloop, first.epilogue())]

    shape = (config.split_k * problem.batch * problem.m, round_up(problem.n, _RUN_LENGTH))
    workspace = first.parameters.result(jax.ShapeDtypeStruct(shape, jnp.float32))
    matmul = first.matmul(schedule, mainloop, f"Workspace<float>{{{workspace}}}")

    second = _Declarations(problem, config, matrices, arrays)
    partials = f"Workspace<const float>{{{second.parameters.operand(matmul.results[0])}}}"
    return [matmul, second.reduce(second.schedule(), partials, second.epilogue())]


class _Declarations:
    """`_Declarations` builds one kernel's parameters. `matmul` and `reduce` return the kernel, and the others C++."""

    def __init__(self, problem: MatmulProblem, config: Config, matrices: Matrices, arrays: MatmulArrays) -> None:
        self._problem, self._config, self._matrices, self._arrays = problem, config, matrices, arrays
        self.parameters, self._functor = Parameters(), ""

    def schedule(self) -> str:
        p, scheduler = self._problem, self._scheduler()
        m_tiles, n_tiles, _ = self._config.tiles(p)
        sizes = self.parameters.struct(
            "ProblemShape",
            batch=p.batch,
            m=p.m,
            n=p.n,
            k_tiles=ceil_div(p.k, BLOCK_K),
            m_tiles=m_tiles,
            n_tiles=n_tiles,
            splits=self._config.split_k,
            x_is_batched=p.x_is_batched,
        )
        return f"{scheduler}, {sizes}"

    def mainloop(self) -> str:
        members = (
            f"{{{self.parameters.operand(x)}, {self.parameters.integer(x.shape[-1] * x.dtype.itemsize)}}}"
            for x in self._matrices.loaded
        )
        return f"{OperandFormats.of(self._problem).mainloop}{{{', '.join(members)}}}"

    def epilogue(self) -> str:
        problem = self._problem.epilogue
        by_column = ", ".join(map(self.parameters.operand, (self._matrices.row_scales, self._arrays.bias)))
        declare = operands.Declarations(self.parameters, self._arrays.operands, _RUN_LENGTH)
        self._functor = functor.source(problem.program)
        inputs = ", ".join(str(declare.input(input)) for input in operands.inputs(problem))
        outputs = ", ".join(str(declare.output(output)) for output in operands.outputs(problem))
        return f"epilogue<Functor>({by_column}, Tuple{{{inputs}}}, Tuple{{{outputs}}})"

    def matmul(self, *arguments: str) -> Kernel:
        p, c, formats = self._problem, self._config, OperandFormats.of(self._problem)
        body = f"""static_assert(sizeof({formats.mainloop}::Stage) == {c.stage_bytes(formats)});
  matmul<C>({", ".join(arguments)});"""
        return self._kernel(f"jbs_{p.kind}_gfx950_{p.format}_{c.block_m}x{c.block_n}", c.split_k, body)

    def reduce(self, *arguments: str) -> Kernel:
        return self._kernel("jbs_reduce", 1, f"reduce<C>({', '.join(arguments)});")

    def _kernel(self, name: str, blocks_for_tile: int, body: str) -> Kernel:
        c = self._config
        preamble = f"""using namespace gfx950;
{self._functor}
constexpr Tiling C{cpp.from_fields(c, _TILING_FIELDS)};
static_assert(C.threads() == {c.threads} && kBlockK == {BLOCK_K} && kRunLength == {_RUN_LENGTH});"""
        blocks = math.prod(c.tiles(self._problem)) * blocks_for_tile
        return Kernel(name, _HEADERS, body, blocks, c.threads, self.parameters, preamble)

    def _scheduler(self) -> str:
        p, parameters, groups = self._problem, self.parameters, self._arrays.groups
        if groups is None:
            return "DenseScheduler{}"
        if isinstance(groups, Segments):
            return f"SegmentedScheduler{{{parameters.operand(groups.spans(p.k))}}}"
        experts = p.group_counts.experts
        row_bounds = parameters.operand(group_bounds(groups.sizes, groups.offsets, experts, p.m))
        return f"RaggedScheduler{{{row_bounds}, {parameters.operand(groups.stacks)}, {parameters.integer(experts)}}}"
