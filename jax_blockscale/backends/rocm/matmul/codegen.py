"""Writes the few lines of C++ that pick a kernel's parts from cc/kernels/gfx950/matmul."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.backends.gpu.attention.codegen import Stage
from jax_blockscale.backends.gpu.epilogue import operands as arrays
from jax_blockscale.backends.gpu.launch import Kernel, Parameters
from jax_blockscale.backends.gpu.sizes import ceil_div, round_up
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.backends.rocm.matmul.config import Config
from jax_blockscale.backends.rocm.matmul.operands import STEP_DEPTH, Pair
from jax_blockscale.fusion import functor
from jax_blockscale.problems import groups as grouping
from jax_blockscale.problems.groups import Groups, Segments

_HEADERS = ["common/epilogue/operations.cuh", "common/epilogue/quantizer.cuh", "gfx950/matmul/kernels.cuh"]
_RUN_CHANNELS = 8


class Source:
    """One kernel's parameters, and the arrays to pass for them. Sizes are parameters, and do not reach the source."""

    def __init__(self, problem: MatmulProblem, config: Config) -> None:
        self._problem, self._config = problem, config
        self._parameters, self._arrays, self._functor = Parameters(), list[jax.Array](), ""

    def schedule(self, groups: Groups | Segments | None) -> str:
        p, c = self._problem, self._config
        sizes = (*p.out_shape, ceil_div(p.depth, STEP_DEPTH), *c.tiles(p)[:2], c.split_k, p.x_is_batched)
        return f"{self._scheduler(groups)}, {self._parameters.scalars('Product', sizes)}"

    def mainloop(self, matrices: Sequence[jax.Array]) -> str:
        row_bytes = (self._parameters.scalars("int", [x.shape[-1] * x.dtype.itemsize]) for x in matrices)
        members = (f"{{{self._array(x)}, {size}}}" for x, size in zip(matrices, row_bytes, strict=True))
        return f"{Pair.of(self._problem).mainloop}{{{', '.join(members)}}}"

    def workspace(self, is_written: bool) -> str:
        p = self._problem
        shape = (self._config.split_k * p.batch * p.tokens, round_up(p.channels, _RUN_CHANNELS))
        sums = jax.ShapeDtypeStruct(shape, jnp.float32)
        if is_written:
            return f"Workspace<float>{{{self._parameters.result(sums)}}}"
        return f"Workspace<const float>{{{self._parameters.operand(sums)}}}"

    def epilogue(self, row_scales: jax.Array | None, bias: jax.Array | None, operands: Sequence[jax.Array]) -> str:
        problem, by_channel = self._problem.epilogue, f"{self._array(row_scales)}, {self._array(bias)}"
        declare = arrays.Declarations(self._parameters, problem, _RUN_CHANNELS)
        self._arrays += operands
        self._functor = functor.source(problem.program)
        inputs = ", ".join(str(declare.input(input)) for input in arrays.inputs(problem))
        outputs = ", ".join(str(declare.output(output)) for output in arrays.outputs(problem))
        return f"epilogue<Functor>({by_channel}, Tuple{{{inputs}}}, Tuple{{{outputs}}})"

    def matmul(self, *arguments: str) -> Stage:
        p, c, pair = self._problem, self._config, Pair.of(self._problem)
        body = f"""static_assert(sizeof({pair.mainloop}::Stage) == {c.stage_bytes(pair)});
  matmul<C>({", ".join(arguments)});"""
        return self._stage(f"jbs_{p.kind}_gfx950_{p.format}_{c.tokens}x{c.channels}", c.split_k, body)

    def reduce(self, *arguments: str) -> Stage:
        return self._stage("jbs_reduce", 1, f"reduce<C>({', '.join(arguments)});")

    def _stage(self, name: str, blocks_for_tile: int, body: str) -> Stage:
        c = self._config
        preamble = f"""using namespace gfx950;
{self._functor}
constexpr Tiling C{{{c.tokens}, {c.channels}, {c.wave_tokens}, {c.wave_channels}, {c.mma}, {c.stages}}};
static_assert(C.threads() == {c.threads} && kStepDepth == {STEP_DEPTH} && kRunChannels == {_RUN_CHANNELS});"""
        blocks = math.prod(c.tiles(self._problem)) * blocks_for_tile
        return Stage(Kernel(name, _HEADERS, body, blocks, c.threads, self._parameters, preamble), self._arrays)

    def _scheduler(self, groups: Groups | Segments | None) -> str:
        p = self._problem
        if groups is None:
            return "DenseScheduler{}"
        if isinstance(groups, Segments):
            return f"SegmentedScheduler{{{self._array(groups.spans(p.depth))}}}"
        bounds = grouping.bounds(groups.sizes, groups.offsets, p.group_counts.experts, p.tokens)
        experts = self._parameters.scalars("int", [p.group_counts.experts])
        return f"RaggedScheduler{{{self._array(bounds)}, {self._array(groups.stacks)}, {experts}}}"

    def _array(self, array: jax.Array | None) -> str:
        if array is None:
            return "nullptr"
        self._arrays.append(array)
        return self._parameters.operand(array)
