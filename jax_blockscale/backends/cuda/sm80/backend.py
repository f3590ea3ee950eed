"""The back end for every NVIDIA GPU from Ampere on: plans a launch for the kernel that the cost model picks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.prepared import Tiled
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.plan import Attention
from jax_blockscale.backends.cuda.backend import UNFUSED, Nvidia
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.attention import flash
from jax_blockscale.backends.cuda.sm80.matmul import codegen as source
from jax_blockscale.backends.cuda.sm80.matmul import cost, epilogue
from jax_blockscale.backends.cuda.sm80.matmul.config import Config, Operands
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.launch import chain
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.matmul.operands import as_bfloat16
from jax_blockscale.backends.interface import AttentionKernel, MatmulKernel, MatmulProblem
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import Call, Options
from jax_blockscale.problems.groups import Groups, Segments


class Sm80(Nvidia):
    name = "sm80"
    nominal_gpu = Gpu("A100", (8, 0), multiprocessors=108, shared_bytes=163 * 1024)

    def gpu_refusal(self, gpu: Gpu) -> str | None:
        return f"{gpu.name} is older than Ampere" if gpu.capability < self.nominal_gpu.capability else None

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.gpu.capability)

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        return Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return False

    def fusion_refusal(self, problem: MatmulProblem) -> str | None:
        self._check_sizes(problem)
        return None if _plan(problem, self.gpu) else UNFUSED

    def matmul(self, problem: MatmulProblem) -> MatmulKernel:
        return _Matmul(problem, self._matmul_plan(problem), self.architecture)

    def attention(self, call: Call, options: Options) -> AttentionKernel:
        return Attention.plan(Problem.of(call, options), flash.choose, self.gpu, self.architecture)

    def _matmul_plan(self, problem: MatmulProblem) -> Plan[Config]:
        self._check_sizes(problem)
        plan = _plan(problem, self.gpu)
        assert plan is not None
        return plan


@functools.lru_cache(maxsize=16)  # lowering asks whether a problem fuses, and then for its kernel
def _plan(problem: MatmulProblem, gpu: Gpu) -> Plan[Config] | None:
    return epilogue.plan(problem, problem.options.config or cost.choose(problem, gpu), gpu.shared_bytes)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    problem: MatmulProblem
    plan: Plan[Config]
    architecture: str

    @property
    def config(self) -> Mapping[str, Any]:
        return {"tensor_cores": str(Layout.BF16), "architecture": self.architecture, **self.plan.report}

    def __call__(
        self,
        x: jax.Array | QuantizedArray,
        weight: Tiled,
        bias: jax.Array | None,
        groups: Groups | Segments | None,
        operands: Sequence[jax.Array],
    ) -> Any:
        assert not isinstance(x, QuantizedArray)
        pair = Operands.of(self.problem)
        launches = [
            kernel.compiled(self.architecture)
            for kernel in source.kernels(self.problem, self.plan, source.Declarations)
        ]
        loaded = as_bfloat16(x), weight.tiles, weight.float_scales if pair.has_group_scales else None
        inputs = loaded, [groups] * len(launches), weight.row_scales, bias, operands
        return self.problem.epilogue.unflatten(chain(launches, jax.tree.leaves(inputs)))
