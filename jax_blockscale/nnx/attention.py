"""Defines `MultiHeadAttention`, the NNX layer on `dot_product_attention` and `KVCache`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_blockscale import checks, flax_common
from jax_blockscale.formats import Format, as_activation_format
from jax_blockscale.nnx.convert import adopt
from jax_blockscale.ops.attention.flax_fn import attend_as_flax
from jax_blockscale.ops.epilogue.api import Epilogue, check_callable
from jax_blockscale.ops.kv_cache.cache import KVCache
from jax_blockscale.ops.matmul.recipe import Recipe

_REPLACED = ("attention_fn", "qkv_dot_general", "out_dot_general", "qkv_dot_general_cls", "out_dot_general_cls")


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`MultiHeadAttention` is Flax's layer on `matmul` and `dot_product_attention`. It decodes from a `KVCache`.

    Args:
        format: for serving: the four projections' kernels are quantized, prepared and frozen.
        input_format: quantizes the projections' inputs too, as in `matmul`.
        recipe: for training: how the projections and their gradients are quantized, as in `Linear`.
        epilogue: a function that is fused into the output projection. It must keep the shape.
        cache_format: the format of the keys and values that decoding stores; None leaves them unquantized.
        window: how many keys a query sees, its own included. It makes the layer causal.
        use_sinks: learns a logit for each head that joins the softmax's denominator.
        logits_soft_cap: caps the logits, as in `dot_product_attention`.
        compute: "fp8" multiplies in 8 bits, as in `dot_product_attention`. Decoding does not use it.
        rotary: a function that embeds `[..., T]` positions in `[..., T, heads, head_dim]` queries or keys:
            `rotary(x, positions)`.
        **options: the arguments of `flax.nnx.MultiHeadAttention`, except `attention_fn` and the `dot_general`s.

    >>> layer = MultiHeadAttention(2, 64, format="mxfp4", cache_format="mxfp8", decode=True, rngs=nnx.Rngs(0))
    >>> layer.init_cache((1, 16, 64))
    >>> layer(jnp.ones((1, 5, 64))).shape, layer.cache.lengths
    ((1, 5, 64), Array([5], dtype=int32))
    """

    _promotes_cache = False  # whether the inputs' dtype, which `init_cache` cannot know, may widen the cache

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *sizes: int | None,
        format: Format | str | None = None,
        input_format: Format | str | None = None,
        recipe: Recipe | str | None = None,
        epilogue: Epilogue | None = None,
        cache_format: Format | str | None = None,
        window: int | None = None,
        use_sinks: bool = False,
        logits_soft_cap: float | None = None,
        compute: str | None = None,
        rotary: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        formats = flax_common.Formats.checked(format, input_format, recipe)
        check_callable(epilogue)
        if replaced := [name for name in _REPLACED if name in options]:
            raise TypeError(f"this layer has its own kernels, and takes no {replaced[0]}")
        if window is not None and checks.integer(window, "window") < 1:
            raise ValueError(f"window={window} must be at least 1, or None")
        super().__init__(num_heads, in_features, *sizes, rngs=rngs, **options)
        for projection in (self.query, self.key, self.value, self.out):
            adopt(projection, formats, rngs)
        self.epilogue, self.rotary = epilogue, rotary
        self.cache_format = None if cache_format is None else as_activation_format(cache_format, "cache_format")
        self.window, self.logits_soft_cap, self.compute = window, logits_soft_cap, compute
        self.sinks = nnx.Param(jnp.zeros(num_heads, self.param_dtype)) if use_sinks else nnx.data(None)
        self.cache: nnx.Cache[KVCache] | None = nnx.data(None)

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None, **options: Any) -> None:
        """Makes an empty `cache` for inputs of `[batch..., capacity, features]`.

        Without a `cache_format`, the cache stores `dtype`. By default that is the dtype of the layer's keys: the
        layer's `dtype`, or else that of its weights promoted with that of its inputs. `options` are `KVCache.create`'s
        `page_size` and `num_pages`. With a `window` that fits the capacity, the cache is a ring, which need only cover
        the window and one call's tokens.

        >>> layer = MultiHeadAttention(2, 64, cache_format="mxfp8", rngs=nnx.Rngs(0))
        >>> layer.init_cache((3, 16, 64))
        >>> layer.cache.capacity, layer.cache.lengths
        (16, Array([0, 0, 0], dtype=int32))
        """
        *batch, capacity, _ = input_shape
        sizes = math.prod(batch), capacity, self.num_kv_heads, self.head_dim
        # A window wider than the capacity masks none of the tokens that fit, and a ring would lose needed keys.
        window = self.window if self.window is not None and self.window <= capacity else None
        self._promotes_cache = self.cache_format is None and dtype is None and self.dtype is None
        if self.cache_format is None:
            choices = dtype, self.dtype, self.key.kernel.get_value().dtype
            options["dtype"] = next(choice for choice in choices if choice is not None)
        self.cache = nnx.Cache(KVCache.create(*sizes, self.cache_format, window=window, **options))

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: Any = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: jax.Array | None = None,
        lengths: ArrayLike | None = None,
        epilogue: Epilogue | None = None,
    ) -> jax.Array:
        """Attends as Flax's layer does, except that decoding takes any number of tokens, is causal and takes no `mask`.

        Args:
            input_positions: the `[..., T]` positions for `rotary`. By default tokens follow those in the cache.
            lengths: `[batch...]`: how many of each sequence's tokens count, where they are padded on the right.
                They mask the keys too, unless `inputs_k` is another array than `inputs_q`: give that a `mask`.
            epilogue: a function that runs after the layer's own epilogue, as in `Linear`.

        >>> layer = MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 5, 64)), is_causal=True, lengths=jnp.array([5, 3])).shape
        (2, 5, 64)
        """
        if inputs_k is None and inputs_v is not None:
            raise ValueError("inputs_v needs inputs_k; to give one array for both, pass it as inputs_k")
        if sow_weights or (
            self.dropout_rate > 0 and not (self.deterministic if deterministic is None else deterministic)
        ):
            raise ValueError("dropout_rate and sow_weights need the attention weights, which the kernels never hold")
        inputs_k = inputs_q if inputs_k is None else inputs_k
        query, key = self.query(inputs_q, qkv_sharding), self.key(inputs_k, qkv_sharding)
        value = self.value(inputs_k if inputs_v is None else inputs_v, qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)

        decodes = self.decode if decode is None else decode
        counts = None if lengths is None else checks.index_array(lengths, "lengths").ravel()
        starts = self._cache().lengths.reshape(*query.shape[:-3], 1) if decodes else 0
        query, key = (self._rotated(x, input_positions, starts) for x in (query, key))
        sinks = None if self.sinks is None else self.sinks[...]
        options: dict[str, Any] = {"sinks": sinks, "logits_soft_cap": self.logits_soft_cap, "precision": self.precision}
        if decodes:
            if mask is not None:
                raise ValueError("decoding takes no mask: it is causal, and lengths says which tokens are padding")
            attended = self._decode(query, key, value, counts, options)
        else:
            window = None if self.window is None else (self.window - 1, 0)
            options |= {"query_seq_lengths": counts, "key_value_seq_lengths": counts if inputs_k is inputs_q else None}
            options |= {"is_causal": is_causal, "local_window_size": window, "compute": self.compute}
            attended = attend_as_flax(query, key, value, mask=mask, **options)
        return self.out(attended, out_sharding, epilogue=flax_common.composed(self.epilogue, epilogue))  # type: ignore[call-arg]

    def _cache(self) -> KVCache:
        if self.cache is None:
            raise ValueError("decoding needs a cache; call init_cache first")
        return self.cache.get_value()

    def _rotated(self, x: jax.Array, positions: jax.Array | None, starts: jax.Array | int) -> jax.Array:
        if self.rotary is None:
            if positions is not None:
                raise ValueError("input_positions is for a layer that was given a rotary function")
            return x
        if positions is None:
            positions = starts + jnp.broadcast_to(jnp.arange(x.shape[-3]), x.shape[:-2])
        return self.rotary(x, positions).astype(x.dtype)

    def _decode(
        self, query: jax.Array, key: jax.Array, value: jax.Array, counts: jax.Array | None, options: dict[str, Any]
    ) -> jax.Array:
        assert self.cache is not None
        if key.shape[-3] != query.shape[-3]:
            raise ValueError(
                f"decoding takes a key for each query, not {key.shape[-3]} for {query.shape[-3]}; to attend to a "
                "memory, pass decode=False"
            )
        queries, keys, values = (x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (query, key, value))
        cache = self._cache()
        if self._promotes_cache and cache.format is None:
            cache = _widened(cache, jnp.result_type(cache.dtype, keys, values))
        cache = cache.append(keys, values, counts)
        self.cache.set_value(cache)
        return cache.attend(queries, query_lengths=counts, **options).reshape(query.shape)


def _widened(cache: KVCache, dtype: Any) -> KVCache:
    """Casts the keys and values of an unquantized cache to `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype == cache.dtype != dtype else leaf, cache)
