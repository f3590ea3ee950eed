"""Defines the B200's back end: block-scaled tensor cores for the pairs that they take, and `sm80` for all else."""

import dataclasses
from typing import Any

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.activations import packed_activations
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm80.backend import Sm80
from jax_blockscale.backends.cuda.sm100.matmul import codegen, heuristics
from jax_blockscale.backends.cuda.sm100.matmul.config import OperandFormats
from jax_blockscale.backends.gpu.backend import CANNOT_QUANTIZE, GpuMatmul
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.interface import (
    AttentionBackwardKernel,
    AttentionKernel,
    MatmulArrays,
    MatmulProblem,
    RaggedKernel,
    Unsupported,
)
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import AttentionBackward, AttentionOperands, AttentionOptions
from jax_blockscale.problems.ragged_step import RaggedStep

_BORROWED = {"borrowed_from": Sm80.name}  # what `explain` shows of a kernel that is `sm80`'s


class Sm100(Sm80):
    """`Sm100` has its own matmul for two quantized operands, and borrows the other kernels from `Sm80`."""

    name = "sm100"
    is_verified = False
    nominal_gpu = Gpu("B200", (10, 0), multiprocessors=148, shared_bytes=227 * 1024)
    architecture = "sm_100a"
    has_plain_kernel = False  # `sm80`'s would leave most of this card's tensor cores idle

    def gpu_unsupported_reason(self, gpu: Gpu) -> str | None:
        has_it = gpu.capability == self.nominal_gpu.capability
        return None if has_it else f"{gpu.name} does not have compute capability 10.0"

    def layout(self, x_format: Format | None, format: Format) -> Layout | None:
        return None if x_format is not None and self.takes_quantized(x_format, format) else Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return OperandFormats(format, x_format).are_native

    def _plan_matmul(self, problem: MatmulProblem) -> GpuMatmul | Unsupported:
        if (x_format := problem.x_format) is None:
            kernel = super()._plan_matmul(problem)
            return kernel if isinstance(kernel, Unsupported) else kernel._replace(config={**_BORROWED, **kernel.config})

        gpu, formats = self.gpu, OperandFormats.of(problem)
        plan = heuristics.plan(problem, problem.options.config or heuristics.choose(problem, gpu), gpu.shared_bytes)
        if plan is None:
            return CANNOT_QUANTIZE

        def kernels(arrays: MatmulArrays) -> list[Kernel]:
            return codegen.kernels(problem, plan, gpu, packed_activations(self, arrays.x, x_format), arrays)

        config = {
            "tensor_cores": formats.kind,
            "architecture": self.architecture,
            **plan.report,
            "tensor_memory_columns": plan.config.columns(formats),
        }
        return GpuMatmul(self, problem, config, kernels)

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> AttentionKernel | Unsupported:
        kernel = super().plan_attention(operands, options)
        return kernel if isinstance(kernel, Unsupported) else _BorrowedAttention(kernel)

    def plan_ragged_step(self, step: RaggedStep, options: AttentionOptions) -> RaggedKernel | Unsupported:
        kernel = super().plan_ragged_step(step, options)
        return kernel if isinstance(kernel, Unsupported) else _BorrowedAttention(kernel)

    def plan_attention_backward(self, problem: AttentionBackward) -> AttentionBackwardKernel | Unsupported:
        kernel = super().plan_attention_backward(problem)
        return kernel if isinstance(kernel, Unsupported) else _BorrowedAttention(kernel)


@dataclasses.dataclass(frozen=True)
class _BorrowedAttention:
    """A `_BorrowedAttention` is an `sm80` attention kernel whose `config` says that it is borrowed."""

    kernel: Any  # an `AttentionKernel`, an `AttentionBackwardKernel` or a `RaggedKernel`

    @property
    def config(self) -> dict[str, object]:
        return {**_BORROWED, **self.kernel.config}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.kernel(*arguments, **keywords)
