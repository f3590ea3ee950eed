"""The Hopper back end: plans a launch for the kernel that the cost model picks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array import tiling
from jax_blockscale.array.layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.attention import problem as attention_problem
from jax_blockscale.backends.cuda.device import Gpu, local_gpu
from jax_blockscale.backends.cuda.launch import MAX_SIZE, Kernel, Launch, chain
from jax_blockscale.backends.cuda.portable import Portable
from jax_blockscale.backends.cuda.sm90 import cost, epilogue, expansion, source
from jax_blockscale.backends.cuda.sm90.attention import Attention
from jax_blockscale.backends.cuda.sm90.config import MAX_SPLIT_K
from jax_blockscale.backends.cuda.sm90.mainloop import FP8_PAIRS, Mainloop, Scaling
from jax_blockscale.backends.cuda.sm90.operands import as_bfloat16, as_e4m3
from jax_blockscale.backends.interface import MatmulOptions, MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.reference.attention.call import Call, Options
from jax_blockscale.reference.groups import Groups
from jax_blockscale.reference.matmul import Segments

# What to plan for when compiling without the hardware.
NOMINAL_GPU = Gpu("H100 SXM", (9, 0), multiprocessors=132, shared_bytes=227 * 1024)
# From this many activations, a prologue gains more from its L1 than the product does from starting beside it.
_LONG_PROLOGUE = 1 << 24


class Sm90(Portable):
    name = "sm90"
    platform = "cuda"

    def unavailable(self, assume_hardware: bool) -> str | None:
        gpu = local_gpu()
        if not assume_hardware and gpu is not None and gpu.capability != NOMINAL_GPU.capability:
            return f"{gpu.name} is not a Hopper GPU"
        if not assume_hardware and not native.HAS_CUDA_LAUNCHER:
            return "this build has no CUDA launcher"
        return compiler.unavailable()

    def check(self, options: MatmulOptions) -> None:
        if (options.split_k or 1) > MAX_SPLIT_K:
            raise ValueError(f"split_k={options.split_k} is more than the {MAX_SPLIT_K} that the sm90 kernel takes")

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        return Layout.FP8 if x_format is not None and self.takes_quantized(x_format, format) else Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return format in FP8_PAIRS.get(x_format, ())

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        plan = _plan(expansion.after_expansion(problem), planning_gpu())
        return None if plan else "the tile that suits this product cannot hold the quantized blocks"

    def matmul(self, problem: MatmulProblem) -> "_Matmul":
        product = expansion.after_expansion(problem)
        plan = _plan(product, planning_gpu())
        assert plan is not None
        return _Matmul(problem.format, product, plan)

    def attention_refusal(self, call: Call, options: Options) -> str | None:
        return attention_problem.refusal(call, options)

    def attention(self, call: Call, options: Options) -> Attention:
        return Attention.plan(attention_problem.Problem.of(call, options), planning_gpu())

    def launch(self, kernel: Kernel, *operands: jax.Array) -> Sequence[jax.Array]:
        return kernel.compiled(source.ARCHITECTURE)(*operands)


def planning_gpu() -> Gpu:
    gpu = local_gpu()
    return gpu if gpu is not None and gpu.capability == NOMINAL_GPU.capability else NOMINAL_GPU


@functools.lru_cache(maxsize=16)  # lowering asks whether a problem fuses, and then for its kernel
def _plan(problem: MatmulProblem, gpu: Gpu) -> epilogue.Plan | None:
    rows = problem.batch * problem.tokens if problem.ragged else 0
    if max(*problem.out_shape, problem.depth, rows) > MAX_SIZE:
        raise ValueError(f"the sm90 kernel takes sizes up to {MAX_SIZE}; split this {problem.out_shape} product")
    return epilogue.plan(problem, problem.options.config or cost.choose(problem, gpu), gpu.shared_bytes)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    format: Format  # of the weight as it comes, which is expanded if the problem has another
    problem: MatmulProblem
    plan: epilogue.Plan

    @property
    def config(self) -> Mapping[str, Any]:
        readers, writers = (
            [kind.name.lower() for kind, _ in parts] for parts in (self.plan.readers, self.plan.writers)
        )
        tile, cores = dataclasses.asdict(self.plan.config), str(Mainloop.of(self.problem).layout)
        route = {"tensor_cores": cores, "expands": self.format is not self.problem.format}
        return {**route, **tile, "grid": self._grid(), "readers": readers, "writers": writers}

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: tiling.Tiled,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        problem, tile = self.problem, self.plan.config
        text, parameters = source.matmul_source(problem, self.plan)
        name, cubin = source.kernel_name(problem, tile), compiler.cubin(text, source.ARCHITECTURE)
        launches = [Launch(name, cubin, self._grid(), tile.threads, self.plan.shared_bytes, parameters)]
        loop = Mainloop.of(problem)
        if loop.layout is Layout.FP8:
            prologue, inputs = as_e4m3(x, problem)
            x_batch = 1 if problem.is_segmented else problem.batch
            makes_room = x_batch * problem.tokens * problem.depth < _LONG_PROLOGUE
            launches[:0] = [prologue.compiled(source.ARCHITECTURE, makes_room)] if prologue else []
        else:
            assert not isinstance(x, QuantizedArray)
            inputs = [as_bfloat16(x, loop.terms)]
        if self.format is not problem.format:
            weight = expansion.expand(weight, self.format, problem)
        inputs += [weight.tiles, weight.row_scales]
        if weight.float_scales is not None and loop.w_scaling is not Scaling.ROW:
            inputs.append(weight.float_scales.mT if source.w_scales_by_group(problem) else weight.float_scales)
        return problem.epilogue.unflatten(chain(launches, [*inputs, *jax.tree.leaves((bias, groups)), *operands]))

    def _grid(self) -> tuple[int, int, int]:
        tile = self.plan.config
        columns, token_blocks, batch = tile.output_tiles(self.problem)
        if tile.persistent:
            blocks = min(columns * token_blocks * batch, planning_gpu().multiprocessors)
            return (blocks - blocks % tile.cluster_blocks, 1, 1)
        if tile.is_ragged:
            return (columns * token_blocks * batch * tile.split_k, 1, 1)
        return (columns * tile.split_k, token_blocks, batch)
