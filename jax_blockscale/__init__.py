"""This package runs matmul, experts and attention on block-scaled arrays in JAX, without expanding them.

The formats include MXFP4, NVFP4, MXFP8 and block FP8. The names below are the public API, with the Flax layers in
`jax_blockscale.nnx` and `jax_blockscale.linen`, and whole models in `jax_blockscale.models`. Those three need Flax, so
they are imported on demand: `from jax_blockscale import nnx`. Every other submodule is private. Start reading at
ops/matmul/api.py.

    formats.py, array/     the table of formats; `QuantizedArray` and its layouts
    problems/              the data types that operations, the reference and back ends share
    reference/             the definition of each operation, in plain JAX
    fusion/                the compiler from an epilogue function to a program that a kernel runs
    sharding/              the rules by which an operation runs on each shard
    backends/              planning, compiling and launching the CPU and GPU kernels
    ops/                   the public operations: argument checks, primitives and derivatives
    transforms/            `intercept` and `quantize_params`, which run any traced model on packed weights
    checkpoints/           `load`, `save` and `Checkpoint`
    nnx/, linen/           the Flax layers
    models/                language models on the public API, from a checkpoint to text
    cli/, selftest/        the `jax-blockscale` command, and the checks that it runs
"""

from jax_blockscale import _pickles
from jax_blockscale.array.from_packed import from_packed
from jax_blockscale.array.join import concatenate, interleave, stack
from jax_blockscale.array.pad import pad
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.checkpoints.checkpoint import Checkpoint
from jax_blockscale.checkpoints.load import load
from jax_blockscale.checkpoints.save import save
from jax_blockscale.export import export_checks
from jax_blockscale.formats import Format
from jax_blockscale.ops.attention.api import dot_product_attention
from jax_blockscale.ops.attention.flax_fn import make_attention_fn
from jax_blockscale.ops.core.report import KernelReport
from jax_blockscale.ops.epilogue.activations import geglu, swiglu
from jax_blockscale.ops.epilogue.api import apply_epilogue
from jax_blockscale.ops.explain import explain
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.kv_cache.conditioning import KeyConditioning
from jax_blockscale.ops.kv_cache.pool import KVPool
from jax_blockscale.ops.matmul.api import matmul
from jax_blockscale.ops.matmul.dot_general import dot_general, make_dot_general
from jax_blockscale.ops.matmul.einsum import einsum
from jax_blockscale.ops.matmul.ragged_dot import ragged_dot
from jax_blockscale.ops.matmul.recipe import Recipe
from jax_blockscale.ops.matmul.reduce_scatter import matmul_reduce_scatter
from jax_blockscale.ops.matmul.scaled_matmul import scaled_matmul
from jax_blockscale.ops.moe.api import moe
from jax_blockscale.ops.moe.router import Router
from jax_blockscale.ops.overlap.api import overlap
from jax_blockscale.ops.placement import device_put, partition_specs
from jax_blockscale.ops.quantize.api import dequantize, fake_quantize, quantize
from jax_blockscale.ops.quantize.prepare import prepare, unprepare
from jax_blockscale.ops.quantize.take import take
from jax_blockscale.ops.ragged_attention.api import ragged_paged_attention
from jax_blockscale.transforms.calibration.api import LayerError, calibrate
from jax_blockscale.transforms.intercept import intercept
from jax_blockscale.transforms.quantize_params import quantize_params

__all__ = [
    "Checkpoint",
    "Format",
    "KVCache",
    "KVPool",
    "KernelReport",
    "KeyConditioning",
    "LayerError",
    "QuantizedArray",
    "Recipe",
    "Router",
    "apply_epilogue",
    "calibrate",
    "concatenate",
    "dequantize",
    "device_put",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "export_checks",
    "fake_quantize",
    "from_packed",
    "geglu",
    "intercept",
    "interleave",
    "load",
    "make_attention_fn",
    "make_dot_general",
    "matmul",
    "matmul_reduce_scatter",
    "moe",
    "overlap",
    "pad",
    "partition_specs",
    "prepare",
    "quantize",
    "quantize_params",
    "ragged_dot",
    "ragged_paged_attention",
    "save",
    "scaled_matmul",
    "stack",
    "swiglu",
    "take",
    "unprepare",
]

_pickles.publish(__name__, __all__)
_pickles.restore_old_names()
