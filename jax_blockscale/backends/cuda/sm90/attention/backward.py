"""This module shapes the backward kernel of cc/kernels/sm90/attention/backward, and writes what is its own."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_blockscale.backends.cuda.attention.backward import Backward, BackwardConfig
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.cuda.sm90 import wgmma
from jax_blockscale.backends.cuda.sm90.attention.loaders import declare_tiles
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.problems.attention import AttentionBackward

# These are the largest tiles of queries and of keys that registers and shared memory hold at each head size.
_TILES = {64: (128, 128), 128: (64, 128), 256: (64, 64)}


@dataclasses.dataclass(frozen=True)
class Config(BackwardConfig):
    """A `Config` is the shape of Hopper's backward kernel."""

    name = "jbs_flash_backward"
    header = "sm90/attention/backward/kernel.cuh"
    threads = 384
    is_persistent = True

    def shared_bytes(self, head_size: int) -> int:
        return 227 * 1024  # all that a CTA can have

    def declare_inputs(self, d: Declarations, problem: Problem, arrays: Sequence[jax.Array]) -> list[str]:
        rows = self.queries, self.keys, self.keys, self.queries
        return [declare_tiles(d, *each) for each in zip(arrays, rows, strict=True)]

    def instructions(self, problem: Problem) -> list[str]:
        types = "f32.f16.f16" if problem.mma_dtype == jnp.float16 else "f32.bf16.bf16"
        return [
            wgmma.source("multiply_scores", self.queries, types, from_registers=False),
            wgmma.source("multiply_dkv", min(problem.head_size, 128), types, from_registers=True, transposes_b=True),
            wgmma.source("multiply_dq", 64, types, from_registers=False, transposes_b=True, transposes_a=True),
        ]


def plan(backend: GpuBackend, call: AttentionBackward, gpu: Gpu) -> Backward | Unsupported:
    return Backward.plan(backend, call, lambda head_size: Config(*_TILES[head_size]), gpu)
