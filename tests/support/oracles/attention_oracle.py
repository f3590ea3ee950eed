"""Computes attention in NumPy float64, from the whole matrix of logits, with none of the package's code."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from support.operands import normal
from support.oracles import oracle

# These bound the relative error of each term: in float32, and with probabilities and operands in bfloat16 or in FP8.
EXACT, BFLOAT16, EIGHT_BITS = 2.0**-18, 2.0**-8, 2.0**-4
# These bound it with probabilities and operands in float16, and with each split into two bfloat16 terms.
FLOAT16, TWO_TERMS = 2.0**-11, 2.0**-14


def qkv(rng, batch, queries, keys, heads, kv_heads, size, dtype=jnp.bfloat16, format=None):
    """Returns a random query, key and value with heads of `size` channels. A `format` quantizes the last two."""
    key, value = (normal(rng, batch, keys, kv_heads, size, dtype=dtype, format=format) for _ in range(2))
    return normal(rng, batch, queries, heads, size, dtype=dtype), key, value


def every_option(rng, queries, keys):
    """Returns keywords that mask and change the logits in many ways at once, for two sequences of four query heads."""
    return {
        "bias": normal(rng, 1, 4, queries, keys),
        "mask": rng.random((2, 1, queries, keys)) < 0.8,
        "sinks": normal(rng, 4),
        "scale": -0.2,
        "logits_soft_cap": 3.0,
        "local_window_size": (150, 170),
        "segment_ids": (rng.integers(2, size=(2, queries)), rng.integers(2, size=(2, keys))),
        "query_seq_lengths": [queries, queries // 2],
        "key_value_seq_lengths": [keys - 9, keys],
    }


def precision(implementation, dtype=jnp.bfloat16):
    """Returns the bound on each term's relative error that this back end keeps, for queries of `dtype`."""
    on_gpu = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": TWO_TERMS}[np.dtype(dtype).name]
    return on_gpu if implementation.startswith(("sm", "gfx")) else EXACT


class Attention(NamedTuple):
    """An `Attention` is the exact result of attention, and what is needed to bound a kernel's error."""

    out: np.ndarray
    log_sum_exp: np.ndarray
    sensitivity: np.ndarray  # how far `out` moves, at most, for a relative change of one in every term
    weights: np.ndarray  # the softmax probabilities, [B, N, T, S]

    @classmethod
    def of(
        cls,
        query,
        key,
        value,
        bias=None,
        mask=None,
        *,
        scale=None,
        is_causal=False,
        local_window_size=None,
        sinks=None,
        logits_soft_cap=None,
        segment_ids=None,
        query_seq_lengths=None,
        key_value_seq_lengths=None,
    ):
        """Returns the exact result for these arguments of `dot_product_attention`."""
        q, k, v = map(oracle.values, (query, key, value))
        (batch, queries, heads, size), keys = q.shape, k.shape[1]
        i, j = np.ogrid[:queries, :keys]
        is_key = j < np.reshape(keys if key_value_seq_lengths is None else key_value_seq_lengths, (-1, 1))
        is_query = np.reshape(queries if query_seq_lengths is None else query_seq_lengths, (-1, 1)) > i.T
        q = np.where(is_query[..., None, None], q, 0).swapaxes(1, 2)
        k, v = (np.where(is_key[..., None, None], x, 0).repeat(heads // x.shape[2], 2).swapaxes(1, 2) for x in (k, v))

        visible = np.ones((batch, heads, 1, 1), bool) & is_query[:, None, :, None] & is_key[:, None, None]
        if is_causal:
            visible &= j <= i
        if local_window_size is not None:
            left, right = np.broadcast_to(local_window_size, 2)
            visible &= (i - left <= j) & (j <= i + right)
        if segment_ids is not None:
            of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
            visible &= (np.asarray(of_queries)[:, :, None] == np.asarray(of_keys)[:, None])[:, None]
        if mask is not None:
            visible &= np.asarray(mask)

        scale = size**-0.5 if scale is None else scale
        logits = scale * q @ k.mT
        if logits_soft_cap is not None:
            logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
        logits = np.where(visible, logits + (0 if bias is None else oracle.values(bias)), -np.inf)
        log_sum_exp = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        if sinks is not None:
            log_sum_exp = np.logaddexp(log_sum_exp, oracle.values(sinks)[:, None, None])
        weights = np.exp(logits - np.where(np.isneginf(log_sum_exp), 0, log_sum_exp))
        # Rounding errors in a logit's terms add as squares.
        moved = weights * (1 + abs(scale) * np.sqrt(q**2 @ k.mT**2))
        sensitivity = moved @ np.abs(v) + moved.sum(axis=-1, keepdims=True) * np.abs(weights @ v)
        return cls(*(x.swapaxes(1, 2) for x in (weights @ v, log_sum_exp[..., 0], sensitivity)), weights)

    def check(self, result, precision):
        """Asserts that `result` is right, but for a relative error of `precision` in each term and its own rounding."""
        assert result.shape == self.out.shape
        bound = precision * self.sensitivity + jnp.finfo(result.dtype).eps.astype(float) / 2 * np.abs(self.out) * 1.01
        bound += 2.0**-25 * (result.dtype == jnp.float16) * (self.sensitivity > 0)
        wrong = ~(np.abs(oracle.values(result) - self.out) <= bound)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"

    def relative_error(self, result):
        return np.linalg.norm(oracle.values(result) - self.out) / np.linalg.norm(self.out)
