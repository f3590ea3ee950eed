"""Brings activations and float32 scales into the form that a mainloop reads."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.layouts import TILE_DEPTH
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda import arrays, conversions
from jax_blockscale.backends.cuda.launch import Kernel, Parameters
from jax_blockscale.backends.cuda.sm90.config import round_up
from jax_blockscale.backends.cuda.sm90.mainloop import GROUP_DEPTH
from jax_blockscale.backends.cuda.sm90.source import ARCHITECTURE, x_scales_by_group
from jax_blockscale.backends.interface import Conversion, MatmulProblem
from jax_blockscale.formats import SPECS, Format, Scale, Spec

_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)
_FOLD_THREADS = 128


def as_bfloat16(x: jax.Array, terms: int) -> jax.Array:
    """Padded to whole tiles. Two terms hold 16 bits of each value, and their tiles alternate."""
    x = pad_to(x, round_up(x.shape[-1], TILE_DEPTH))
    if x.dtype == jnp.bfloat16:
        return x
    x = x.astype(jnp.float32)
    is_finite = jnp.isfinite(x)
    # Unlike a pair of casts, XLA never removes this rounding.
    high = lax.reduce_precision(jnp.where(is_finite, jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX), x), 8, 7)
    parts = [high, jnp.where(is_finite, x - high, 0)][:terms]
    return merge_last(jnp.stack([split_last(part, TILE_DEPTH) for part in parts], axis=-2), 3).astype(jnp.bfloat16)


def as_e4m3(x: jax.Array | QuantizedArray, problem: MatmulProblem) -> tuple[Kernel | None, list[jax.Array]]:
    """Codes padded to whole groups, and float32 scales for each row or group: these arrays, or a kernel's on them."""
    assert isinstance(problem.x_type, Format)
    spec, depth = SPECS[problem.x_type], round_up(problem.depth, GROUP_DEPTH)
    if isinstance(x, QuantizedArray):
        data, scales, _ = x.to_packed()
    else:
        conversion = Conversion(spec, x.dtype, len(x), problem.tokens, problem.depth, is_transposed=False)
        kernel = conversions.quantize(conversion, spec.scale.rules[0], None, None, spec.scale is Scale.FLOAT32)
        if spec.scale is Scale.FLOAT32:
            return _as_prologue(kernel), [x]
        data, scales = kernel.compiled(ARCHITECTURE)(x)
    if spec.scale is Scale.FLOAT32:
        return None, [pad_to(data, depth), scales.mT if x_scales_by_group(problem) else scales]
    return _as_prologue(_fold(data, scales, spec, depth)), [data, scales]


def _as_prologue(kernel: Kernel) -> Kernel:
    body = f"allow_next_kernel();\n  {kernel.body}"
    return dataclasses.replace(kernel, headers=[*kernel.headers, "common/chain.cuh"], body=body)


def _fold(data: jax.Array, scales: jax.Array, spec: Spec, depth: int) -> Kernel:
    batch, tokens, blocks = scales.shape
    parameters = Parameters()
    arguments = (
        parameters.operand(data),
        parameters.operand(scales),
        parameters.result(jax.ShapeDtypeStruct((batch, tokens, depth), jnp.uint8)),
        parameters.result(jax.ShapeDtypeStruct((batch, tokens, 1), jnp.float32)),
        parameters.scalars("FoldedRows", (blocks, spec.blocks(depth))),
    )
    body = f"fold_row<{arrays.encoding(spec.element)}, {_FOLD_THREADS}>({', '.join(arguments)});"
    return Kernel("jbs_fold_rows", ["common/fold_rows.cuh"], body, batch * tokens, _FOLD_THREADS, parameters)
