"""This module defines the back end for AMD's gfx950 (CDNA4). All but its matmul and attention are portable kernels."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_blockscale.backends import native
from jax_blockscale.backends.activations import packed_activations
from jax_blockscale.backends.gpu.backend import CANNOT_QUANTIZE, GpuBackend, GpuMatmul
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel
from jax_blockscale.backends.gpu.launch import CompiledKernel, custom_call
from jax_blockscale.backends.interface import AttentionKernel, MatmulArrays, MatmulProblem, Unsupported
from jax_blockscale.backends.rocm import compiler
from jax_blockscale.backends.rocm.attention import flash
from jax_blockscale.backends.rocm.matmul import codegen, config, operands
from jax_blockscale.formats import Format
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions

_MAX_K = 2**28  # the limit that keeps a row's size in bytes within an int32
_MAX_THREADS = 2**32 - 1  # the most threads in a whole grid


class Gfx950(GpuBackend):
    name = "gfx950"
    platform = "rocm"
    is_verified = False
    max_split_k: int | None = config.MAX_SPLIT_K
    has_plain_kernel = False
    has_integer_kernel = False

    def unavailable(self, assume_hardware: bool) -> str | None:
        if not assume_hardware and (reason := _gpu_unsupported_reason()):
            return reason
        if not assume_hardware and not native.HAS_ROCM_LAUNCHER:
            return "this build has no ROCm launcher"
        return compiler.unavailable()

    def layout(self, x_format: Format | None, format: Format) -> None:
        return None

    def takes_quantized(self, x_format: Format, format: Format) -> bool:
        return x_format in operands.SCALED_FORMATS and format in operands.SCALED_FORMATS

    def plan_matmul(self, problem: MatmulProblem) -> GpuMatmul | Unsupported:
        if max(problem.out_shape) > MAX_SIZE or problem.k > _MAX_K:
            return Unsupported(
                f"the {self.name} kernel takes sizes up to {MAX_SIZE} and a K up to {_MAX_K}; "
                f"split this {problem.out_shape} matmul, whose K is {problem.k}"
            )
        shape = config.choose(problem)
        if not shape.holds_quantized_blocks(problem):
            return CANNOT_QUANTIZE

        def kernels(arrays: MatmulArrays) -> list[Kernel]:
            if problem.x_format is None:
                matrices = operands.for_decoding(problem, arrays)
            else:
                matrices = operands.for_scaled_mfma(packed_activations(self, arrays.x, problem.x_format), arrays.weight)
            return codegen.kernels(problem, shape, matrices, arrays)

        cores = "bf16" if problem.x_format is None else "scaled"
        return GpuMatmul(self, problem, {"tensor_cores": cores, **dataclasses.asdict(shape)}, kernels)

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> AttentionKernel | Unsupported:
        if reason := flash.unsupported_reason(operands, options):
            return Unsupported(reason)
        return flash.Attention(self, operands, options)

    def launch(self, *kernels: Kernel) -> Sequence[jax.Array]:
        for kernel in kernels:
            if (threads := kernel.blocks * kernel.threads) > _MAX_THREADS:
                raise ValueError(f"{kernel.name} takes up to {_MAX_THREADS} threads, not {threads}; split the array")
        compiled = [CompiledKernel(kernel, compiler.code_object(kernel.source)) for kernel in kernels]
        return custom_call(native.ROCM_LAUNCH, compiled, uses_pdl=False)


def _gpu_unsupported_reason() -> str | None:
    """Returns why this process's first ROCm device does not suit, if so. Its others are taken to be alike."""
    try:
        device = jax.local_devices(backend="rocm")[0]
    except RuntimeError:
        return None
    architecture = str(device.compute_capability).partition(":")[0]
    return None if architecture == compiler.ARCHITECTURE else f"{device.device_kind} is {architecture}, not gfx950"
