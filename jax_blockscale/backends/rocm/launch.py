"""Runs kernels through the handler in cc/launcher/rocm.cc."""

from collections.abc import Sequence

import jax

from jax_blockscale.backends import native
from jax_blockscale.backends.gpu.attention.codegen import Stage
from jax_blockscale.backends.gpu.launch import Kernel, Launch, chain
from jax_blockscale.backends.rocm import compiler

WAVE_THREADS = 64
_MAX_THREADS = 2**32 - 1  # of a whole grid


def run(*stages: Stage) -> Sequence[jax.Array]:
    """In one call. It gives the last one's results."""
    return chain([_compiled(stage.kernel) for stage in stages], [array for stage in stages for array in stage.arrays])


def _compiled(kernel: Kernel) -> Launch:
    if (threads := kernel.blocks * kernel.threads) > _MAX_THREADS:
        raise ValueError(f"{kernel.name} takes up to {_MAX_THREADS} threads, not {threads}; split the array")
    code, grid = compiler.code_object(kernel.source), (kernel.blocks, 1, 1)
    return Launch(
        kernel.name, code, grid, kernel.threads, 0, kernel.parameters, can_overlap=False, handler=native.ROCM_LAUNCH
    )
