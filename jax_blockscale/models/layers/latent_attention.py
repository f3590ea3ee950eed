"""Defines multi-head latent attention (MLA), whose cache holds one short vector for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.layers.attention import Step
from jax_blockscale.models.layers.linear import WHOLE, Epilogue, K, N, Shard, joined, linear
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.rope import Rope
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

_EPSILON = 1e-6  # of the two inner norms, whatever `rms_norm_eps` says


class LatentAttention(nnx.Module):
    """A `LatentAttention` layer derives every head's key and value from one latent vector, by the matrix `kv_up`.

    A key also has a few channels that carry RoPE, which all heads share. With a cache, the layer never expands the
    latents: it applies `kv_up`'s keys to the queries, attends over the latents, and applies its values to the result.
    """

    def __init__(self, settings: Settings, weights: Weights, rope: Rope) -> None:
        weights, width, has_bias = weights.under("self_attn"), settings.hidden_size, settings.flag("attention_bias")
        heads, query_rank = settings.integer("num_attention_heads"), settings.optional_integer("q_lora_rank")
        settings.require(num_key_value_heads=heads)
        self.rank, self.rope_dim = settings.integer("kv_lora_rank"), settings.integer("qk_rope_head_dim")
        self.plain_dim, value_dim = settings.integer("qk_nope_head_dim"), settings.integer("v_head_dim")
        key_dim = self.plain_dim + self.rope_dim
        self.heads, self.rope, self.is_interleaved = heads, rope, settings.flag("rope_interleave")
        self.scale, self.dtype, self.precision = rope.softmax_gain * key_dim**-0.5, weights.dtype, weights.precision

        latent = {"kv_a_proj_with_mqa": self.rank + self.rope_dim}
        if query_rank is None:
            settings.require(attention_bias=False)
            self.down = joined(weights, width, {"q_proj": heads * key_dim} | latent, Shard(N, key_dim))
            self.query_norm = self.query_up = nnx.data(None)
        else:
            self.down = joined(weights, width, {"q_a_proj": query_rank} | latent, WHOLE, has_bias)
            self.query_norm = RMSNorm(weights, "q_a_layernorm", query_rank, _EPSILON)
            self.query_up = linear(weights, "q_b_proj", query_rank, heads * key_dim, Shard(N, key_dim))
        self.latent_norm = RMSNorm(weights, "kv_a_layernorm", self.rank, _EPSILON)
        size = self.plain_dim + value_dim
        self.kv_up = linear(weights, "kv_b_proj", self.rank, heads * size, Shard(N, size))
        self.out = linear(weights, "o_proj", heads * value_dim, width, Shard(K, value_dim), has_bias)

    def cache_options(self) -> dict[str, Any]:
        """Returns the arguments of `KVCache.create` that this layer decides."""
        sizes = {"kv_heads": 1, "head_dim": self.rank + self.rope_dim, "value_dim": self.rank}
        return sizes | {"dtype": self.dtype, "latent": True}

    def __call__(
        self, x: jax.Array, step: Step, cache: jbs.KVCache | None, epilogue: Epilogue
    ) -> tuple[jax.Array, jbs.KVCache | None]:
        query, latent = (each[..., 0] for each in self.down.each(x, 1))
        if self.query_norm is not None and self.query_up is not None:
            query = self.query_up(self.query_norm(query))
        query, query_rope = jnp.split(self._by_head(query), [self.plain_dim], axis=-1)
        latent, key_rope = jnp.split(latent, [self.rank], axis=-1)
        query_rope, key_rope = self._rotate(query_rope, step), self._rotate(key_rope[:, :, None], step)
        latent = self.latent_norm(latent)

        options: dict[str, Any] = {"scale": self.scale, "precision": self.precision}
        if cache is None:
            key, value = jnp.split(self._by_head(self.kv_up(latent)), [self.plain_dim], axis=-1)
            query, key = self._side_by_side(query, query_rope), self._side_by_side(key, key_rope)
            attended = jbs.dot_product_attention(query, key, value.astype(self.dtype), is_causal=True, **options)
        else:
            to_keys, to_values = jnp.split(self._by_head(self.kv_up.plain_kernel()), [self.plain_dim], axis=-1)
            query = jnp.einsum("bthd,rhd->bthr", query.astype(self.dtype), to_keys, precision=self.precision)
            cache = cache.append(jnp.concatenate([latent[:, :, None], key_rope], axis=-1), None, step.lengths)
            attended = cache.attend(self._side_by_side(query, query_rope), query_lengths=step.lengths, **options)
            attended = jnp.einsum("bthr,rhd->bthd", attended, to_values, precision=self.precision)
        return self.out(jax.lax.collapse(attended, 2), epilogue), cache

    def _by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, -1)

    def _side_by_side(self, plain: jax.Array, rotated: jax.Array) -> jax.Array:
        """Joins the two kinds of channel. Adding zeros gives both the same heads, sharded alike."""
        rotated += jnp.zeros_like(plain[..., :1], rotated.dtype)
        plain += jnp.zeros_like(rotated[..., :1], plain.dtype)
        return jnp.concatenate([plain.astype(self.dtype), rotated.astype(self.dtype)], axis=-1)

    def _rotate(self, x: jax.Array, step: Step) -> jax.Array:
        """Applies RoPE. Neighbouring channels that rotate together are reordered, in queries and keys alike."""
        halves = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1) if self.is_interleaved else x
        return self.rope(halves, step.positions)
