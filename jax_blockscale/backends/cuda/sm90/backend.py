"""This module defines the Hopper back end, which plans the matmul kernel that the cost model picks."""

import dataclasses
import functools

import jax

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.attention.wide import Config as WideConfig
from jax_blockscale.backends.cuda.backend import CudaBackend
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90.attention import backward, flash, wide
from jax_blockscale.backends.cuda.sm90.matmul import (
    candidates,
    codegen,
    cost,
    dequant_to_fp8,
    epilogue,
    operands,
    quantize,
)
from jax_blockscale.backends.cuda.sm90.matmul.config import Config
from jax_blockscale.backends.cuda.sm90.matmul.formats import FP8_PAIRS, OperandFormats
from jax_blockscale.backends.gpu import prologue
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.backend import CANNOT_QUANTIZE, GpuMatmul
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.matmul.epilogue import Plan
from jax_blockscale.backends.gpu.matmul.operands import with_whole_vectors
from jax_blockscale.backends.interface import MatmulArrays, MatmulProblem, Unsupported
from jax_blockscale.formats import Format
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.problems.attention import AttentionBackward
from jax_blockscale.problems.groups import Groups, Segments, aligned_bounds, group_bounds


class Sm90(CudaBackend):
    name = "sm90"
    nominal_gpu = Gpu("H100 SXM", (9, 0), multiprocessors=132, shared_bytes=227 * 1024)
    architecture = "sm_90a"
    max_plain_rows = 16

    def gpu_unsupported_reason(self, gpu: Gpu) -> str | None:
        return None if gpu.capability == self.nominal_gpu.capability else f"{gpu.name} is not a Hopper GPU"

    def layout(self, x_format: Format | None, format: Format) -> Layout:
        return Layout.FP8 if x_format is not None and self.takes_quantized(x_format, format) else Layout.BF16

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return format in FP8_PAIRS.get(x_format, ())

    def quantizes_weight(self, x_format: Format, format: Format) -> bool:
        return self.takes_quantized(x_format, format) and format in quantize.FORMATS and x_format in quantize.FORMATS

    def takes_prologue(self, problem: MatmulProblem) -> bool:
        return candidates.is_resident(problem)

    def sums_rows(self, problem: MatmulProblem) -> bool:
        is_simple = problem.batch == 1 and not problem.is_dgrad and not problem.epilogue.program.quantizes
        return is_simple and 1 < problem.m <= epilogue.MAX_SUMMED_ROWS  # one row is as fast in a prologue

    def _plan_matmul(self, problem: MatmulProblem) -> GpuMatmul | Unsupported:
        problem, gpu = dequant_to_fp8.after_dequantizing(quantize.after_quantizing(problem)), self.gpu
        if candidates.is_resident(problem):
            gpu = dataclasses.replace(gpu, shared_bytes=gpu.shared_bytes - prologue.STATIC_SHARED_BYTES)
        plan = epilogue.plan(problem, problem.options.config or cost.choose(problem, gpu), gpu.shared_bytes)
        if plan is None:
            return CANNOT_QUANTIZE
        config = {
            "tensor_cores": str(OperandFormats.of(problem).layout),
            "expands": problem.dequantized_from is not None and problem.options.weight_format is None,
            **plan.report,
            "grid": plan.config.grid(problem, gpu),
        }
        return GpuMatmul(self, problem, config, functools.partial(self._matmul_kernels, problem, plan))

    def _matmul_kernels(self, problem: MatmulProblem, plan: Plan[Config], arrays: MatmulArrays) -> list[Kernel]:
        if plan.config.resident_rows:
            resident = arrays.prologue or Prologue.identity(arrays.x)
            weight = arrays.weight if problem.is_plain else operands.weight(self, problem, arrays.weight, None)
            return [codegen.kernel(problem, plan, self.gpu, resident, weight, arrays)]
        if problem.is_plain:
            assert isinstance(arrays.x, jax.Array)
            rows, weight = operands.Activations(with_whole_vectors(arrays.x)), with_whole_vectors(arrays.weight)
            return [codegen.kernel(problem, plan, self.gpu, rows, weight, arrays)]
        bounds, groups = None, arrays.groups
        if isinstance(groups, Segments) and problem.options.weight_format is not None:
            bounds = groups.bounds
            arrays = arrays._replace(groups=Segments(aligned_bounds(bounds)))
        elif isinstance(groups, Groups) and problem.options.shares_cotangent and problem.batch == 1:
            bounds = group_bounds(groups.sizes[0], groups.offsets[0], problem.group_counts.experts, problem.m)
        before, x = operands.activations(self, problem, arrays.x, bounds)
        w = operands.weight(self, problem, arrays.weight, bounds if problem.is_k_grouped else None)
        return [*before, codegen.kernel(problem, plan, self.gpu, x, w, arrays)]

    def _choose_flash(self, problem: Problem, gpu: Gpu) -> FlashConfig:
        return flash.choose(problem, gpu)

    def _choose_wide(self, problem: Problem, gpu: Gpu) -> WideConfig:
        return wide.choose(problem, gpu)

    def plan_attention_backward(self, problem: AttentionBackward) -> backward.Backward | Unsupported:
        return backward.plan(self, problem, self.gpu)
