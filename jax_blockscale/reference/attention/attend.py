"""This module computes attention in plain JAX. It defines the operation and its derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.problems.attention import AttentionOperands, AttentionOptions, AttentionOutput, KVArray, KVView
from jax_blockscale.reference.attention import fp8, key_ranges
from jax_blockscale.reference.dequantize import dequantize

_BLOCK_LOGITS, _BLOCK_QUERIES = 2**26, 256  # the most logits and queries in a block


def attend(operands: AttentionOperands, options: AttentionOptions) -> AttentionOutput:
    """Computes attention a block of queries at a time, so that memory is linear in the length.

    Unless it `is_fp8`, a block takes only a range of keys around those that it sees.
    """
    view = KVView.of(operands, options)
    query, key, value = float_operands(operands, options, view)

    def on_keys(rows: jax.Array, visible: jax.Array, take: key_ranges.Take) -> AttentionOutput:
        logits = _logits(query[:, rows], take(key, 1), _bias(operands, rows, take), options, lax.Precision.HIGHEST)
        softmax = _Softmax.of(jnp.where(visible, logits, -jnp.inf), operands, options)
        out = _weighted_sum(softmax.weights, take(value, 1), lax.Precision.HIGHEST)
        return softmax.output(jnp.where(softmax.is_empty, 0, softmax.normalised(out)), operands)

    return _by_blocks(on_keys, operands, options, view)


def differentiable(operands: AttentionOperands, options: AttentionOptions, precision: lax.Precision) -> jax.Array:
    """Returns `attend`'s result for finite operands, in a form whose derivatives never cross a mask.

    A gradient multiplies the zeros of a hidden pair by its query and its key, and zero times infinity is NaN. So the
    matmuls take only finite elements, and a token that has any others gets a logit of NaN wherever it is not hidden.
    """
    view = KVView.of(operands, options)
    query, key, value = float_operands(operands, options, view)
    is_query_finite = jnp.isfinite(query).all(axis=-1).mT
    is_key_finite = jnp.isfinite(key).all(axis=-1) & jnp.isfinite(value).all(axis=-1)
    is_key_finite = is_key_finite.mT.repeat(query.shape[2] // key.shape[2], 1)
    query, key, value = map(_finite_part, (query, key, value))

    def on_keys(rows: jax.Array, visible: jax.Array, take: key_ranges.Take) -> AttentionOutput:
        bias = _bias(operands, rows, take)
        visible = visible if bias is None else visible & ~jnp.isneginf(bias)
        logits = _logits(query[:, rows], take(key, 1), bias, options, precision)
        logits += jnp.where(is_query_finite[:, :, rows, None] & take(is_key_finite, 2)[:, :, None], 0, jnp.nan)
        softmax = _Softmax.of(jnp.where(visible, logits, -jnp.inf), operands, options)
        probabilities = jnp.where(visible, softmax.normalised(softmax.weights), 0)
        return softmax.output(_weighted_sum(probabilities, take(value, 1), precision), operands)

    return _by_blocks(on_keys, operands, options, view).out


@jax.custom_jvp
def _finite_part(x: jax.Array) -> jax.Array:
    """Returns `x` with zeros for its infinities and NaNs, which keep their derivative."""
    return jnp.where(jnp.isfinite(x), x, 0)


_finite_part.defjvp(lambda primals, tangents: (_finite_part(primals[0]), tangents[0]))


def _by_blocks(
    on_keys: Callable[[jax.Array, jax.Array, key_ranges.Take], AttentionOutput],
    operands: AttentionOperands,
    options: AttentionOptions,
    view: KVView,
) -> AttentionOutput:
    """Joins the results, each `[B, N, rows, ...]`, of `on_keys(rows, visible, take)` for each block of queries."""
    (batch, queries, heads, _), keys = operands.query.shape, view.slots.shape[1]
    blocks = max(-(-queries // max(min(_BLOCK_LOGITS // max(batch * heads * keys, 1), _BLOCK_QUERIES), 1)), 1)
    size = -(-queries // blocks)

    def block(index: jax.Array) -> AttentionOutput:
        rows = jnp.minimum(index * size + jnp.arange(size), max(queries - 1, 0))
        visible = _is_visible(operands, view, rows)
        widths = key_ranges.widths(operands, options, size) if blocks > 1 else [keys]
        return key_ranges.on_narrowest(lambda take: on_keys(rows, take(visible, 3), take), visible, widths)

    def in_order(x: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, (0, 3), (1, 2)), 1, 3)[:, :queries]

    by_block = lax.map(jax.checkpoint(block), jnp.arange(blocks))  # so that a gradient keeps no block's logits
    return view.poison(AttentionOutput._make(map(in_order, by_block)))


def _bias(operands: AttentionOperands, rows: jax.Array, take: key_ranges.Take) -> jax.Array | None:
    if operands.bias is None:
        return None
    return take(_dense_rows(operands.bias, rows, len(operands.query)), 3).astype(jnp.float32)


def _logits(
    query: jax.Array, key: jax.Array, bias: jax.Array | None, options: AttentionOptions, precision: lax.Precision
) -> jax.Array:
    (batch, queries, heads, size), kv_heads = query.shape, key.shape[2]
    grouped = query.reshape(batch, queries, kv_heads, heads // kv_heads, size)
    logits = options.scale * lax.collapse(jnp.einsum("btkgh,bskh->bkgts", grouped, key, precision=precision), 1, 3)
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    return logits if bias is None else logits + bias


def _weighted_sum(weights: jax.Array, value: jax.Array, precision: lax.Precision) -> jax.Array:
    (batch, heads, queries, keys), kv_heads = weights.shape, value.shape[2]
    grouped = weights.reshape(batch, kv_heads, heads // kv_heads, queries, keys)
    return lax.collapse(jnp.einsum("bkgts,bskh->bkgth", grouped, value, precision=precision), 1, 3)


class _Softmax(NamedTuple):
    """A `_Softmax` has a block's weights, which are relative to `row_max`, and their `total` with the sink's."""

    weights: jax.Array
    row_max: jax.Array
    total: jax.Array
    is_empty: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, operands: AttentionOperands, options: AttentionOptions) -> "_Softmax":
        sinks = -jnp.inf if operands.sinks is None else _repeated(operands.sinks, len(logits))[..., None, None]
        row_max = jnp.maximum(logits.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min), sinks)
        row_max = lax.stop_gradient(row_max)
        weights = (fp8.exp if options.is_fp8 and logits.shape[-1] else jnp.exp)(logits - row_max)
        row_sum = weights.sum(axis=-1, keepdims=True)
        return cls(weights, row_max, row_sum + jnp.exp(sinks - row_max), row_sum == 0)

    def normalised(self, x: jax.Array) -> jax.Array:
        return x / jnp.where(self.is_empty, 1, self.total)

    def output(self, out: jax.Array, operands: AttentionOperands) -> AttentionOutput:
        log_sum_exp = lax.stop_gradient(jnp.log(self.total) + self.row_max)
        return AttentionOutput(out.astype(operands.query.dtype), log_sum_exp[..., 0])


def float_operands(
    operands: AttentionOperands, options: AttentionOptions, view: KVView
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the query, keys and values in float32, in the view's order, with zeros in slots that may hold anything.

    Latent keys are returned whole. With `options.is_fp8`, all three are as `fp8.fake_quantize_qkv` returns them.
    """
    indices = jnp.arange(view.slots.shape[1])[None]
    first = view.starts[:, :1] if options.is_ring and view.starts.size else 0
    is_used = ((first <= indices) & (indices < view.lengths[:, None]))[..., None, None]

    def in_view(leaf: jax.Array) -> jax.Array:
        return leaf[view.pages, :, view.slots] if options.is_cache else _repeated(leaf, len(operands.query))

    def decoded(kv: KVArray, channels: int) -> jax.Array:
        kv = jax.tree.map(in_view, kv)
        plain = dequantize(kv) if isinstance(kv, QuantizedArray) else kv.astype(jnp.float32)
        return jnp.where(is_used, plain[..., :channels], 0)

    query = jnp.where((view.starts < view.ends)[..., None, None], operands.query.astype(jnp.float32), 0)
    value = decoded(operands.value, options.value_size)
    if options.is_latent:
        key = jnp.concatenate([value, decoded(operands.key, query.shape[-1] - options.value_size)], axis=-1)
    else:
        key = decoded(operands.key, query.shape[-1])
    if options.is_fp8 and indices.size:
        return fp8.fake_quantize_qkv(query, key, value, view.lengths)
    return query, key, value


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
