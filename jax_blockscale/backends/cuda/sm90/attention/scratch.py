"""This module plans and writes the kernel of cc/kernels/common/attention/dequantize_kv.cuh."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda.device import Gpu
from jax_blockscale.backends.gpu.attention.codegen import Declarations, Problem
from jax_blockscale.backends.gpu.kernel import Kernel
from jax_blockscale.backends.gpu.sizes import ceil_div

_CHUNK, _DENSITY_TOKENS = 16, 64  # as in `KvScratch`
_MIN_READERS = 2048  # the queries of a GQA group, over all its heads, from which decoding a key only once pays
# Each token brings the fewest slots, or up to the most while the scratch stays within these bytes.
_FEWEST_SLOTS, _MOST_SLOTS, _MODEST_BYTES = 2, 16, 2**27
_WARPS, _RESIDENT_BLOCKS = 4, 4


@dataclasses.dataclass(frozen=True)
class KvScratch:
    """`KvScratch` describes the 16-bit copy of the visible keys and values that a flash kernel reads.

    Its fields after `problem` are those of the C++ struct.
    """

    problem: Problem
    density: int
    margin: int
    min_queries: int

    ARRAYS: ClassVar = "decoded_keys", "decoded_values"

    @classmethod
    def plan(cls, problem: Problem, margin: int) -> "KvScratch | None":
        """Returns the scratch for tiles of `margin` keys, or None if the flash kernel should decode every key."""
        min_queries = ceil_div(_MIN_READERS * problem.kv_heads, problem.heads)
        queries = problem.operands.query.shape[1]
        is_quantized = any(isinstance(kv, QuantizedArray) for kv in problem.operands[1:3])
        if not is_quantized or problem.is_recompute or queries < min_queries:
            return None
        slot_bytes = 2 * problem.kv_heads * (problem.head_size + problem.value_size)
        modest = _DENSITY_TOKENS * _MODEST_BYTES // (slot_bytes * _tokens(problem))
        allowed = min(max(modest, _DENSITY_TOKENS * _FEWEST_SLOTS), _DENSITY_TOKENS * _MOST_SLOTS)
        fewest = min_queries if problem.options.is_ragged else queries  # the tokens that bring a sequence its slots
        needed = ceil_div(_DENSITY_TOKENS * (problem.visible_keys(fewest) + margin + _CHUNK), fewest)
        return cls(problem, min(needed, allowed), margin, min_queries)

    @property
    def slots(self) -> int:
        return ceil_div(_tokens(self.problem) * self.density, _DENSITY_TOKENS * _CHUNK) * _CHUNK

    def declare(self, d: Declarations) -> str:
        """Returns the C++ `KvScratch`, for the kernel that fills the scratch or for a later one."""
        return d.parameters.struct(
            "KvScratch", slots=self.slots, density=self.density, margin=self.margin, min_queries=self.min_queries
        )

    def kernel(self, gpu: Gpu, earlier: list[Kernel]) -> Kernel:
        """Returns the kernel that fills the scratch, whose results have the names in `ARRAYS`."""
        p, d = self.problem, Declarations(self.problem, earlier)
        readers = d.reader(p.operands.key), d.reader(p.operands.value, p.value_size)
        arrays = [
            d.parameters.result(jax.ShapeDtypeStruct((1, p.kv_heads, self.slots, size), jnp.bfloat16), name)
            for name, size in zip(self.ARRAYS, (p.head_size, p.value_size), strict=True)
        ]
        body = f"dequantize_kv({', '.join(map(str, [d.problem(), self.declare(d), *readers, *arrays]))});"
        blocks = min(ceil_div(p.kv_heads * self.slots, _CHUNK * _WARPS), _RESIDENT_BLOCKS * gpu.multiprocessors)
        headers = ["common/attention/dequantize_kv.cuh"]
        return Kernel(
            "jbs_dequantize_kv", headers, body, blocks, 32 * _WARPS, d.parameters, d.features, _RESIDENT_BLOCKS
        )


def _tokens(problem: Problem) -> int:
    batch, queries = problem.operands.query.shape[:2]
    return batch * queries
