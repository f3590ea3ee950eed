"""Checks the arguments and results of a model's methods, and tells the forms of a prompt apart."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def checked_count(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    array = np.asarray(value)
    if array.ndim or not np.issubdtype(array.dtype, np.integer) or not least <= int(array) <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(array)


def checked_number(value: Any, name: str) -> float:
    array = np.asarray(value)
    if array.ndim or not jnp.issubdtype(array.dtype, jnp.number) or not 0 <= float(array) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(array)


def checked_ids(ids: Any, vocab_size: int) -> np.ndarray:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and not np.issubdtype(array.dtype, np.integer)):
        raise TypeError(f"token ids must be a list of integers, not {ids!r:.80}")
    if (wrong := array[(array < 0) | (array >= vocab_size)]).size:
        raise ValueError(f"the token id {wrong[0]} is outside the model's vocabulary of {vocab_size}")
    return array.astype(np.int32)


def check_length(tokens: int, context: int, spare: int = 0) -> None:
    if tokens + spare > context:
        problem = "are past" if tokens > context else "leave no room in"
        raise ValueError(f"{tokens} tokens {problem} the model's context of {context}")


def not_finite() -> FloatingPointError:
    return FloatingPointError("the model's logits are not finite; its weights hold NaN, or its dtype overflows")


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray | jax.Array) and value.ndim > 0)


def is_chat(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def is_text(prompt: object) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


def is_one_prompt(value: Any) -> bool:
    """Tells a string, a chat or a flat list of ids from a list of those."""
    return is_text(value) or (is_list(value) and len(value) > 0 and not (is_list(value[0]) or is_text(value[0])))
