"""This module has `KeyConditioning`, which makes keys easier to quantize and leaves attention as it is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.ops.core.call import known_as
from jax_blockscale.ops.kv_cache.encode import without_derivative
from jax_blockscale.problems.attention import AttentionOutput
from jax_blockscale.reference.attention.rotation import Rotation, for_each_head

# A channel that is all but dead in the samples may wake up later, so no gain is far from those of its head.
_MAX_GAIN = 8.0


@functools.partial(jax.tree_util.register_dataclass, data_fields=["mean", "gain"], meta_fields=[])
@dataclasses.dataclass(frozen=True, eq=False)
class KeyConditioning:
    """A `KeyConditioning` tells a cache or a pool to centre, balance and rotate its keys before it quantizes them.

    A key is stored as `(key - mean) / gain` times a Hadamard matrix. Queries, sinks and residuals are adjusted to
    match, so only the rounding changes. `KeyConditioning()` only rotates, and `fit` finds the two statistics, which
    are `[kv_heads, head_dim]`.

    >>> import jax_blockscale as jbs
    >>> key = 100 + jnp.eye(2, 32).reshape(1, 2, 1, 32)  # 4 bits cannot tell these two apart
    >>> value, query = jnp.array([0.0, 4.0]).reshape(1, 2, 1, 1), 200 * jnp.eye(2, 32)[1].reshape(1, 1, 1, 32)
    >>> for conditioning in None, KeyConditioning.fit([(query, key)], centre=True):
    ...     cache = jbs.KVCache.create(1, 8, 1, 32, "mxfp4", value_dim=1, conditioning=conditioning)
    ...     print(round(cache.append(key, value).attend(query).item()))
    2
    4
    """

    mean: jax.Array | None = None
    gain: jax.Array | None = None

    @classmethod
    def fit(cls, samples: Iterable[tuple[ArrayLike, ArrayLike]], *, centre: bool = False) -> KeyConditioning:
        """Returns the statistics of one layer. Its gains give each channel the same size in keys and in queries.

        Args:
            samples: pairs of `[..., heads, head_dim]` queries and `[..., kv_heads, head_dim]` keys, as attention gets
                them, after RoPE. They are read one at a time, and must cover the cache's positions.
            centre: whether to subtract the keys' mean too, which a `logits_soft_cap` does not allow.

        >>> query, key = jnp.ones((2, 1, 2)), jnp.array([[[6.0, 1.0]], [[14.0, -1.0]]])
        >>> fitted = KeyConditioning.fit([(query, key)], centre=True)
        >>> fitted.mean.tolist(), (fitted.gain**4).round(3).tolist()
        ([[10.0, 0.0]], [[4.0, 0.25]])
        """
        mean, variance, query_power = _statistics(samples)
        key_power = variance if centre else variance + mean**2
        log_gain = (_log_of_power(key_power) - _log_of_power(query_power)) / 4
        gain = np.exp(log_gain - np.median(log_gain, axis=-1, keepdims=True)).clip(1 / _MAX_GAIN, _MAX_GAIN)
        return cls(jnp.asarray(mean, jnp.float32) if centre else None, jnp.asarray(gain, jnp.float32))


def for_storage(conditioning: object, shape: tuple[int, ...], is_latent: bool) -> KeyConditioning | None:
    """Checks the argument of `create`, and returns a copy whose statistics have `shape`, `[..., kv_heads, head_dim]`.

    It is a copy, since donating a cache must not delete the caller's arrays. It always has gains, so that its leaves
    tell a stored cache that is rotated from one that is not.
    """
    if conditioning is None:
        return None
    if not isinstance(conditioning, KeyConditioning):
        raise TypeError(f"conditioning must be a KeyConditioning or None, not {type(conditioning).__name__}")
    if is_latent:
        raise ValueError("latent keys are also the values, so they take no conditioning")

    def stored(given: ArrayLike, name: str, least: float) -> jax.Array:
        if (array := checks.float_array(given, f"conditioning.{name}")).shape != shape[-2:]:
            raise ValueError(f"conditioning.{name} must be [kv_heads, head_dim], {shape[-2:]}, not {array.shape}")
        values = None if isinstance(given, jax.core.Tracer) else np.asarray(given)
        if values is not None and not (np.isfinite(values) & (values > least)).all():
            raise ValueError(f"conditioning.{name} must be finite{' and positive' * (least == 0)}")
        return jnp.broadcast_to(array.astype(jnp.float32), shape).copy()

    gain = np.ones(shape[-2:], np.float32) if conditioning.gain is None else conditioning.gain
    mean = None if conditioning.mean is None else stored(conditioning.mean, "mean", -np.inf)
    return KeyConditioning(mean, stored(gain, "gain", 0))


def conditioned_keys(conditioning: KeyConditioning | None, key: jax.Array) -> jax.Array:
    """Returns `[..., T, kv_heads, head_dim]` keys as they are to be stored."""
    if conditioning is None:
        return key
    x = key if conditioning.mean is None else key.astype(jnp.float32) - for_each_head(conditioning.mean, key)
    return _rotated(x, conditioning.gain, divides=True).astype(key.dtype)


def conditioned_queries(conditioning: KeyConditioning | None, query: jax.Array, soft_cap: float | None) -> jax.Array:
    """Returns the `[..., T, heads, head_dim]` queries that give the same softmax with conditioned keys."""
    if conditioning is None:
        return query
    if soft_cap is not None and conditioning.mean is not None:
        raise ValueError("centring keys shifts the logits, which changes what a soft cap does; fit without centre=True")
    return _rotated(query, conditioning.gain, divides=False)


def mean_of(conditioning: KeyConditioning | None) -> jax.Array | None:
    return None if conditioning is None else conditioning.mean


def uncentred(
    output: AttentionOutput, mean: jax.Array, query: jax.Array, scale: float, sinks: jax.Array | None
) -> AttentionOutput:
    """Turns attention to centred keys, without sinks, into attention to the keys themselves, with any `sinks`.

    Centring lowers all of a query's logits by one amount. A kernel has one sink for a head, which cannot move with each
    query, so the sinks join the softmax here.
    """
    out, log_sum_exp = output
    log_sum_exp += scale * (query.astype(jnp.float32) * for_each_head(mean, query)).sum(axis=-1)
    if sinks is None:
        return AttentionOutput(out, log_sum_exp)
    # The kernel's log-sum-exp has no derivative, so a gradient through it would be wrong.
    out, log_sum_exp, sinks = without_derivative("attention to centred keys with sinks", (out, log_sum_exp, sinks))
    sinks = lax.broadcast_to_rank(sinks, log_sum_exp.ndim)
    share = jnp.where(log_sum_exp == -jnp.inf, 0, jax.nn.sigmoid(log_sum_exp - sinks))
    weighted = out.astype(jnp.float32) * share[..., None]
    return AttentionOutput(weighted.astype(out.dtype), jnp.logaddexp(log_sum_exp, sinks))


def _rotated(x: jax.Array, gain: jax.Array | None, divides: bool) -> jax.Array:
    assert gain is not None  # `for_storage` always gives gains
    rotated: jax.Array = known_as(Rotation(divides), Rotation(divides), x, gain)
    return rotated


def _statistics(samples: Iterable[tuple[ArrayLike, ArrayLike]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the mean and the variance of the keys, and the mean square of the queries of each KV head."""
    sums, keys, queries = None, 0, 0
    for sample in samples:
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise TypeError("samples must hold pairs of queries and keys, as in [(query, key)]")
        query, key = checks.float_array(sample[0], "query"), checks.float_array(sample[1], "key")
        heads = key.shape[-2:] if sums is None else sums.shape[1:]
        is_right = min(query.ndim, key.ndim) > 1 and key.shape[-2:] == heads and query.shape[-1] == key.shape[-1]
        if not is_right or 0 in heads or query.shape[-2] % heads[0]:
            raise ValueError(
                "queries must be [..., a multiple of kv_heads, head_dim], and all keys [..., kv_heads, head_dim], but "
                f"one pair has the shapes {query.shape} and {key.shape}"
            )
        k = np.asarray(key).reshape(-1, *heads).astype(np.float64)
        q = np.asarray(query).reshape(-1, heads[0], query.shape[-2] // heads[0], heads[1]).astype(np.float64)
        own = np.stack([k.sum(axis=0), (k * k).sum(axis=0), (q * q).sum(axis=(0, 2))])
        sums, keys, queries = own if sums is None else sums + own, keys + len(k), queries + len(q) * q.shape[2]
    if sums is None or not keys or not queries:
        raise ValueError("samples must hold at least one query and one key")
    if not np.isfinite(sums).all():
        raise ValueError("the queries or keys in samples hold NaN or infinity")
    mean = sums[0] / keys
    return mean, np.maximum(sums[1] / keys - mean**2, 0), sums[2] / queries


def _log_of_power(power: np.ndarray) -> np.ndarray:
    """Returns the logarithm of each channel's share of its head's power. It is finite for a dead channel or head."""
    total = power.sum(axis=-1, keepdims=True)
    return np.log(np.maximum(power / np.where(total > 0, total, 1), 1e-12))
