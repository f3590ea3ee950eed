"""Attention in plain JAX, a block of queries at a time. It defines the operation and its derivatives."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.problems.attention import Attended, Call, Options, Rows, View
from jax_blockscale.reference.attention import fp8 as eight_bit
from jax_blockscale.reference.dequantize import dequantize

_BLOCK_LOGITS, _BLOCK_QUERIES = 2**26, 256  # at most


def attend(call: Call, options: Options, precision: lax.Precision = lax.Precision.HIGHEST) -> Attended:
    view = View.of(call, options)
    query, key, value = operands(call, options, view)
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    blocks = max(-(-queries // max(min(_BLOCK_LOGITS // max(batch * heads * keys, 1), _BLOCK_QUERIES), 1)), 1)
    size = -(-queries // blocks)
    einsum = functools.partial(jnp.einsum, precision=precision)

    @jax.checkpoint  # so that a gradient keeps no block's logits
    def block(index: jax.Array) -> Attended:
        rows = jnp.minimum(index * size + jnp.arange(size), max(queries - 1, 0))
        grouped = query[:, rows].reshape(batch, size, key.shape[2], heads // key.shape[2], query.shape[-1])
        logits = options.scale * lax.collapse(einsum("btkgh,bskh->bkgts", grouped, key), 1, 3)
        if options.soft_cap is not None:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        if call.bias is not None:
            logits += _dense_rows(call.bias, rows, batch).astype(jnp.float32)
        logits = jnp.where(_is_visible(call, view, rows), logits, -jnp.inf)

        sinks = -jnp.inf if call.sinks is None else _repeated(call.sinks, batch)[..., None, None]
        top = jnp.maximum(logits.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min), sinks)
        top = lax.stop_gradient(top)
        weights = (eight_bit.exp if options.is_fp8 and keys else jnp.exp)(logits - top)
        of_keys = weights.sum(axis=-1, keepdims=True)
        total = of_keys + jnp.exp(sinks - top)
        weights = weights.reshape(batch, *grouped.shape[2:4], size, keys)
        out = lax.collapse(einsum("bkgts,bskh->bkgth", weights, value), 1, 3)
        out = jnp.where(of_keys == 0, 0, out / jnp.where(of_keys == 0, 1, total))
        return Attended(out.astype(call.query.dtype), lax.stop_gradient(jnp.log(total) + top)[..., 0])

    def in_order(x: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, (0, 3), (1, 2)), 1, 3)[:, :queries]

    return view.poison(Attended._make(map(in_order, lax.map(block, jnp.arange(blocks)))))


def operands(call: Call, options: Options, view: View) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The query, keys and values in float32, in the view's order. Slots that may hold anything are zero."""
    indices = jnp.arange(view.slots.shape[1])[None]
    first = view.starts[:, :1] if options.is_ring and view.starts.size else 0
    is_used = ((first <= indices) & (indices < view.lengths[:, None]))[..., None, None]

    def in_view(leaf: jax.Array) -> jax.Array:
        return leaf[view.pages, :, view.slots] if options.is_cache else _repeated(leaf, len(call.query))

    def values(rows: Rows) -> jax.Array:
        rows = jax.tree.map(in_view, rows)
        plain = dequantize(rows) if isinstance(rows, QuantizedArray) else rows.astype(jnp.float32)
        return jnp.where(is_used, plain[..., : call.query.shape[-1]], 0)

    query = jnp.where((view.starts < view.ends)[..., None, None], call.query.astype(jnp.float32), 0)
    if options.is_fp8 and indices.size:
        return eight_bit.round_operands(query, values(call.key), values(call.value), view.lengths)
    return query, values(call.key), values(call.value)


def _is_visible(call: Call, view: View, rows: jax.Array) -> jax.Array:
    indices = jnp.arange(view.slots.shape[1])[None, None]
    visible = (view.starts[:, rows, None] <= indices) & (indices < view.ends[:, rows, None])
    if call.query_segments is not None and call.key_segments is not None:
        visible &= call.query_segments[:, rows, None] == call.key_segments[:, None]
    return visible[:, None] if call.mask is None else visible[:, None] & _dense_rows(call.mask, rows, len(visible))


def _dense_rows(dense: jax.Array, rows: jax.Array, batch: int) -> jax.Array:
    dense = dense if dense.shape[2] == 1 else dense[:, :, rows]
    return dense if len(dense) == 1 else _repeated(dense, batch)


def _repeated(x: jax.Array, batch: int) -> jax.Array:
    return x if len(x) == batch else lax.collapse(jnp.broadcast_to(x, (batch // len(x), *x.shape)), 0, 2)
