"""This module implements what the NVIDIA back ends share: the checks of the GPU and of sizes, and launching."""

import abc
import dataclasses
from collections.abc import Sequence

import jax

from jax_blockscale.array.bit_layouts import Layout
from jax_blockscale.backends import native
from jax_blockscale.backends.cuda import compiler
from jax_blockscale.backends.cuda.attention import decode, ragged, wide
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.attention.plan import Attention
from jax_blockscale.backends.cuda.device import Gpu, local_gpu
from jax_blockscale.backends.gpu import moe
from jax_blockscale.backends.gpu.attention import append, codegen, rotation
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.gpu.kernel import MAX_SIZE, Kernel
from jax_blockscale.backends.gpu.launch import CompiledKernel, custom_call
from jax_blockscale.backends.gpu.matmul.config import MAX_SPLIT_K
from jax_blockscale.backends.gpu.prologue import kernel as prologue_kernel
from jax_blockscale.backends.interface import (
    AttentionKernel,
    MatmulKernel,
    MatmulProblem,
    MaybeKernel,
    RaggedKernel,
    Unsupported,
)
from jax_blockscale.formats import Format
from jax_blockscale.fusion.prologue import Prologue
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions
from jax_blockscale.problems.kv_store import KVStore
from jax_blockscale.problems.ragged_step import RaggedStep
from jax_blockscale.reference.routing import DispatchOutput, TopK

_FIRST_WITH_PDL = 90  # the first compute capability with programmatic dependent launch, as in common/ptx/pdl.cuh


def _attention_problem(operands: AttentionOperands, options: AttentionOptions) -> codegen.Problem | Unsupported:
    """Pads an attention call to the smallest heads that a kernel takes, or says why none does."""
    choices = codegen.EQUAL_HEADS if options.is_fp8 else (*codegen.FORWARD_HEADS, *wide.HEADS)
    reason = codegen.unsupported_reason(operands, options, choices)
    return Unsupported(reason) if reason else codegen.Problem.of(operands, options, choices)


class CudaBackend(GpuBackend):
    """A `CudaBackend` compiles its kernels with NVRTC. A subclass plans the matmul, and chooses a flash kernel."""

    name: str
    platform = "cuda"
    is_verified = True
    max_split_k: int | None = MAX_SPLIT_K
    has_plain_kernel = True
    has_integer_kernel = True
    nominal_gpu: Gpu  # what to plan for when compiling without the hardware

    @abc.abstractmethod
    def gpu_unsupported_reason(self, gpu: Gpu) -> str | None:
        """Returns why this back end's kernels cannot run on `gpu`, or None if they can."""

    @property
    @abc.abstractmethod
    def architecture(self) -> str:
        """Returns the architecture that NVRTC compiles for, such as `sm_90a`."""

    @abc.abstractmethod
    def layout(self, x_format: Format | None, format: Format) -> Layout | None: ...

    @abc.abstractmethod
    def takes_quantized(self, x_format: Format, format: Format) -> bool: ...

    @abc.abstractmethod
    def _plan_matmul(self, problem: MatmulProblem) -> MatmulKernel | Unsupported:
        """Plans a matmul whose sizes are within the limits."""

    @abc.abstractmethod
    def _choose_flash(self, problem: codegen.Problem, gpu: Gpu) -> FlashConfig: ...

    def _choose_wide(self, problem: codegen.Problem, gpu: Gpu) -> wide.Config:
        return wide.choose(problem, gpu)

    @property
    def gpu(self) -> Gpu:
        """Returns the GPU to plan for: the local one if it suits, and otherwise the nominal one."""
        gpu = local_gpu()
        return self.nominal_gpu if gpu is None or self.gpu_unsupported_reason(gpu) else gpu

    def unavailable(self, assume_hardware: bool) -> str | None:
        gpu = local_gpu()
        if not assume_hardware and gpu is not None and (reason := self.gpu_unsupported_reason(gpu)):
            return reason
        if not assume_hardware and not native.HAS_CUDA_LAUNCHER:
            return "this build has no CUDA launcher"
        return compiler.unavailable() or compiler.unsupported_reason(self.architecture)

    def dgrad_unsupported_reason(self, problem: MatmulProblem) -> str | None:
        return None

    def plan_matmul(self, problem: MatmulProblem) -> MatmulKernel | Unsupported:
        rows = problem.batch * problem.m if problem.is_m_grouped else 0
        if max(*problem.out_shape, problem.k, rows) > MAX_SIZE:
            return Unsupported(
                f"the {self.name} kernel takes sizes up to {MAX_SIZE}; split this {problem.out_shape} matmul"
            )
        return self._plan_matmul(problem)

    def plan_attention(self, operands: AttentionOperands, options: AttentionOptions) -> AttentionKernel | Unsupported:
        if isinstance(problem := _attention_problem(operands, options), Unsupported):
            return problem
        if wide.is_wide(problem):
            shape = self._choose_wide(problem, self.gpu).with_splits(problem, self.gpu)
            return Attention(self, problem, shape, None, self.gpu)
        return Attention.plan(self, problem, self._choose_flash, self.gpu)

    def plan_ragged_step(self, step: RaggedStep, options: AttentionOptions) -> RaggedKernel | Unsupported:
        if isinstance(problem := _attention_problem(ragged.operands_of(step), options), Unsupported):
            return problem
        return ragged.Ragged.plan(self, step, problem, self._choose_flash, self._choose_wide, self.gpu)

    def run_prologue(self, prologue: Prologue) -> Sequence[jax.Array]:
        return self.launch(prologue_kernel(prologue))

    def takes_prologue(self, problem: MatmulProblem) -> bool:
        return False

    def sums_rows(self, problem: MatmulProblem) -> bool:
        return False

    def plan_routed_dispatch(
        self, x: jax.Array, logits: jax.Array, offsets: jax.Array, experts: int, choice: TopK
    ) -> MaybeKernel[tuple[DispatchOutput, jax.Array, jax.Array]]:
        if reason := moe.routing_unsupported_reason(logits, choice):
            return Unsupported(reason)

        def run() -> tuple[DispatchOutput, jax.Array, jax.Array]:
            rows, sizes, row_indices, ids, weights = self.launch(moe.dispatch(x, logits, offsets, experts, choice))
            return DispatchOutput(rows, sizes, row_indices), ids, weights

        return run

    def plan_rotating_append(
        self, store: KVStore, tokens: tuple[jax.Array, jax.Array], counts: jax.Array | None, gain: jax.Array
    ) -> MaybeKernel[KVStore]:
        if reason := append.unsupported_reason(store, tokens[0]):
            return Unsupported(reason)
        if gain.shape[-1] not in rotation.SIZES:
            return Unsupported(f"the append kernels rotate heads of {rotation.SIZES}")
        return lambda: append.run(self.launch, store, *tokens, counts, gain)

    def plan_rotating_attention(
        self, operands: AttentionOperands, options: AttentionOptions, gain: jax.Array
    ) -> AttentionKernel | Unsupported:
        plan = self.plan_attention(operands, options)
        if not isinstance(plan, Attention) or not isinstance(plan.shape, decode.Config):
            return Unsupported("only the decode kernel rotates queries")
        if gain.shape[-1] not in rotation.SIZES or gain.shape[-1] != plan.problem.head_size:
            return Unsupported("the decode kernel rotates only heads that it does not pad")
        return dataclasses.replace(plan, problem=dataclasses.replace(plan.problem, query_gain=gain))

    def launch(self, *kernels: Kernel) -> Sequence[jax.Array]:
        compiled = [CompiledKernel(kernel, compiler.cubin(kernel.source, self.architecture)) for kernel in kernels]
        uses_pdl = compiler.generation(self.architecture) >= _FIRST_WITH_PDL
        return custom_call(native.CUDA_LAUNCH, compiled, uses_pdl)
