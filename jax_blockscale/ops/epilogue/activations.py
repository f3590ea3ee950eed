"""Defines the gated activations. They take gate and up in alternate columns, as `interleave` arranges two weights."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_blockscale import checks


def swiglu(
    y: ArrayLike, *, alpha: ArrayLike = 1.0, limit: ArrayLike | None = None, offset: ArrayLike = 0.0
) -> jax.Array:
    """Returns `g * sigmoid(alpha * g) * (u + offset)`, where g is the even columns of `y` and u the odd ones.

    With `limit`, g is first clipped from above and u on both sides. gpt-oss has alpha 1.702, limit 7 and offset 1.

    >>> swiglu(jnp.array([100.0, 2.0, 0.0, 5.0]))
    Array([200.,   0.], dtype=float32)
    """
    gate, up = _gate_and_up(y, limit, offset)
    return gate * jax.nn.sigmoid(gate if _is_literal(alpha, 1) else alpha * gate) * up


def geglu(
    y: ArrayLike, *, approximate: bool = True, limit: ArrayLike | None = None, offset: ArrayLike = 0.0
) -> jax.Array:
    """Returns `jax.nn.gelu(g, approximate) * (u + offset)`, where g is the even columns of `y` and u the odd ones.

    With `limit`, g is first clipped from above and u on both sides.

    >>> geglu(jnp.array([100.0, 2.0, 0.0, 5.0]))
    Array([200.,   0.], dtype=float32)
    """
    gate, up = _gate_and_up(y, limit, offset)
    return jax.nn.gelu(gate, approximate) * up


_PURE = {id(function) for function in (swiglu, geglu, *vars(jax.nn).values())}


def is_pure(function: object) -> bool:
    """Returns whether `function` is known to read nothing but its argument, so that its trace cannot go stale."""
    return id(function) in _PURE


def is_gated(function: object) -> bool:
    """Returns whether `function` is known to take gate and up, and so to halve the columns."""
    return function is swiglu or function is geglu


def _gate_and_up(y: ArrayLike, limit: ArrayLike | None, offset: ArrayLike) -> tuple[jax.Array, jax.Array]:
    y = checks.array(y, "y")
    if y.ndim == 0 or y.shape[-1] % 2:
        raise ValueError(f"y must have an even number of columns, gate and up in turn, but its shape is {y.shape}")
    gate, up = y[..., 0::2], y[..., 1::2]
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, jnp.negative(limit), limit)
    return gate, up if _is_literal(offset, 0) else up + offset


def _is_literal(argument: ArrayLike, number: int) -> bool:
    """Returns whether `argument` is this Python number.

    Kernels take every constant as an operand, so one that changes nothing is best left out of the trace.
    """
    return isinstance(argument, int | float) and argument == number
