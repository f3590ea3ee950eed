"""Defines the decoder-only transformer that every family is."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models.key_statistics import KeyStatistics
from jax_blockscale.models.layers.attention import Attention, Norm, Step
from jax_blockscale.models.layers.experts import MixtureOfExperts
from jax_blockscale.models.layers.latent_attention import LatentAttention
from jax_blockscale.models.layers.mlp import MLP
from jax_blockscale.models.layers.norm import RMSNorm
from jax_blockscale.models.layers.table import Table
from jax_blockscale.models.settings import Settings
from jax_blockscale.models.weights import Weights

Ids = jax.Array | np.ndarray


class Block(nnx.Module):
    """A `Block` adds attention and then a feed-forward layer to the residual stream, each after a norm."""

    def __init__(
        self,
        settings: Settings,
        weights: Weights,
        attention: Attention | LatentAttention,
        mlp: MLP | MixtureOfExperts,
        norm: Norm = RMSNorm,
        mlp_norm_name: str = "post_attention_layernorm",
    ) -> None:
        sizes = settings.hidden_size, settings.number("rms_norm_eps")
        self.attention_norm, self.attention = norm(weights, "input_layernorm", *sizes), attention
        self.mlp_norm, self.mlp = norm(weights, mlp_norm_name, *sizes), mlp

    def __call__(self, x: jax.Array, step: Step, cache: jbs.KVCache | None) -> tuple[jax.Array, jbs.KVCache | None]:
        attended, cache = self.attention(self.attention_norm(x), step, cache, lambda y: x + y)
        return self.mlp(self.mlp_norm(attended), lambda y: attended + y), cache


class Decoder(nnx.Module):
    """A `Decoder` has an embedding, blocks and a head.

    Outside `jit` it runs block by block. Blocks of one kind then share a program, so compiling takes no longer for a
    deep model than for a shallow one.

    Args:
        block: makes a block from its index and its weights.
        prefix: what the checkpoint's names begin with, but for the head's.
        embedding_scale: multiplies the embeddings.
        soft_cap: bounds the logits smoothly.
    """

    def __init__(
        self,
        settings: Settings,
        weights: Weights,
        block: Callable[[int, Weights], Block],
        *,
        norm: Norm = RMSNorm,
        prefix: str = "model.",
        embedding_scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> None:
        settings.require(is_causal=True, per_layer_config=None)
        width = self.width = settings.hidden_size
        self.vocab_size = settings.integer("vocab_size")
        self.prefix, self.placement = prefix, weights.placement
        self.embedding_scale, self.soft_cap = embedding_scale, soft_cap
        self.blocks = nnx.List([block(index, weights.at_root(self.root_of(index))) for index in settings.layers])
        self.context = max(each.attention.rope.context for each in self.blocks)
        self.norm = norm(weights, f"{prefix}norm", width, settings.number("rms_norm_eps"))

        head = "language_model.lm_head" if prefix.startswith("language_model.") else "lm_head"
        embedding, is_tied = f"{prefix}embed_tokens", settings.flag("tie_word_embeddings")
        if is_tied and f"{head}.weight" in weights:  # a file may keep either of the two, or both
            embedding, is_tied = (embedding, False) if f"{embedding}.weight" in weights else (head, True)
        # On a CPU, XLA would widen a 16-bit head again for every token.
        dtype = jnp.float32 if jax.default_backend() == "cpu" else None
        self.embedding = Table(weights, embedding, self.vocab_size, width, dtype if is_tied else None)
        self.head = nnx.data(None if is_tied else Table(weights, head, self.vocab_size, width, dtype))
        self.key_statistics: KeyStatistics | None = None

    def root_of(self, index: int) -> str:
        """Returns what the names of a block's tensors begin with."""
        return f"{self.prefix}layers.{index}."

    def embed(self, tokens: Ids, starts: Ids | None = None, lengths: Ids | None = None) -> tuple[jax.Array, Step]:
        """Returns the first block's input, and where the tokens stand after `starts` earlier ones."""
        return _embed(self.embedding, tokens, starts, lengths, self.embedding_scale)

    def hidden(
        self,
        tokens: Ids,
        caches: Sequence[Any] | None = None,
        lengths: Ids | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the last block's result for `[batch, T]` tokens, and the caches with them appended.

        It donates `caches`. `lengths` counts each sequence's tokens, if they are padded on the right. With `remat`, a
        gradient computes each block again.
        """
        x, step = self.embed(tokens, caches[0].lengths if caches else None, lengths)
        run, appended = jax.checkpoint(run_block) if remat else run_block, []
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            x, cache = run(block, x, step, cache)
            appended.append(cache)
        return x, appended

    def logits(self, hidden: jax.Array) -> jax.Array:
        return _logits(self.norm, self.embedding if self.head is None else self.head, hidden, self.soft_cap)

    def empty_caches(self, batch: int, capacity: int, longest_step: int, format: str | None) -> list[jbs.KVCache]:
        """Returns a cache for each block. A window makes it a ring, with room for `longest_step` new tokens."""

        def cache(index: int, window: int | None = None, **options: Any) -> jbs.KVCache:
            if format in _CONDITIONED and isinstance(attention := self.blocks[index].attention, Attention):
                statistics = self.key_statistics
                options["conditioning"] = (
                    statistics.conditioning(index, capacity, attention.is_in_pairs)
                    if statistics
                    else jbs.KeyConditioning()
                )
            is_ring = window is not None and window < capacity
            slots = min(capacity, window + longest_step) if window else capacity
            empty = _create_cache(
                batch=batch, capacity=slots, format=format, window=window if is_ring else None, **options
            )
            return self.placement.put(empty, None if empty.kv_heads % self.placement.shards else 2)

        return [cache(index, **block.attention.cache_options()) for index, block in enumerate(self.blocks)]

    def parts(self) -> Iterator[tuple[str, nnx.Module]]:
        """Yields each part of the model, after the root of its tensors' names."""
        yield from (("", part) for part in (self.embedding, self.norm, self.head) if part is not None)
        yield from ((self.root_of(index), block) for index, block in enumerate(self.blocks))


_CONDITIONED = ("mxfp4", "nvfp4")  # wider formats lose too little to repay the work
_CACHE_OPTIONS = ("batch", "capacity", "kv_heads", "head_dim", "format", "dtype", "value_dim", "latent", "window")
_create_cache = jax.jit(jbs.KVCache.create, static_argnames=_CACHE_OPTIONS)


@functools.partial(jax.jit, static_argnames="scale")
def _embed(
    table: Table, tokens: jax.Array, starts: jax.Array | None, lengths: jax.Array | None, scale: float
) -> tuple[jax.Array, Step]:
    positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] + (0 if starts is None else starts[:, None])
    return table.lookup(tokens) * scale, Step(positions, lengths)


@functools.partial(jax.jit, donate_argnames="cache")
def run_block(block: Block, x: jax.Array, step: Step, cache: Any) -> tuple[jax.Array, jbs.KVCache | None]:
    return block(x, step, cache)


@functools.partial(jax.jit, static_argnames="soft_cap")
def _logits(norm: RMSNorm, head: Table, hidden: jax.Array, soft_cap: float | None) -> jax.Array:
    logits = head.scores(norm(hidden))
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
