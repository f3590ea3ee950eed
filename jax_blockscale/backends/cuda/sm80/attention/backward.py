"""This module shapes the backward kernel of cc/kernels/sm80/attention/backward, and writes what is its own."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_blockscale.array.packed import pad_to
from jax_blockscale.backends.cuda.attention.backward import Backward, BackwardConfig
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.backend import GpuBackend
from jax_blockscale.backends.interface import Unsupported
from jax_blockscale.problems.attention import AttentionBackward

# These are the largest tiles of queries and of keys that registers hold at each head size.
_TILES = {64: (128, 128), 128: (64, 128), 256: (32, 64)}


@dataclasses.dataclass(frozen=True)
class Config(BackwardConfig):
    """A `Config` is the shape of Ampere's backward kernel."""

    name = "jbs_flash_backward_sm80"
    header = "sm80/attention/backward/kernel.cuh"
    threads = 256
    is_persistent = False

    def shared_bytes(self, head_size: int) -> int:
        tiles = 2 * (self.queries + self.keys) * head_size + self.keys * max(self.queries, 64)
        return 2 * tiles + 2048  # the statistics, and the rest, are each padded to a swizzle atom's alignment

    def declare_inputs(self, d: Declarations, problem: Problem, arrays: Sequence[jax.Array]) -> list[str]:
        return [d.parameters.operand(pad_to(x, problem.head_size)) for x in arrays]


def plan(backend: GpuBackend, call: AttentionBackward, gpu: Gpu) -> Backward | Unsupported:
    return Backward.plan(backend, call, lambda head_size: _choose(head_size, gpu), gpu)


def _choose(head_size: int, gpu: Gpu) -> Config:
    """Chooses the kernel's tiles. With half the queries, each fits in the 99 KB of the smallest cards."""
    queries, keys = _TILES[head_size]
    fits = Config(queries, keys).shared_bytes(head_size) <= gpu.shared_bytes
    return Config(queries if fits else queries // 2, keys)
