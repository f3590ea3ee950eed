"""Defines a decoder-only language model in Flax NNX: all that llama.py and gpt_oss.py have in common.

The residual stream is float32, and each matmul that writes to it adds it in its epilogue.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from config import Config, Rope
from flax import nnx
from weights import Weights

import jax_blockscale as jbs
from jax_blockscale.nnx import Linear

# Passing a model's hundreds of arrays can take the host longer than one step takes a GPU.
STEPS_PER_CALL = 4


class RMSNorm(nnx.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.scale, self.epsilon = nnx.Param(weights.take("weight")), config.norm_epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = jax.lax.broadcast_to_rank(self.scale[...], x.ndim)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * scale


def rotate(rope: Rope, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies RoPE to `[batch, tokens, heads, size]`. Channel i rotates with channel i + size / 2."""
    frequencies = np.outer([-1, 1], rope.frequencies).astype(np.float32)  # the sign of the sine, for each half
    angles, halves = positions[..., None, None, None] * frequencies[None, None, None], x.reshape(*x.shape[:-1], 2, -1)
    return rope.gain * (halves * jnp.cos(angles) + halves[..., ::-1, :] * jnp.sin(angles)).reshape(x.shape)


class Attention(nnx.Module):
    def __init__(self, config: Config, weights: Weights, window: int | None) -> None:
        self.config, self.window, self.dtype = config, window, weights.dtype
        self.compute: str | None = None  # "fp8" for 8-bit attention where there is no cache
        self.qkv, self.out = weights.linear("q_proj", "k_proj", "v_proj"), weights.linear("o_proj")
        self.sinks = nnx.data(nnx.Param(weights.take("sinks").astype(jnp.float32)) if "sinks" in weights else None)
        self.norms = nnx.List(
            RMSNorm(config, weights.under(n)) for n in ("q_norm", "k_norm") if f"{n}.weight" in weights
        )

    def __call__(
        self, x: jax.Array, residual: jax.Array, positions: jax.Array, cache: jbs.KVCache | None
    ) -> tuple[jax.Array, jbs.KVCache | None]:
        config, (batch, tokens, _) = self.config, x.shape
        heads = self.qkv(x).reshape(batch, tokens, -1, config.head_size)
        query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
        if self.norms:
            query, key = self.norms[0](query), self.norms[1](key)
        query, key = rotate(config.rope, query, positions).astype(self.dtype), rotate(config.rope, key, positions)

        sinks = None if self.sinks is None else self.sinks[...]
        if cache is None:
            window = None if self.window is None else (self.window - 1, 0)
            key, value = key.astype(self.dtype), value.astype(self.dtype)  # as a cache does; float32 would be slower
            attended = jbs.dot_product_attention(
                query, key, value, is_causal=True, local_window_size=window, sinks=sinks, compute=self.compute
            )
        else:
            cache = cache.append(key, value)
            attended = cache.attend(query, sinks=sinks)
        return self.out(attended.reshape(batch, tokens, -1), epilogue=lambda y: residual + y), cache


FeedForward = Callable[[jax.Array, jax.Array], jax.Array]  # takes the normalized input and the residual


class Block(nnx.Module):
    def __init__(self, config: Config, weights: Weights, window: int | None, mlp: FeedForward) -> None:
        self.attention_norm = RMSNorm(config, weights.under("input_layernorm"))
        self.attention = Attention(config, weights.under("self_attn"), window)
        self.mlp_norm, self.mlp = RMSNorm(config, weights.under("post_attention_layernorm")), mlp

    @jax.jit  # so that layers of the same structure are traced once
    def __call__(
        self, hidden: jax.Array, positions: jax.Array, cache: jbs.KVCache | None
    ) -> tuple[jax.Array, jbs.KVCache | None]:
        hidden, cache = self.attention(self.attention_norm(hidden), hidden, positions, cache)
        return self.mlp(self.mlp_norm(hidden), hidden), cache


class Decoder(nnx.Module):
    def __init__(self, config: Config, weights: Weights, make_mlp: Callable[[Config, Weights], FeedForward]) -> None:
        self.config, self.embedding = config, nnx.Param(weights.take("model.embed_tokens.weight"))
        self.blocks = nnx.List[Block]()
        for index, window in enumerate(config.windows):
            layer = weights.under(f"model.layers.{index}")
            self.blocks.append(Block(config, layer, window, make_mlp(config, layer.under("mlp"))))
        self.norm = RMSNorm(config, weights.under("model.norm"))
        is_tied = config.ties_head and "lm_head.weight" not in weights
        head = self.embedding[...] if is_tied else weights.take("lm_head.weight")
        # On a CPU, XLA would widen a bfloat16 head again for every token.
        dtype = jnp.float32 if jax.default_backend() == "cpu" else weights.dtype
        kernel = head.T if isinstance(head, jbs.QuantizedArray) else head.T.astype(dtype)
        self.head = Linear.from_weights(kernel, dtype=dtype, preferred_element_type=jnp.float32)

    def __call__(self, tokens: jax.Array | np.ndarray) -> jax.Array:
        """Returns the logits for `[batch, tokens]` token ids."""
        return self.head(self.norm(self.hidden(tokens, [None] * len(self.blocks))[0]))

    def hidden(self, tokens: jax.Array | np.ndarray, caches: Sequence[jbs.KVCache | None]) -> tuple[jax.Array, list]:
        """Returns the last block's output, and the caches with `tokens` appended."""
        hidden, appended = self.embedding[tokens].astype(jnp.float32), []
        positions = jnp.arange(tokens.shape[1])[None] + (0 if caches[0] is None else caches[0].lengths[:, None])
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden, cache = block(hidden, positions, cache)
            appended.append(cache)
        return hidden, appended

    def empty_caches(self, batch: int, prompt: int, limit: int, format: str | None) -> list[jbs.KVCache]:
        """Returns a cache for each layer, for `prompt` tokens and `limit` more. A layer with a window keeps a ring."""
        heads = self.config.kv_heads, self.config.head_size
        return [
            jbs.KVCache.create(
                batch, prompt + (layer.window or limit), *heads, format, dtype=layer.dtype, window=layer.window
            )
            for layer in (block.attention for block in self.blocks)
        ]

    def next_tokens(self, tokens: jax.Array | np.ndarray, caches: list[jbs.KVCache]) -> tuple[jax.Array, list]:
        """Returns the likeliest `[batch, 1]` tokens after each sequence's cache and `tokens`, and the new caches."""
        hidden, caches = self.hidden(tokens, caches)
        return self.head(self.norm(hidden[:, -1:])).argmax(axis=-1), caches

    def decode(self, tokens: jax.Array, caches: list[jbs.KVCache]) -> Iterator[np.ndarray]:
        """Yields `tokens` and all that follow them. It donates `caches`, and stays one call ahead of its reader."""
        leaves, structure = jax.tree.flatten(self)  # flattening is slow, so it is done once
        ready = tokens[None]
        while True:
            (tokens, caches), following = _steps(structure, leaves, tokens, caches)
            yield from np.asarray(ready)
            ready = following

    def generate(self, prompt: Sequence[int], limit: int, cache_format: str | None = "mxfp8") -> Iterator[int]:
        """Yields the likeliest next token, up to `limit` times or until an end token."""
        first = self.next_tokens(np.array([prompt]), self.empty_caches(1, len(prompt), limit, cache_format))
        for _, tokens in zip(range(limit), self.decode(*first), strict=False):
            if (token := tokens.item()) in self.config.end_tokens:
                return
            yield token

    def perplexity(self, sequences: Iterable[np.ndarray], cache_format: str | None = None) -> float:
        """Returns the perplexity. With a `cache_format`, attention reads its keys and values from such a cache."""
        means = []
        for tokens in sequences:
            caches = self.empty_caches(1, len(tokens), 0, cache_format) if cache_format else [None] * len(self.blocks)
            means.append(float(loss(self.head(self.norm(self.hidden(tokens[None], caches)[0])), tokens[None])))
        return float(np.exp(np.mean(means)))

    @property
    def layer_bytes(self) -> int:
        """Returns the size of the blocks' matrices."""
        weights = (variable.get_value() for _, variable in nnx.to_flat_state(nnx.state(self.blocks)))
        return sum(weight.nbytes for weight in weights if weight.ndim > 1)


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="caches")
def _steps(structure: Any, leaves: list[jax.Array], tokens: jax.Array, caches: list[jbs.KVCache]) -> Any:
    def step(state: Any, _: None) -> Any:
        state = structure.unflatten(leaves).next_tokens(*state)
        return state, state[0]

    return jax.lax.scan(step, (tokens, caches), length=STEPS_PER_CALL)


@jax.jit
def loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns the mean cross entropy of each token, given those before it."""
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], axis=-1).mean()
