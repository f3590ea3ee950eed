"""Chooses each next token from its logits, on the device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.models.checks import checked_count, checked_number

NOT_FINITE = -1  # stands for the token of a sequence whose logits are not finite


class Sampler(NamedTuple):
    """A `Sampler` is a pytree. Other values compile nothing, but a field that is None leaves its work out."""

    temperature: np.float32 | None = None  # None takes the likeliest token
    top_k: np.int32 | None = None
    top_p: np.float32 | None = None
    seed: np.uint32 | None = None
    streams: np.ndarray | None = None  # for each sequence, its place among the call's prompts

    @classmethod
    def checked(cls, temperature: float, top_k: int | None, top_p: float | None, seed: int) -> Self:
        temperature = checked_number(temperature, "temperature")
        if not (top_p is None or 0 < checked_number(top_p, "top_p") <= 1):
            raise ValueError(f"top_p must be None, or above 0 and at most 1, not {top_p!r}")
        sampler = cls(
            np.float32(np.clip(temperature, 1e-30, 1e30)),  # beyond which float32 could flush it, or overflow
            None if top_k is None else np.int32(checked_count(top_k, "top_k", 1)),
            None if top_p is None or top_p == 1 else np.float32(top_p),
            np.uint32(checked_count(seed, "seed", 0, 2**32 - 1)),
        )
        return sampler if temperature else cls()

    def for_prompts(self, indices: Sequence[int]) -> Self:
        """Gives each prompt its own random numbers, which do not depend on how the prompts are batched."""
        return self if self.temperature is None else self._replace(streams=np.array(indices, np.uint32))

    def choose(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns a token for each row of `[batch, vocabulary]` logits. `positions` counts each sequence's tokens."""
        if self.temperature is not None:
            logits = self._truncated((logits - logits.max(axis=-1, keepdims=True)) / self.temperature)
            logits += jax.vmap(self._noise)(logits, jnp.asarray(self.streams), positions)
        tokens = jnp.argmax(logits, axis=-1).astype(jnp.int32)  # which finds a NaN before any number
        chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
        return jnp.where(jnp.isfinite(chosen), tokens, NOT_FINITE)

    def _noise(self, logits: jax.Array, stream: jax.Array, position: jax.Array) -> jax.Array:
        """Returns Gumbel noise, with which the largest logit is a sample of their softmax."""
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(jnp.asarray(self.seed)), stream), position)
        return jax.random.gumbel(key, logits.shape, jnp.float32)

    def _truncated(self, logits: jax.Array) -> jax.Array:
        """Keeps the `top_k` likeliest tokens, and of those the fewest whose probabilities reach `top_p`. Ties stay."""
        if self.top_k is None and self.top_p is None:
            return logits
        falling, is_kept = -jnp.sort(-logits, axis=-1), jnp.ones(logits.shape, bool)
        ranks = jnp.arange(logits.shape[-1])[None]
        if self.top_k is not None:
            is_kept &= ranks < self.top_k
        if self.top_p is not None:
            probabilities = jax.nn.softmax(jnp.where(is_kept, falling, -jnp.inf))
            is_kept &= (ranks == 0) | (jnp.cumsum(probabilities, axis=-1) - probabilities < self.top_p)
        lowest = jnp.where(is_kept, falling, jnp.inf).min(axis=-1, keepdims=True)
        return jnp.where(logits < lowest, -jnp.inf, logits)
