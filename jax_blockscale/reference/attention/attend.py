"""This module computes attention in plain JAX. It defines the operation and its derivatives."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, KVArray, KVView
from jax_blockscale.reference.attention import fp8, key_ranges
from jax_blockscale.reference.dequantize import dequantize

_BLOCK_LOGITS, _BLOCK_QUERIES = 2**26, 256  # the most logits and queries in a block


def attend(
    operands: AttentionOperands, options: AttentionOptions, precision: lax.Precision = lax.Precision.HIGHEST
) -> AttentionOutput:
    """Computes attention a block of queries at a time, so that memory is linear in the length.

    Unless it `is_fp8`, a block takes only a range of keys around those that it sees.
    """
    view = KVView.of(operands, options)
    query, key, value = float_operands(operands, options, view)
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    blocks = max(-(-queries // max(min(_BLOCK_LOGITS // max(batch * heads * keys, 1), _BLOCK_QUERIES), 1)), 1)
    size = -(-queries // blocks)
    einsum = functools.partial(jnp.einsum, precision=precision)

    def block(index: jax.Array) -> AttentionOutput:
        rows = jnp.minimum(index * size + jnp.arange(size), max(queries - 1, 0))
        visible = _is_visible(operands, view, rows)
        widths = key_ranges.widths(operands, options, size) if blocks > 1 else [keys]
        return key_ranges.on_narrowest(functools.partial(on_keys, rows, visible), visible, widths)

    def on_keys(rows: jax.Array, visible: jax.Array, take: key_ranges.Take) -> AttentionOutput:
        grouped = query[:, rows].reshape(batch, size, key.shape[2], heads // key.shape[2], query.shape[-1])
        logits = options.scale * lax.collapse(einsum("btkgh,bskh->bkgts", grouped, take(key, 1)), 1, 3)
        if options.soft_cap is not None:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        if operands.bias is not None:
            logits += take(_dense_rows(operands.bias, rows, batch), 3).astype(jnp.float32)
        logits = jnp.where(take(visible, 3), logits, -jnp.inf)

        sinks = -jnp.inf if operands.sinks is None else _repeated(operands.sinks, batch)[..., None, None]
        row_max = jnp.maximum(logits.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min), sinks)
        row_max = lax.stop_gradient(row_max)
        weights = (fp8.exp if options.is_fp8 and keys else jnp.exp)(logits - row_max)
        row_sum = weights.sum(axis=-1, keepdims=True)
        total = row_sum + jnp.exp(sinks - row_max)
        weights = weights.reshape(batch, *grouped.shape[2:4], *weights.shape[2:])
        out = lax.collapse(einsum("bkgts,bskh->bkgth", weights, take(value, 1)), 1, 3)
        out = jnp.where(row_sum == 0, 0, out / jnp.where(row_sum == 0, 1, total))
        return AttentionOutput(out.astype(operands.query.dtype), lax.stop_gradient(jnp.log(total) + row_max)[..., 0])

    def in_order(x: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, (0, 3), (1, 2)), 1, 3)[:, :queries]

    by_block = lax.map(jax.checkpoint(block), jnp.arange(blocks))  # so that a gradient keeps no block's logits
    return view.poison(AttentionOutput._make(map(in_order, by_block)))


def float_operands(
    operands: AttentionOperands, options: AttentionOptions, view: KVView
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the query, keys and values in float32, in the view's order, with zeros in slots that may hold anything.

    With `options.is_fp8`, they are as `fp8.fake_quantize_qkv` returns them.
    """
    indices = jnp.arange(view.slots.shape[1])[None]
    first = view.starts[:, :1] if options.is_ring and view.starts.size else 0
    is_used = ((first <= indices) & (indices < view.lengths[:, None]))[..., None, None]

    def in_view(leaf: jax.Array) -> jax.Array:
        return leaf[view.pages, :, view.slots] if options.is_cache else _repeated(leaf, len(operands.query))

    def values(kv: KVArray) -> jax.Array:
        kv = jax.tree.map(in_view, kv)
        plain = dequantize(kv) if isinstance(kv, QuantizedArray) else kv.astype(jnp.float32)
        return jnp.where(is_used, plain[..., : operands.query.shape[-1]], 0)

    query = jnp.where((view.starts < view.ends)[..., None, None], operands.query.astype(jnp.float32), 0)
    if options.is_fp8 and indices.size:
        return fp8.fake_quantize_qkv(query, values(operands.key), values(operands.value), view.lengths)
    return query, values(operands.key), values(operands.value)


def _is_visible(operands: AttentionOperands, view: KVView, rows: jax.Array) -> jax.Array:
    """Returns booleans that broadcast to `[B, N, rows, S]`, and are true where a query in `rows` sees a key."""
    indices = jnp.arange(view.slots.shape[1])[None, None]
    visible = (view.starts[:, rows, None] <= indices) & (indices < view.ends[:, rows, None])
    if operands.query_segments is not None and operands.key_segments is not None:
        visible &= operands.query_segments[:, rows, None] == operands.key_segments[:, None]
    return (
        visible[:, None] if operands.mask is None else visible[:, None] & _dense_rows(operands.mask, rows, len(visible))
    )


def _dense_rows(dense: jax.Array, rows: jax.Array, batch: int) -> jax.Array:
    dense = dense if dense.shape[2] == 1 else dense[:, :, rows]
    return dense if len(dense) == 1 else _repeated(dense, batch)


def _repeated(x: jax.Array, batch: int) -> jax.Array:
    return x if len(x) == batch else lax.collapse(jnp.broadcast_to(x, (batch // len(x), *x.shape)), 0, 2)
