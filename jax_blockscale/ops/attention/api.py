"""This module has `dot_product_attention`, and the argument checks that it shares with `KVCache`."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_blockscale import checks
from jax_blockscale.array import regroup
from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.backends import registry
from jax_blockscale.formats import as_activation_format
from jax_blockscale.ops.attention.attend import attend
from jax_blockscale.ops.core import arguments
from jax_blockscale.ops.core.primitive import with_rank
from jax_blockscale.precision import Precision, PrecisionLike
from jax_blockscale.problems.attention import UNBOUNDED, AttentionOperands, AttentionOptions, KVArray


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike | QuantizedArray,
    value: ArrayLike | QuantizedArray,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    sinks: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    compute: str | None = None,
    precision: PrecisionLike = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Computes attention as `jax.nn.dot_product_attention` does, on keys and values that may be quantized.

    There are B sequences of T queries with N heads, and S keys with K heads. A head has H channels. A query that sees
    no key gives zeros.

    Args:
        query: `[B, T, N, H]` or `[T, N, H]`.
        key: `[B, S, K, H]` or `[S, K, H]`, where K divides N (GQA). It may be quantized along H.
        value: has the key's shape, but for its last axis, which is the result's. It may be quantized along that.
        bias: numbers that are added to the logits. It broadcasts to `[B, N, T, S]`.
        mask: booleans that are true where a key is visible. It broadcasts to `[B, N, T, S]`.
        scale: the factor of the logits; by default `H ** -0.5`.
        is_causal: query i sees the keys up to i.
        local_window_size: query i sees the keys from `i - left` to `i + right`. One number stands for both.
        sinks: `[N]` logits that join the softmax's denominator.
        logits_soft_cap: turns a scaled logit x into `cap * tanh(x / cap)`, before the bias.
        segment_ids: `[B, T]` integers, or a pair of `[B, T]` and `[B, S]`. A query sees the keys with its own id.
        query_seq_lengths: `[B]` numbers of queries. Later queries give zeros.
        key_value_seq_lengths: `[B]` numbers of keys. Later keys and values may hold anything.
        compute: "fp8" rounds the operands and the probabilities to 8 bits, for 8-bit tensor cores.
        precision: as in `lax.dot_general`, and by default `jax.default_matmul_precision`. "highest" keeps all the bits
            of float32 operands. `lax.DotAlgorithmPreset.BF16_BF16_F32` rounds plain ones to bfloat16, which is faster.
        return_residual: also returns each query's log-sum-exp, `[B, T, N]`, which has no gradient.
        implementation: the back end to use, as in `matmul`.

    >>> import jax_blockscale as jbs
    >>> keys = jbs.quantize(jnp.ones((3, 1, 2)), "mxfp8")
    >>> dot_product_attention(jnp.zeros((1, 1, 2)), keys, keys, sinks=jnp.zeros(1)).round(2)
    Array([[[0.75, 0.75]]], dtype=float32)
    """
    query, key, value = checks.float_array(query, "query"), _kv_array(key, "key"), _kv_array(value, "value")
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not {query.ndim, key.ndim, value.ndim} <= {3, 4}:
        raise ValueError(f"query, key and value must be [B, tokens, heads, H] or [tokens, heads, H], not {shapes}")
    result_shape = (*query.shape[:-1], value.shape[-1])
    query, key, value = (with_rank(operand, 4) for operand in (query, key, value))
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"key and value must have one shape, apart from their head sizes, but there are {shapes}")
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    check_query(query, key.shape[0], *key.shape[2:])
    if value.shape[-1] == 0:
        raise ValueError(f"the values need at least one channel, but there are {shapes}")
    check_tokens(key, "key")
    if compute not in (None, "fp8"):
        raise ValueError(f'compute={compute!r} must be None or "fp8"')
    registry.check_known(implementation, "implementation")

    query, factor = with_scale(query, scale)
    logits_shape = (batch, heads, queries, keys)
    operands = AttentionOperands(
        query,
        key,
        value,
        None if bias is None else _dense(_bias(bias), "bias", logits_shape),
        None if mask is None else _dense(_mask(mask), "mask", logits_shape),
        checked_sinks(sinks, heads),
        *_segments(segment_ids, batch, queries, keys),
        checked_lengths(query_seq_lengths, "query_seq_lengths", batch),
        checked_lengths(key_value_seq_lengths, "key_value_seq_lengths", batch),
    )
    left, right = _window(local_window_size)
    right = min(right, 0) if is_causal else right
    cap = checked_cap(logits_soft_cap)
    options = AttentionOptions(
        factor,
        left,
        right,
        cap,
        compute == "fp8",
        implementation=implementation,
        precision=Precision.of(precision),
        value_size=value.shape[-1],
    )
    out, residual = attend(operands, options)
    out = out.reshape(result_shape)
    return (out, residual.reshape(result_shape[:-1]).astype(out.dtype)) if return_residual else out


def check_query(query: jax.Array, batch: int, kv_heads: int, head_size: int) -> None:
    """Raises `ValueError` unless the query's shape suits keys of these sizes."""
    if kv_heads == 0 or head_size == 0:
        raise ValueError(f"the keys need at least one head of one channel, but have {kv_heads} of {head_size}")
    if query.ndim != 4 or (query.shape[0], query.shape[2] % kv_heads, query.shape[3]) != (batch, 0, head_size):
        raise ValueError(
            f"for these keys, query must be [{batch}, T, a multiple of {kv_heads}, {head_size}], not {query.shape}"
        )
    checks.countable(batch, "sequences")
    check_tokens(query, "query")


def check_tokens(array: KVArray, argument: str) -> None:
    """Raises if a sequence has so many tokens that even an `UNBOUNDED` window would mask some."""
    checks.countable(array.shape[1], f"tokens in a sequence of {argument}", UNBOUNDED)


def with_scale(query: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """Returns the query and a static scale. A traced scale is multiplied into the query, and leaves a scale of 1."""
    if scale is None:
        return query, query.shape[-1] ** -0.5
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0:
        return (query.astype(jnp.float32) * scale).astype(query.dtype), 1.0
    return query, _number(scale, "scale")


def checked_cap(cap: Any) -> float | None:
    if cap is not None and _number(cap, "logits_soft_cap") <= 0:
        raise ValueError(f"logits_soft_cap={cap} must be positive, or None")
    return None if cap is None else float(cap)


def checked_sinks(sinks: Any, heads: int) -> jax.Array | None:
    """Returns the sinks as float32 `[1, heads]`, or None if there are none."""
    if sinks is None:
        return None
    if (checked := checks.coefficients(sinks, "sinks")).shape != (heads,):
        raise ValueError(f"sinks must have a logit for each query head, ({heads},), but its shape is {checked.shape}")
    return checked.astype(jnp.float32)[None]


def checked_lengths(lengths: Any, argument: str, batch: int) -> jax.Array | None:
    if lengths is None:
        return None
    if (checked := checks.index_array(lengths, argument)).shape != (batch,):
        raise ValueError(f"{argument} must have one for each sequence, ({batch},), but its shape is {checked.shape}")
    return checked


def _kv_array(array: Any, argument: str) -> KVArray:
    if not isinstance(array, QuantizedArray):
        return checks.float_array(array, argument)
    as_activation_format(array.format, f"{argument}.format")
    if (rows := regroup.as_matrices(array, -1)) is None:
        raise ValueError(
            f"{argument} of shape {array.shape} is blocked along axis {array.axis}; quantize it with axis=-1"
        )
    return rows


def _number(value: Any, argument: str) -> float:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer)
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or (is_array and value.ndim == 0)):
        raise TypeError(f"{argument} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{argument}={value} must be finite")
    return float(value)


def _bias(bias: Any) -> jax.Array:
    array = checks.array(bias, "bias")
    if array.dtype == jnp.float64:  # its lowest value must stay finite
        limits = jnp.finfo(jnp.float32)
        array = jnp.where(jnp.isfinite(array), array.clip(limits.min, limits.max), array)
    return checks.coefficients(array.astype(jnp.float32) if array.dtype.kind in "iu" else array, "bias")


def _mask(mask: Any) -> jax.Array:
    if (array := checks.array(mask, "mask")).dtype != bool:
        raise TypeError(f"mask must hold booleans, not {array.dtype}; pass numbers to add as bias")
    return array


def _dense(array: jax.Array, argument: str, shape: tuple[int, ...]) -> jax.Array:
    """Returns a bias or a mask with four axes, having checked that it broadcasts to the logits' `shape`."""
    if not arguments.broadcasts_to(array.shape, shape):
        raise ValueError(f"{argument} must broadcast to [B, N, T, S] = {shape}, but its shape is {array.shape}")
    return with_rank(array, 4)


def _segments(ids: Any, batch: int, queries: int, keys: int) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns the segment ids of the queries and of the keys, as `[batch, queries]` and `[batch, keys]`."""
    if ids is None:
        return None, None
    is_pair = isinstance(ids, tuple) or (isinstance(ids, list) and any(np.ndim(side) == 2 for side in ids))
    sides = [checks.index_array(side, "segment_ids") for side in (ids if is_pair else (ids, ids))]
    shapes = [side.shape[1:] if side.ndim == 2 and len(side) in (1, batch) else side.shape for side in sides]
    if shapes != [(queries,), (keys,)]:
        raise ValueError(
            f"segment_ids must be {(batch, queries)} for the queries and {(batch, keys)} for the keys, as a tuple "
            f"where they differ, not {' and '.join(str(side.shape) for side in sides)}"
        )
    return jnp.broadcast_to(sides[0], (batch, queries)), jnp.broadcast_to(sides[1], (batch, keys))


def _window(size: Any) -> tuple[int, int]:
    """Returns how many keys a query sees to its left and to its right."""
    if size is None:
        return UNBOUNDED, UNBOUNDED
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size={size!r} must be an integer or a pair of left and right")
    left, right = (max(min(checks.integer(side, "local_window_size"), UNBOUNDED), -UNBOUNDED) for side in sides)
    return left, right
