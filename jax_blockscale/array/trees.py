"""These functions find the quantized arrays in a pytree, and tell when plain arrays may stand in for them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_blockscale.array.quantized import QuantizedArray, check_quantized

_is_intercepting = contextvars.ContextVar("is_intercepting", default=False)


class OwnsArrays:
    """`OwnsArrays` marks a pytree class whose quantized arrays only its own methods may change, such as `KVCache`."""


def is_leaf(node: object) -> bool:
    return isinstance(node, QuantizedArray | OwnsArrays)


def is_box(node: object) -> bool:
    """Tells whether `node` is one of the boxes in which Linen keeps a sharding annotation, without importing Flax."""
    return hasattr(type(node), "unbox")


def unboxed(q: QuantizedArray) -> QuantizedArray:
    """Returns `q` without the boxes that `linen.Dense` puts around each of its leaves."""
    plain: QuantizedArray = jax.tree.unflatten(jax.tree.structure(q, is_box), jax.tree.leaves(q))
    return plain


def map_quantized(function: Callable[[QuantizedArray], Any], tree: Any) -> Any:
    """Applies `function` to a quantized array, or to each in a pytree. A plain array on its own is refused."""
    if jax.tree_util.all_leaves([tree]) and not may_stand_in(tree):
        check_quantized(tree)
    return jax.tree.map(
        lambda node: function(check_quantized(node)) if isinstance(node, QuantizedArray) else node,
        tree,
        is_leaf=is_leaf,
    )


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Marks the tracing of a function with plain arrays in the place of its quantized arguments, as by `intercept`."""
    token = _is_intercepting.set(True)
    try:
        yield
    finally:
        _is_intercepting.reset(token)


def may_stand_in(value: object) -> bool:
    """Tells whether `value` may be a plain array that stands in for a quantized one, and so must not be refused."""
    return _is_intercepting.get() and isinstance(value, jax.core.Tracer)
