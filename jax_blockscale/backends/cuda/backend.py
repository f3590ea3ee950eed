"""What the back ends that launch on an NVIDIA GPU have in common."""

import abc
from collections.abc import Sequence

import jax

from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.device import Gpu, local_gpu
from jax_blockscale.backends.gpu.attention import codegen as attention_problem
from jax_blockscale.backends.gpu.backend import Portable
from jax_blockscale.backends.gpu.launch import MAX_SIZE, Kernel
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.interface import MatmulOptions, MatmulProblem
from jax_blockscale.problems.attention import Call, Options

UNFUSED = "the tile that suits this product cannot hold the quantized blocks"


class Nvidia(Portable):
    name: str
    platform = "cuda"
    is_verified = True
    nominal_gpu: Gpu  # what to plan for when compiling without the hardware

    @abc.abstractmethod
    def gpu_refusal(self, gpu: Gpu) -> str | None: ...

    @property
    @abc.abstractmethod
    def architecture(self) -> str: ...

    @property
    def gpu(self) -> Gpu:
        """The one to plan for."""
        gpu = local_gpu()
        return self.nominal_gpu if gpu is None or self.gpu_refusal(gpu) else gpu

    def unavailable(self, assume_hardware: bool) -> str | None:
        gpu = local_gpu()
        if not assume_hardware and gpu is not None and (reason := self.gpu_refusal(gpu)):
            return reason
        if not assume_hardware and not native.HAS_CUDA_LAUNCHER:
            return "this build has no CUDA launcher"
        return compiler.unavailable() or compiler.refusal(self.architecture)

    def check(self, options: MatmulOptions) -> None:
        if (options.split_k or 1) > MAX_SPLIT_K:
            raise ValueError(
                f"split_k={options.split_k} is more than the {MAX_SPLIT_K} that the {self.name} kernel takes"
            )

    def attention_refusal(self, call: Call, options: Options) -> str | None:
        return attention_problem.refusal(call, options)

    def launch(self, kernel: Kernel, *operands: jax.Array) -> Sequence[jax.Array]:
        return kernel.compiled(self.architecture)(*operands)

    def _check_sizes(self, problem: MatmulProblem) -> None:
        rows = problem.batch * problem.tokens if problem.is_m_grouped else 0
        if max(*problem.out_shape, problem.depth, rows) > MAX_SIZE:
            raise ValueError(
                f"the {self.name} kernel takes sizes up to {MAX_SIZE}; split this {problem.out_shape} product"
            )
