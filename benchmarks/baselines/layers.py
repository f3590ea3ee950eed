"""Defines a transformer's operations as JAX users write them, under the signatures of this package's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

ElementWise = Callable[[jax.Array], jax.Array]


def matmul(
    x: jax.Array,
    w: jax.Array,
    *,
    bias: jax.Array | None = None,
    epilogue: ElementWise = lambda y: y,
    out_dtype: Any = None,
    **unused: None,
) -> jax.Array:
    return epilogue(x @ w if bias is None else x @ w + bias).astype(out_dtype or x.dtype)


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    is_causal: bool,
    local_window_size: tuple[int, int] | None,
    sinks: jax.Array | None,
    **unused: None,
) -> jax.Array:
    """Runs on cuDNN, or on XLA if there are sinks, which `jax.nn.dot_product_attention` does not take."""
    if sinks is None:
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=is_causal, local_window_size=local_window_size, implementation="cudnn"
        )
    batch, tokens, kv_heads, size = key.shape
    distances = jnp.arange(tokens)[:, None] - jnp.arange(tokens)
    left, right = local_window_size or (tokens, tokens)
    is_visible = (distances <= left) & (-distances <= (0 if is_causal else right))
    logits = jnp.einsum("btgns,bugs->bgntu", query.reshape(batch, tokens, kv_heads, -1, size), key)
    logits = jnp.where(is_visible, logits.astype(jnp.float32) * size**-0.5, -jnp.inf)
    total = jnp.logaddexp(jax.nn.logsumexp(logits, axis=-1, keepdims=True), sinks.reshape(kv_heads, -1, 1, 1))
    return jnp.einsum("bgntu,bugs->btgns", jnp.exp(logits - total).astype(value.dtype), value).reshape(query.shape)


def moe(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    expert_ids: jax.Array,
    expert_weights: jax.Array,
    *,
    activation: ElementWise,
    gate_up_bias: jax.Array,
    down_bias: jax.Array,
    **unused: None,
) -> jax.Array:
    ids = expert_ids.ravel()
    order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=len(down))
    rows = lax.collapse(x, 0, -1)[order // expert_ids.shape[-1]]
    hidden = activation(lax.ragged_dot(rows, gate_up, sizes) + gate_up_bias[ids[order]])
    results = lax.ragged_dot(hidden, down, sizes) + down_bias[ids[order]]
    by_choice = results[jnp.argsort(order)].reshape(*expert_ids.shape, -1)
    return (by_choice * expert_weights[..., None]).sum(axis=-2).astype(x.dtype)
