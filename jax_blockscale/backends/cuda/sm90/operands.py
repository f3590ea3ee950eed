"""Brings activations and float32 scales into the form that a mainloop reads."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.layouts import TILE_DEPTH
from jax_blockscale.array.packed import merge_last, pad_to, split_last
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends.cuda import arrays
from jax_blockscale.backends.cuda.launch import Kernel, Parameters
from jax_blockscale.backends.cuda.sm90.config import round_up
from jax_blockscale.backends.cuda.sm90.mainloop import GROUP_DEPTH
from jax_blockscale.backends.cuda.sm90.source import ARCHITECTURE
from jax_blockscale.formats import SPECS, Scale, Spec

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


def as_e4m3(x: QuantizedArray) -> tuple[jax.Array, jax.Array]:
    """Its codes, padded to whole groups, and float32 scales for each row or group."""
    (data, scales, _), spec = x.to_packed(), SPECS[x.format]
    depth = round_up(data.shape[-1], GROUP_DEPTH)
    return (pad_to(data, depth), scales) if spec.scale is Scale.FLOAT32 else _fold(data, scales, spec, depth)


def _fold(data: jax.Array, scales: jax.Array, spec: Spec, depth: int) -> tuple[jax.Array, jax.Array]:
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
    kernel = Kernel("jbs_fold_rows", ["common/fold_rows.cuh"], body, batch * tokens, _FOLD_THREADS, parameters)
    folded, row_scales = kernel.launch(ARCHITECTURE, data, scales)
    return folded, row_scales
