"""Defines grouped-query attention (GQA), with or without a cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.layers.linear import Epilogue, K, Linear, N, Shard, joined, linear
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

Norm = Callable[[Weights, str, int, float], RMSNorm]


class Step(NamedTuple):
    """A `Step` says where the tokens of one pass stand in their sequences."""

    positions: jax.Array  # [batch, tokens]
    lengths: jax.Array | None  # how many of each sequence's tokens are not padding; None for all


class Attention(nnx.Module):
    """An `Attention` layer is causal. With a `window`, a query sees that many keys, its own included.

    Args:
        scale: the multiplier of the logits; by default, one over the root of the head size.
        has_bias: whether the queries, keys and values have biases.
        has_out_bias: whether the result has one; by default, as they do.
        head_norm: makes the norms of each head's query and key, if they have any.
    """

    def __init__(
        self,
        settings: Settings,
        weights: Weights,
        rope: Rope,
        window: int | None = None,
        *,
        scale: float | None = None,
        has_bias: bool = False,
        has_out_bias: bool | None = None,
        head_norm: Norm | None = None,
        has_sinks: bool = False,
    ) -> None:
        weights, width, size = weights.under("self_attn"), settings.hidden_size, settings.head_dim
        heads = settings.integer("num_attention_heads")
        if heads % (kv_heads := settings.integer("num_key_value_heads", heads)):
            settings.refuse("num_key_value_heads", f"that does not divide the {heads} query heads")
        self.kv_heads, self.head_dim, self.rope, self.window, self.scale = kv_heads, size, rope, window, scale
        self.dtype, self.precision = weights.dtype, weights.precision
        self.compute: str | None = None  # "fp8" multiplies in 8 bits where there is no cache

        outputs = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self.qkv = joined(weights, width, outputs, Shard(N, size), has_bias, paired_heads=None if head_norm else size)
        has_out_bias = has_bias if has_out_bias is None else has_out_bias
        self.out = linear(weights, "o_proj", heads * size, width, Shard(K, size), has_out_bias)
        epsilon = settings.number("rms_norm_eps")
        self.norms = nnx.List([head_norm(weights, f"{x}_norm", size, epsilon) for x in "qk"] if head_norm else [])
        self.sinks = nnx.data(weights.param("sinks", heads, dtype=jnp.float32) if has_sinks else None)

    def cache_options(self) -> dict[str, Any]:
        """Returns the arguments of `KVCache.create` that this layer decides."""
        return {"kv_heads": self.kv_heads, "head_dim": self.head_dim, "dtype": self.dtype, "window": self.window}

    @property
    def is_in_pairs(self) -> bool:
        """Tells whether the channels that RoPE rotates together are neighbours, in the queries and in the keys."""
        return self.qkv.columns.paired_heads is not None

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the queries and keys before RoPE, and the values."""
        query, key, value = self.qkv.each(x, self.head_dim)
        if self.norms:
            query, key = self.norms[0](query), self.norms[1](key)
        return query, key, value

    def __call__(
        self, x: jax.Array, step: Step, cache: jbs.KVCache | None, epilogue: Epilogue
    ) -> tuple[jax.Array, jbs.KVCache | None]:
        query, key, value = self._rotated(x, step)
        sinks = None if self.sinks is None else self.sinks[...]
        options: dict[str, Any] = {"scale": self.scale, "sinks": sinks, "precision": self.precision}
        if cache is None:
            window = None if self.window is None else (self.window - 1, 0)
            key, value = key.astype(self.dtype), value.astype(self.dtype)  # as a cache does; float32 would be slower
            attended = jbs.dot_product_attention(
                query, key, value, is_causal=True, local_window_size=window, compute=self.compute, **options
            )
        else:
            cache = cache.append(key, value, step.lengths)
            attended = cache.attend(query, query_lengths=step.lengths, **options)
        return self.out(jax.lax.collapse(attended, 2), epilogue), cache

    def _rotated(self, x: jax.Array, step: Step) -> Sequence[jax.Array]:
        """Returns the queries and keys after RoPE, and the values."""
        # An epilogue reads its sines for every head apart, which only a step of decoding can share among its layers.
        if isinstance(self.qkv, Linear) and self.is_in_pairs and x.shape[1] == 1:
            heads = sum(self.qkv.columns.widths[:2]) // self.head_dim
            return self.qkv.each(x, self.head_dim, self.rope.epilogue(step.positions, heads, self.kv_heads), self.dtype)
        query, key, value = self.project(x)
        query, key = (self.rope(each, step.positions, self.is_in_pairs) for each in (query, key))
        return query.astype(self.dtype), key, value
