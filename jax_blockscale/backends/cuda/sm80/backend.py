"""Defines the back end for every NVIDIA GPU from Ampere on, which plans the kernel that the cost model picks."""

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.backend import CudaBackend
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.attention import backward, flash
from jax_blockscale.backends.cuda.sm80.matmul import codegen, cost, epilogue
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.backend import CANNOT_QUANTIZE, GpuMatmul
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.interface import AttentionBackwardKernel, MatmulArrays, MatmulProblem, Unsupported
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import AttentionBackward


class Sm80(CudaBackend):
    """`Sm80` multiplies every weight format on 16-bit tensor cores, after decoding it in registers."""

    name = "sm80"
    nominal_gpu = Gpu("A100", (8, 0), multiprocessors=108, shared_bytes=163 * 1024)

    def gpu_unsupported_reason(self, gpu: Gpu) -> str | None:
        return f"{gpu.name} is older than Ampere" if gpu.capability < self.nominal_gpu.capability else None

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.gpu.capability)

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        return Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return False

    def dgrad_unsupported_reason(self, problem: MatmulProblem) -> str | None:
        if cost.is_dequantizing_faster(problem, self.gpu):
            return f"at M = {problem.m}, dequantizing the weight is faster than the dgrad kernel on this GPU"
        return super().dgrad_unsupported_reason(problem)

    def _plan_matmul(self, problem: MatmulProblem) -> GpuMatmul | Unsupported:
        plan = epilogue.plan(problem, problem.options.config or cost.choose(problem, self.gpu), self.gpu.shared_bytes)
        if plan is None:
            return CANNOT_QUANTIZE

        def kernels(arrays: MatmulArrays) -> list[Kernel]:
            return codegen.kernels(problem, plan, self._mainloop(problem, arrays), arrays)

        cores = str(Layout.BF16 if problem.is_plain else self.layout(problem.x_format, problem.format))
        return GpuMatmul(
            self, problem, {"tensor_cores": cores, "architecture": self.architecture, **plan.report}, kernels
        )

    def _mainloop(self, problem: MatmulProblem, arrays: MatmulArrays) -> codegen.Mainloop:
        """Returns the mainloop for this problem with its activations, which is all that `sm120` replaces."""
        assert not isinstance(arrays.x, QuantizedArray)
        return codegen.bfloat16_mainloop(problem, arrays.x)

    def _choose_flash(self, problem: Problem, gpu: Gpu) -> FlashConfig:
        return flash.choose(problem, gpu)

    def plan_attention_backward(self, problem: AttentionBackward) -> AttentionBackwardKernel | Unsupported:
        return backward.plan(self, problem, self.gpu)
