"""Chooses between the decode kernel and a back end's flash kernel, and launches it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_blockscale.backends.cuda.attention import decode
from jax_blockscale.backends.cuda.attention.flash import Flash
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.problems.attention import Attended
from jax_blockscale.reference.attention.outliers import can_spoil

# An SM's time for a key in one block of the decode kernel, over that in one piece of the flash kernel's work.
_DECODE_COST = 0.5


@dataclasses.dataclass(frozen=True)
class Attention:
    backend: GpuBackend
    problem: Problem
    shape: decode.Config | Flash
    redo: Flash | None  # the 16-bit kernel for the queries that 8 bits spoil
    gpu: Gpu

    @classmethod
    def plan(
        cls, backend: GpuBackend, problem: Problem, flash: Callable[[Problem, Gpu], Flash], gpu: Gpu
    ) -> "Attention":
        redo = flash(problem.for_redoing(), gpu) if can_spoil(problem.call, problem.options) else None
        return cls(backend, problem, _choose(problem, flash(problem, gpu), gpu), redo, gpu)

    @property
    def config(self) -> Mapping[str, Any]:
        kernel = "flash" if isinstance(self.shape, Flash) else "decode"
        terms = 1 if self.problem.options.is_fp8 else self.problem.terms
        return {"kernel": kernel, "terms": terms, **dataclasses.asdict(self.shape)}

    def __call__(self) -> Attended:
        if isinstance(self.shape, Flash):
            kernels = self.shape.kernels(self.problem, self.gpu, [])
        else:
            kernels = decode.kernels(self.problem, self.shape)
        if self.redo is not None:
            kernels = self.redo.kernels(self.problem.for_redoing(), self.gpu, kernels)
        return self.problem.attended(*self.backend.launch(*kernels)[:2])


def _choose(problem: Problem, many: Flash, gpu: Gpu) -> decode.Config | Flash:
    """The flash kernel does not split the keys, so with little work it leaves SMs idle."""
    few = decode.choose(problem, gpu)
    flash_time = max(many.work_count(problem), gpu.multiprocessors) * problem.visible_keys(many.queries)
    decode_time = _DECODE_COST * problem.batch * decode.split_blocks(problem, few) * problem.visible_keys(1)
    is_few = problem.queries < many.queries and decode_time < flash_time
    return few if is_few and not problem.options.is_fp8 else many
