"""This module chooses between the decode kernel and a back end's flash kernel, and launches the choice."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_blockscale.backends.cuda.attention import decode, wide
from jax_blockscale.backends.cuda.attention.flash import FlashConfig
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.problems.attention import AttentionOutput
from jax_blockscale.reference.attention.outliers import may_need_recompute

# This is an SM's time for one key in a CTA of the decode kernel, over its time for one in a flash kernel's work tile.
_DECODE_COST = 0.5


@dataclasses.dataclass(frozen=True)
class Attention:
    """`Attention` is a planned attention call on an NVIDIA GPU. Calling it launches its kernels."""

    backend: GpuBackend
    problem: Problem
    shape: decode.Config | FlashConfig | wide.Config
    recompute: FlashConfig | None  # the 16-bit kernel for the tiles that are flagged as too coarse in FP8
    gpu: Gpu

    @classmethod
    def plan(
        cls, backend: GpuBackend, problem: Problem, flash: Callable[[Problem, Gpu], FlashConfig], gpu: Gpu
    ) -> "Attention":
        """Plans a call. `flash` is the architecture's function that chooses the shape of its flash kernel."""
        has_recompute = may_need_recompute(problem.operands, problem.options)
        recompute = flash(problem.for_recompute(), gpu) if has_recompute else None
        decode_config, flash_config = decode.choose(problem, gpu), flash(problem, gpu)
        shape = decode_config if prefers_decode(problem, decode_config, flash_config, gpu) else flash_config
        return cls(backend, problem, shape, recompute, gpu)

    @property
    def config(self) -> Mapping[str, Any]:
        kernel = "flash" if isinstance(self.shape, FlashConfig) else "decode"
        kernel = self.shape.name if isinstance(self.shape, wide.Config) else kernel
        terms = 1 if self.problem.options.is_fp8 else self.problem.terms
        return {"kernel": kernel, "terms": terms, **dataclasses.asdict(self.shape)}

    def __call__(self) -> AttentionOutput:
        kernels = self.shape.kernels(self.problem, self.gpu, [])
        if self.recompute is not None:
            kernels = self.recompute.kernels(self.problem.for_recompute(), self.gpu, kernels)
        return self.problem.output(*self.backend.launch(*kernels)[:2])


def prefers_decode(problem: Problem, decode_config: decode.Config, flash_config: FlashConfig, gpu: Gpu) -> bool:
    """Returns whether the decode kernel should be faster than the flash kernel.

    The flash kernel does not split the keys, so with little work it leaves SMs idle. The decode kernel has no FP8 form.
    """
    flash_time = max(flash_config.work_count(problem), gpu.multiprocessors) * problem.visible_keys(flash_config.queries)
    decode_time = _DECODE_COST * problem.batch * decode.split_blocks(problem, decode_config) * problem.visible_keys(1)
    return problem.queries < flash_config.queries and decode_time < flash_time and not problem.options.is_fp8
