"""The Hopper back end: plans a launch for the kernel that the cost model picks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array import prepared as tiling
from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.attention.plan import Attention
from jax_blockscale.backends.cuda.backend import UNFUSED, Nvidia
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.attention import flash
from jax_blockscale.backends.cuda.sm90.matmul import codegen as source
from jax_blockscale.backends.cuda.sm90.matmul import cost, epilogue
from jax_blockscale.backends.cuda.sm90.matmul import dequant_to_fp8 as expansion
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.mainloop import FP8_PAIRS, Mainloop, Scaling
from jax_blockscale.backends.cuda.sm90.matmul.operands import as_e4m3
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.launch import Launch, chain
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.matmul.operands import as_bfloat16
from jax_blockscale.backends.interface import MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import Call, Options
from jax_blockscale.problems.groups import Groups, Segments

# From this many activations, a prologue gains more from its L1 than the product does from starting beside it.
_LONG_PROLOGUE = 1 << 24


class Sm90(Nvidia):
    name = "sm90"
    nominal_gpu = Gpu("H100 SXM", (9, 0), multiprocessors=132, shared_bytes=227 * 1024)
    architecture = source.ARCHITECTURE

    def gpu_refusal(self, gpu: Gpu) -> str | None:
        return None if gpu.capability == self.nominal_gpu.capability else f"{gpu.name} is not a Hopper GPU"

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        return Layout.FP8 if x_format is not None and self.takes_quantized(x_format, format) else Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return format in FP8_PAIRS.get(x_format, ())

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        self._check_sizes(problem)
        return None if _plan(expansion.after_expansion(problem), self.gpu) else UNFUSED

    def matmul(self, problem: MatmulProblem) -> "_Matmul":
        self._check_sizes(problem)
        product = expansion.after_expansion(problem)
        plan = _plan(product, self.gpu)
        assert plan is not None
        return _Matmul(product, plan, self.gpu)

    def attention(self, call: Call, options: Options) -> Attention:
        return Attention.plan(Problem.of(call, options), flash.choose, self.gpu, self.architecture)


@functools.lru_cache(maxsize=16)  # lowering asks whether a problem fuses, and then for its kernel
def _plan(problem: MatmulProblem, gpu: Gpu) -> Plan[Config] | None:
    return epilogue.plan(problem, problem.options.config or cost.choose(problem, gpu), gpu.shared_bytes)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    problem: MatmulProblem
    plan: Plan[Config]
    gpu: Gpu

    @property
    def config(self) -> Mapping[str, Any]:
        cores, expands = str(Mainloop.of(self.problem).layout), self.problem.expanded_from is not None
        return {"tensor_cores": cores, "expands": expands, **self.plan.report, "grid": self._grid()}

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: tiling.Tiled,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        problem, loop, launches = self.problem, Mainloop.of(self.problem), [self.launch()]
        if loop.layout is Layout.FP8:
            prologue, inputs = as_e4m3(x, problem)
            x_batch = 1 if problem.is_k_grouped else problem.batch
            makes_room = x_batch * problem.tokens * problem.depth < _LONG_PROLOGUE
            launches[:0] = [prologue.compiled(source.ARCHITECTURE, makes_room)] if prologue else []
        else:
            assert not isinstance(x, QuantizedArray)
            inputs = [as_bfloat16(x)]
        inputs += expansion.expand(weight, problem) if loop.is_expanded else [weight.tiles, weight.row_scales]
        if weight.float_scales is not None and loop.w_scaling is not Scaling.ROW:
            inputs.append(weight.float_scales.mT if source.w_scales_by_group(problem) else weight.float_scales)
        return problem.epilogue.unflatten(chain(launches, [*inputs, *jax.tree.leaves((bias, groups)), *operands]))

    def launch(self) -> Launch:
        """Of the product alone."""
        tile, (text, parameters) = self.plan.config, source.matmul_source(self.problem, self.plan)
        name, cubin = source.kernel_name(self.problem, tile), compiler.cubin(text, source.ARCHITECTURE)
        return Launch(name, cubin, self._grid(), tile.threads, self.plan.shared_bytes, parameters, can_overlap=True)

    def _grid(self) -> tuple[int, int, int]:
        tile = self.plan.config
        columns, token_blocks, batch = tile.output_tiles(self.problem)
        if tile.persistent:
            blocks = min(columns * token_blocks * batch, self.gpu.multiprocessors)
            return (blocks - blocks % tile.cluster_blocks, 1, 1)
        if tile.is_ragged:
            return (columns * token_blocks * batch * tile.split_k, 1, 1)
        return (columns * tile.split_k, token_blocks, batch)
