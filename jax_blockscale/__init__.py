"""Matmul, experts and attention on block-scaled arrays (MXFP4, NVFP4, MXFP8, block FP8) in JAX, without expanding them.

The names below are the public API. Every submodule is private.
"""

from jax_blockscale.array.from_packed import from_packed
from jax_blockscale.array.join import concatenate, interleave, stack
from jax_blockscale.array.pad import pad
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.formats import Format
from jax_blockscale.ops.activations import geglu, swiglu
from jax_blockscale.ops.attention import dot_product_attention
from jax_blockscale.ops.epilogue import apply_epilogue
from jax_blockscale.ops.explain import explain
from jax_blockscale.ops.kv_cache import KVCache
from jax_blockscale.ops.matmul import matmul
from jax_blockscale.ops.moe import moe
from jax_blockscale.ops.prepare import prepare, unprepare
from jax_blockscale.ops.quantize import dequantize, fake_quantize, quantize
from jax_blockscale.ops.ragged_dot import ragged_dot
from jax_blockscale.ops.report import KernelReport
from jax_blockscale.ops.scaled_matmul import scaled_matmul

__all__ = [
    "Format",
    "KVCache",
    "KernelReport",
    "QuantizedArray",
    "apply_epilogue",
    "concatenate",
    "dequantize",
    "dot_product_attention",
    "explain",
    "fake_quantize",
    "from_packed",
    "geglu",
    "interleave",
    "matmul",
    "moe",
    "pad",
    "prepare",
    "quantize",
    "ragged_dot",
    "scaled_matmul",
    "stack",
    "swiglu",
    "unprepare",
]
