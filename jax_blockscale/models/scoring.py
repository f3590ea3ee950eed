"""Measures how well a model predicts a text, and how far its predictions are from another model's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blockscale.models import progress
from jax_blockscale.models.buckets import Buckets
from jax_blockscale.models.checks import not_finite
from jax_blockscale.models.decoder import Decoder


class Scorer(NamedTuple):
    """A `Scorer` is a decoder, with the format of the cache through which it reads."""

    decoder: Decoder
    cache_format: str | None

    def logits(self, row: np.ndarray) -> Iterator[tuple[jax.Array, np.ndarray, int]]:
        """Yields the logits of a chunk at a time, with the tokens that they predict, and how many are not padding."""
        buckets = Buckets.of(1, len(row) - 1, len(row) - 1)
        caches = self.decoder.empty_caches(1, buckets.capacity, buckets.longest_chunk, self.cache_format)
        for (tokens, lengths), (targets, _) in zip(buckets.chunks([row[:-1]]), buckets.chunks([row[1:]]), strict=True):
            hidden, caches = self.decoder.hidden(tokens, caches, lengths)
            yield self.decoder.logits(hidden), targets, int(lengths[0])


def windows(tokens: np.ndarray, length: int, start: Sequence[int]) -> list[np.ndarray]:
    """Cuts a text into rows of at most `length` tokens, in which each token but the first is predicted once.

    If the text begins with the tokenizer's `start`, so does each row, since some models are lost without it. Otherwise
    a row begins with the last token of the one before.
    """
    has_start = 0 < len(start) < length and list(tokens[: len(start)]) == list(start)
    given = len(start) if has_start else 1
    return [
        np.concatenate([tokens[:given] if has_start else tokens[at - 1 : at], tokens[at : at + length - given]])
        for at in range(given, len(tokens), length - given)
    ]


def checked_rows(rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    if not (rows := [row for row in rows if len(row) > 1]):
        raise ValueError("there is nothing to predict: a text needs at least two tokens")
    return rows


def score(scorers: Sequence[Scorer], rows: Sequence[np.ndarray], shows_progress: bool) -> dict[str, float]:
    """Scores a model, and compares it with its original if a second follows. It holds one chunk's logits at a time."""
    rows = checked_rows(rows)
    sums, tokens = np.zeros((len(scorers), 3)), sum(len(row) - 1 for row in rows)
    with progress.bar("Scoring", len(rows), shows_progress) as advance:
        for row in rows:
            for chunks in zip(*(scorer.logits(row) for scorer in scorers), strict=True):
                original, targets, count = chunks[-1]
                own = [by_token(logits, original, targets) for logits, _, _ in chunks]
                sums += np.array(own, np.float64)[..., :count].sum(axis=-1)
            advance()
    if not np.isfinite(sums).all():
        raise not_finite()
    (loss, divergence, agreement), *others = (sums / tokens).tolist()
    scores = {"tokens": tokens, "perplexity": float(np.exp(loss))}
    if others:
        scores |= {"original_perplexity": float(np.exp(others[0][0]))}
        scores |= {"kl_divergence": max(divergence, 0.0), "top1_agreement": agreement}
    return scores


@jax.jit
def by_token(logits: jax.Array, reference: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the cross entropy, the KL divergence and the agreement at each token of one row."""
    own, other = jax.nn.log_softmax(logits[0]), jax.nn.log_softmax(reference[0])
    loss = -jnp.take_along_axis(own, targets.T, axis=-1)[:, 0]
    divergence = (jnp.exp(other) * (other - own)).sum(axis=-1)
    return jnp.stack([loss, divergence, own.argmax(axis=-1) == other.argmax(axis=-1)])
