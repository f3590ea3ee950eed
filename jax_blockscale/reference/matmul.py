"""This module defines the matmuls in plain JAX. They expand quantized operands in memory, and run on any platform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blockscale.array.quantized import QuantizedArray
from jax_blockscale.problems.groups import Segments, expert_of_rows, is_in_a_group
from jax_blockscale.reference.dequantize import factor


def matmul(x: jax.Array | QuantizedArray, w: jax.Array | QuantizedArray) -> jax.Array:
    """Returns the float32 matmul of `x`, `[..., M, K]`, and `w`, `[..., K, N]`."""
    x_values, x_scale = factor(x) if isinstance(x, QuantizedArray) else (x, 1.0)
    w_values, w_scale = factor(w) if isinstance(w, QuantizedArray) else (w, 1.0)
    return _in_float32(jnp.matmul, x_values, w_values) * w_scale * x_scale


def ragged_dot(x: jax.Array | QuantizedArray, w: jax.Array | QuantizedArray, bounds: jax.Array) -> jax.Array:
    """Returns the float32 M-grouped matmul of `[M, K]` and `[E, K, N]`. Rows outside `bounds` are unspecified."""
    if 0 in (*x.shape, *w.shape):
        return jnp.zeros((x.shape[0], w.shape[-1]), jnp.float32)
    x_values, x_scale = factor(x) if isinstance(x, QuantizedArray) else (x, 1.0)
    w_values, w_scale = factor(w) if isinstance(w, QuantizedArray) else (w, 1.0)
    # XLA may multiply every expert by zeros for the rows of the others, which would spread one expert's NaN to all.
    is_finite = jnp.isfinite(w_values)
    w_values, w_scale = jnp.where(is_finite, w_values, 0), jnp.where(is_finite.all(1, keepdims=True), w_scale, jnp.nan)
    accumulators = _in_float32(lax.ragged_dot, jnp.roll(x_values, -bounds[0], axis=0), w_values, jnp.diff(bounds))
    return jnp.roll(accumulators, bounds[0], axis=0) * w_scale[expert_of_rows(bounds, len(accumulators)), 0] * x_scale


def ragged_dot_by_expert(
    x: jax.Array | QuantizedArray, weight: Callable[[jax.Array], jax.Array], bounds: jax.Array, n: int
) -> jax.Array:
    """Returns what `ragged_dot` does, but holds only one expert's `[K, N]` matrix at a time, `weight(expert)`.

    An expert takes its rows in windows of the mean group's size, so all of them together multiply at most twice M rows.
    """
    if isinstance(x, QuantizedArray):
        values, scale = factor(x)
        return ragged_dot_by_expert(values, weight, bounds, n) * scale
    (m, k), experts = x.shape, len(bounds) - 1
    zeros = jnp.zeros_like(x, jnp.float32, shape=(m, n))
    if 0 in (m, k, experts):
        return zeros
    height = -(-m // experts)

    def add_group(expert: jax.Array, y: jax.Array) -> jax.Array:
        start, end, w = bounds[expert], bounds[expert + 1], weight(expert)

        def add_window(index: jax.Array, y: jax.Array) -> jax.Array:
            first = jnp.minimum(start + index * height, m - height)
            row = first + lax.broadcasted_iota(jnp.int32, (height, 1), 0)
            x_window, y_window = (lax.dynamic_slice_in_dim(array, first, height) for array in (x, y))
            y_window = jnp.where((start <= row) & (row < end), _in_float32(jnp.matmul, x_window, w), y_window)
            return lax.dynamic_update_slice_in_dim(y, y_window, first, 0)

        return lax.fori_loop(jnp.int32(0), -((start - end) // height), add_window, y)

    # Experts with no rows are sorted last, and are never expanded.
    is_empty = jnp.diff(bounds) == 0
    order = jnp.argsort(is_empty).astype(jnp.int32)
    return lax.fori_loop(0, experts - is_empty.sum(), lambda index, y: add_group(order[index], y), zeros)


def segmented_dot(x: jax.Array | QuantizedArray, w: jax.Array | QuantizedArray, segments: Segments) -> jax.Array:
    """Returns the float32 K-grouped matmul of `[M, K]` and `[K, N]`: an `[M, N]` result for each segment of K.

    The result of an empty segment is zero, but NaN wherever a tensor scale is NaN.
    """
    x_values, x_scale = factor(x) if isinstance(x, QuantizedArray) else (x, 1.0)
    w_values, w_scale = factor(w) if isinstance(w, QuantizedArray) else (w, 1.0)
    k = jnp.arange(x.shape[-1], dtype=jnp.int32)

    def multiply(span: jax.Array) -> jax.Array:
        # Both operands are masked, since zero times another segment's NaN is NaN.
        is_inside = (span[0] <= k) & (k < span[1])
        masked = jnp.where(is_inside[None], x_values, 0), jnp.where(is_inside[:, None], w_values, 0)
        return _in_float32(jnp.matmul, *masked) * w_scale * x_scale

    results: jax.Array = lax.map(multiply, segments.spans(len(k)))
    return results


def ragged_wgrad(x: jax.Array, cotangent: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns each group's `x.T @ cotangent`, as `[E, K, N]` in float32. Rows in no group may hold anything."""
    row_mask = is_in_a_group(bounds, len(x))[:, None]
    x, cotangent = (jnp.roll(jnp.where(row_mask, each, 0), -bounds[0], axis=0) for each in (x, cotangent))
    dimensions = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    # XLA may multiply the rows of other groups by zeros, which would spread one's NaN to all.
    left, right = (jnp.where(jnp.isfinite(each), each, 0) for each in (x, cotangent))
    gradient = _in_float32(lax.ragged_dot_general, left, right, jnp.diff(bounds), dimensions)
    x_is_finite, cotangent_is_finite = (_is_finite_by_group(each, bounds - bounds[0]) for each in (x, cotangent))
    return jnp.where(x_is_finite[:, :, None] & cotangent_is_finite[:, None, :], gradient, jnp.nan)


def ragged_wgrad_by_expert(x: jax.Array, cotangent: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns what `ragged_wgrad` does, in the windows that `ragged_dot_by_expert` takes. No size may be zero."""
    (m, k), n = x.shape, cotangent.shape[1]
    height = -(-m // (len(bounds) - 1))

    def of_group(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        start, end = span

        def add_window(index: jax.Array, total: jax.Array) -> jax.Array:
            first = jnp.minimum(start + index * height, m - height)
            row = first + lax.broadcasted_iota(jnp.int32, (height, 1), 0)
            # Both operands are masked, since zero times another group's NaN is NaN.
            is_new = (start + index * height <= row) & (row < end)
            left, right = (jnp.where(is_new, lax.dynamic_slice_in_dim(a, first, height), 0) for a in (x, cotangent))
            return total + _in_float32(jnp.matmul, left.T, right)

        zeros = jnp.zeros_like(x, jnp.float32, shape=(k, n))
        return lax.fori_loop(jnp.int32(0), -((start - end) // height), add_window, zeros)

    gradients: jax.Array = lax.map(of_group, (bounds[:-1], bounds[1:]))
    return gradients


def _is_finite_by_group(x: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns `[E, columns]` flags of whether all a group's rows are finite. A matmul counts those that are not."""
    row = jnp.arange(len(x), dtype=jnp.int32)[None]
    is_inside = (bounds[:-1, None] <= row) & (row < bounds[1:, None])
    return _in_float32(jnp.matmul, is_inside.astype(jnp.bfloat16), (~jnp.isfinite(x)).astype(jnp.bfloat16)) == 0


def _in_float32(multiply: Callable[..., jax.Array], x: jax.Array, w: jax.Array, *rest: Any) -> jax.Array:
    if x.dtype == w.dtype == jnp.bfloat16:  # the product of two bfloat16 values is exact in float32
        return multiply(x, w, *rest, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return multiply(x.astype(jnp.float32), w.astype(jnp.float32), *rest, precision=lax.Precision.HIGHEST)
