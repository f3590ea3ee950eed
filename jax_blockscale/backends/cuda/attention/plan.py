"""Chooses between the decode kernel and a back end's flash kernel, and launches it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_blockscale.backends.cuda.attention import decode
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.problems.attention import AttentionOutput
from jax_blockscale.reference.attention.outliers import may_need_recompute

# An SM's time for a key in one block of the decode kernel, over that in one piece of the flash kernel's work.
_DECODE_COST = 0.5


@dataclasses.dataclass(frozen=True)
class Attention:
    backend: GpuBackend
    problem: Problem
    shape: decode.Config | FlashConfig
    recompute: FlashConfig | None  # the 16-bit kernel for the queries that 8 bits spoil
    gpu: Gpu

    @classmethod
    def plan(
        cls, backend: GpuBackend, problem: Problem, flash: Callable[[Problem, Gpu], FlashConfig], gpu: Gpu
    ) -> "Attention":
        recompute = (
            flash(problem.for_recompute(), gpu) if may_need_recompute(problem.operands, problem.options) else None
        )
        return cls(backend, problem, _choose(problem, flash(problem, gpu), gpu), recompute, gpu)

    @property
    def config(self) -> Mapping[str, Any]:
        kernel = "flash" if isinstance(self.shape, FlashConfig) else "decode"
        terms = 1 if self.problem.options.is_fp8 else self.problem.terms
        return {"kernel": kernel, "terms": terms, **dataclasses.asdict(self.shape)}

    def __call__(self) -> AttentionOutput:
        if isinstance(self.shape, FlashConfig):
            kernels = self.shape.kernels(self.problem, self.gpu, [])
        else:
            kernels = decode.kernels(self.problem, self.shape)
        if self.recompute is not None:
            kernels = self.recompute.kernels(self.problem.for_recompute(), self.gpu, kernels)
        return self.problem.output(*self.backend.launch(*kernels)[:2])


def _choose(problem: Problem, flash_config: FlashConfig, gpu: Gpu) -> decode.Config | FlashConfig:
    """The flash kernel does not split the keys, so with little work it leaves SMs idle."""
    decode_config = decode.choose(problem, gpu)
    flash_time = max(flash_config.work_count(problem), gpu.multiprocessors) * problem.visible_keys(flash_config.queries)
    decode_time = _DECODE_COST * problem.batch * decode.split_blocks(problem, decode_config) * problem.visible_keys(1)
    prefers_decode = problem.queries < flash_config.queries and decode_time < flash_time
    return decode_config if prefers_decode and not problem.options.is_fp8 else flash_config
