"""These argument checks are shared by the public functions. `argument` is the name that an error gives."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT_DTYPES = tuple(np.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32))


def float_dtype(dtype: Any, argument: str) -> np.dtype:
    try:
        known = np.dtype(dtype)
    except TypeError:
        known = None
    if known is None or known not in FLOAT_DTYPES:
        raise TypeError(f"{argument} must be bfloat16, float16 or float32, not {dtype if known is None else known}")
    return known


def array(value: Any, argument: str) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int) and not hasattr(value, "__jax_array__"):
        refusal, advice = f"{argument} must be an array, not {type(value).__name__}", getattr(value, "_advice", None)
        raise TypeError(f"{refusal}. {advice}" if advice else refusal)
    return jnp.asarray(value)


def float_array(value: Any, argument: str) -> jax.Array:
    """Returns `value` as a bfloat16, float16 or float32 array.

    A Python float becomes float32, in 64-bit mode too. A float64 array is refused, since it would lose its precision.
    """
    converted = array(value, argument)
    if converted.dtype == np.float64 and jax.typeof(converted).weak_type:
        converted = converted.astype(np.float32)
    float_dtype(converted.dtype, f"the dtype of {argument}")
    return converted


def coefficients(value: Any, argument: str) -> jax.Array:
    """Returns a bias, or other coefficients that are applied in float32, as a float array.

    Coefficients have no say in the result's dtype, so float64 is accepted and cast to float32.
    """
    converted = array(value, argument)
    return float_array(converted.astype(np.float32) if converted.dtype == np.float64 else converted, argument)


def index_array(value: Any, argument: str) -> jax.Array:
    """Returns `value` as int32. Values beyond that range saturate, where a cast would wrap them into it."""
    limits = np.iinfo(np.int32)
    if isinstance(value, int) and not isinstance(value, bool):
        value = min(max(value, limits.min), limits.max)
    if isinstance(value, list | tuple):
        is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if is_traced else np.asarray(value, None if value else np.int32)
    if not isinstance(value, np.ndarray | np.generic):
        value = array(value, argument)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{argument} must hold integers, not {value.dtype}")
    if not np.can_cast(value.dtype, np.int32):
        value = value.clip(max(limits.min, np.iinfo(value.dtype).min), limits.max)
    return jnp.asarray(value.astype(np.int32))


def integer(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    return operator.index(value)


def countable(count: int, what: str, most: int = 2**31 - 1) -> None:
    """Raises `ValueError` if `count` exceeds `most`, which by default is the limit of int32 indices."""
    if count > most:
        raise ValueError(f"there may be up to {most} {what}, not {count}; split the operation")


def key(value: Any) -> None:
    """Raises `TypeError` unless `value` is a PRNG key, typed or raw, or None."""
    dtype = getattr(value, "dtype", None)
    is_key = dtype is not None and (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32)
    if value is not None and not is_key:
        raise TypeError(f"key must come from jax.random.key, not be {value!r}")


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts `subject` in front of the message of a `TypeError` or `ValueError` that is raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from error
